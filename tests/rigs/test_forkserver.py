"""A forked process must hide no fault that a new one would show."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch

from tests.support.processes import Job, can_fork, run, run_ranks, wait_until

pytestmark = pytest.mark.skipif(not can_fork(), reason="every process is a new one here")


def what_should_differ():
    return hash("text"), random.random(), np.random.rand(), torch.rand(1).item(), os.getsid(0)


def test_ranks_have_their_own_hash_seed_random_state_and_session():
    first, second, third = run_ranks(what_should_differ, 3)
    assert all(ours != theirs for ours, theirs in zip(first, second, strict=True))
    assert all(ours != theirs for ours, theirs in zip(first[1:], third[1:], strict=True))


def die():
    signal.raise_signal(signal.SIGKILL)


def test_a_signal_shows_in_the_exit_code():
    with Job(die) as job:
        assert job.start().wait(60) == -signal.SIGKILL


def leave_an_orphan():
    if os.fork() == 0:
        time.sleep(600)


def test_an_orphan_is_noticed():
    with Job(leave_an_orphan) as job:
        job.start().wait(60)
        assert len(job.survivors()) == 1
    wait_until(lambda: not job.survivors())


def threads_and_variable():
    return torch.get_num_threads(), os.environ["ANYREDUCE_TOKEN"]


def test_a_variable_takes_effect_whether_an_import_reads_it_or_not():
    assert run(threads_and_variable, env={"OMP_NUM_THREADS": 2, "ANYREDUCE_TOKEN": "a"}) == (2, "a")
    assert run(threads_and_variable, env={"ANYREDUCE_TOKEN": "b"}) == (1, "b")


ENDS = """
import atexit, sys

class Global:
    def __del__(self):
        print("freed")

kept = Global()
atexit.register(lambda: print(__name__, sys.argv[1:], sys.modules["__main__"].kept is kept))
"""


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]], ids=["path", "module"])
def test_a_program_ends_as_in_a_new_interpreter(program):
    with Job() as job:
        (job.folder / "script.py").write_text(ENDS)
        job.start(*program, "word")
        job.start(*program, "word", preload="torch")
        job.wait()
        assert job.output().splitlines() == ["__main__ ['word'] True", "freed"] * 2


def test_no_server_has_imported_anyreduce():
    with Job() as job:
        (job.folder / "script.py").write_text(
            "import sys; print({'torch', 'anyreduce'} & {*sys.modules})"
        )
        job.start("script.py", preload="rllib").wait(60)
        assert job.output().strip() == "{'torch'}"
