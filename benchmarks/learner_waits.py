"""The operators and waits of a PPO minibatch on a simulated GPU. Needs the tests' packages."""

from benchmarks.comparison import print_table, require
from tests.rllib.learner.test_stepping import COUNTING_GPU, compare_ppo
from tests.support.processes import run

COUNTS = {
    "operators": "Operators",
    "per_minibatch": "Waits",
    "per_update": "Waits in the rest of an update",
}

if __name__ == "__main__":
    rows = []
    for settings, (ours, stock) in run(compare_ppo, host=COUNTING_GPU).items():
        is_stocks = ours["weights"].allclose(stock["weights"], rtol=0, atol=1e-7)
        require(is_stocks, "the weights differ from stock's")
        rows.append([settings, *(f"{each[name]:g}" for name in COUNTS for each in (stock, ours))])
    headers = (header for title in COUNTS.values() for header in (f"{title}, stock", "Ours"))
    print_table(rows, ["Settings", *headers])
