"""Runs the distributed tests in torch's wheel on three forked ranks, and writes their outcomes.

The tests ask for "gloo". Under `anyreduce run`, ANYREDUCE_BACKEND makes that one of ours.
"""

import argparse
import fnmatch
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from pathlib import Path

RANKS, SECONDS = 3, 90
# torch's module reads these as it is imported. With the last, it leaves CUDA fit to be forked.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1")
os.environ.update(PYTORCH_PRINT_REPRO_ON_FAILURE="0", PYTORCH_NVML_BASED_CUDA_CHECK="1")

import torch._dynamo  # noqa: E402  Or each rank of each test would.
from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

common_utils.SEED = 0
SKIPPED = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    expected_group = ""

    def run_test(self, name, pipe):
        group = torch.distributed.group.WORLD  # Ours has the name "gloo" too, except for C++.
        assert getattr(group, "getBackendName", group.name)() == self.expected_group
        super().run_test(name, pipe)

    def test_ddp_buffer_hook_allreduce_return_future(self):
        """Its model adds to a buffer that is still being reduced. simgpu would report that race."""
        stock = distributed_test.NetWithBuffers.forward

        def forward(model, inputs):
            torch.cuda.synchronize()
            return stock(model, inputs)

        distributed_test.NetWithBuffers.forward = forward
        super().test_ddp_buffer_hook_allreduce_return_future()

    def call_dist_op(self, *args, **kwargs):
        """Check the values, but look for no profiler event with Gloo's name."""
        return super().call_dist_op(*args, **{**kwargs, "expect_event": False})


def be_rank(rank, name, folder, pipe):
    with open(folder / f"output-{rank}", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    Suite._run(rank, name, str(folder / "store"), pipe)


def outcome_of(name, folder):
    """Return "passed", "skipped", or else what the ranks printed."""
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + SECONDS
    pipes = [context.Pipe() for _ in range(RANKS)]
    ranks = [
        context.Process(target=be_rank, args=(rank, name, folder, theirs))
        for rank, (_, theirs) in enumerate(pipes)
    ]
    for rank in ranks:
        rank.start()
    while (running := [rank.sentinel for rank in ranks if rank.exitcode is None]) and not any(
        rank.exitcode for rank in ranks
    ):
        if not multiprocessing.connection.wait(running, deadline - time.monotonic()):
            break
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
        rank.join()
    if set(codes) == {0}:
        return "passed"
    if SKIPPED.intersection(codes):
        return "skipped"
    printed = (path.read_text()[-3000:] for path in sorted(folder.glob("output-*")))
    return "\n".join([f"exit codes {codes}", *printed])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outcomes", type=Path)
    parser.add_argument("--group", required=True, help="the name that the default group must have")
    parser.add_argument("--without", nargs="*", default=(), help="patterns of names to leave out")
    parser.add_argument("--only", default="test_*", help="the pattern of the names to run")
    options = parser.parse_args()
    Suite.expected_group = options.group
    outcomes = {}
    for name in fnmatch.filter(dir(Suite), options.only):
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.without):
            continue
        if getattr(getattr(Suite, name), "__unittest_skip__", False):
            continue
        started = time.monotonic()
        common_distributed.initialize_temp_directories()
        with tempfile.TemporaryDirectory() as folder:
            outcomes[name] = outcome_of(name, Path(folder))
        common_distributed.cleanup_temp_dir()
        seconds, outcome = time.monotonic() - started, outcomes[name].splitlines()[0]
        print(f"{seconds:5.1f} s  {name}: {outcome}", file=sys.stderr)
        options.outcomes.write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
