"""torch's own distributed tests, on three simulated GPUs: ours pass all that stock Gloo passes."""

import json
from pathlib import Path

import pytest

from tests.support.machines import Host
from tests.support.processes import Job

pytestmark = pytest.mark.timeout(1200)

# They look for Gloo's name in events and logs, or for its wording in errors.
OF_GLOOS_OWN_WORDS = ("profil", "logging_data", "monitored_barrier", "barrier_timeout")
# Stock Gloo fails these too: by rounding, for want of time, and since simgpu has no sparse tensors.
STOCK_FAILS = (
    "test_ddp_apply_optim_in_backward",
    "test_ddp_apply_optim_in_backward_grad_as_bucket_view_false",
    "test_ddp_uneven_inputs",
    "test_sparse_all_reduce_sum_cuda",
)
PASSED = 164  # Of torch 2.13, which simgpu needs. torch skips the rest, on so few ranks.


@pytest.mark.parametrize("backend", [pytest.param("shm", marks=pytest.mark.slow), "gloo", "stock"])
def test_all_pass(backend):
    served = backend != "stock"
    # With a stock Gloo that works, `anyreduce run` would leave it to that.
    host = Host(3, "absent", "crashes-on-gpu") if served else Host(3, "working", "working")
    env = {"ANYREDUCE_BACKEND": backend if served else None}
    with Job(host=host, env=env, cards_each=3) as job:  # Many of them make no GPU current.
        process = job.start(
            *(["-m", "anyreduce", "run"] if served else []),
            Path(__file__).with_name("runner.py"),
            "outcomes.json",
            f"--group={f'anyreduce_{backend}' if served else 'gloo'}",
            *("--without", *(f"*{words}*" for words in OF_GLOOS_OWN_WORDS), *STOCK_FAILS),
        )
        assert process.wait() == 0
        outcomes = json.loads((job.folder / "outcomes.json").read_text())
    failed = {name: text for name, text in outcomes.items() if text not in ("passed", "skipped")}
    assert not failed, "\n".join(f"{name}: {text}" for name, text in failed.items())
    assert list(outcomes.values()).count("passed") == PASSED
