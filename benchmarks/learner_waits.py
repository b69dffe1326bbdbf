"""How often a PPO minibatch makes the host wait for a simulated GPU. Needs the tests' packages."""

from benchmarks.comparison import print_table, require
from tests.rllib.test_stepping import COUNTING_GPU, compare_ppo
from tests.support.processes import run

if __name__ == "__main__":
    rows = []
    for settings, (ours, stock) in run(compare_ppo, host=COUNTING_GPU).items():
        require(ours["weights"].equal(stock["weights"]), "the weights differ from stock's")
        waits = (each[per] for per in ("per_minibatch", "per_update") for each in (stock, ours))
        rows.append([settings, *(f"{count:g}" for count in waits)])
    print_table(rows, ["Settings", "Minibatch, stock", "Ours", "Rest of an update, stock", "Ours"])
