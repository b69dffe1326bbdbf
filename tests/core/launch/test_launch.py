"""anyreduce.launch(), from a script with no guard and from a notebook."""

import os
import threading
import time
import traceback

import psutil
import pytest
import torch

import anyreduce
from anyreduce._process.timeouts import GRACE
from tests.core.intercept.scripts import regression
from tests.support.machines import CPU, Host, weights
from tests.support.notebook import notebook
from tests.support.processes import Job, caught, run

TRAINING = """
import anyreduce, torch
from tests.core.intercept.scripts import regression

class Result:
    def __init__(self, model):
        self.weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

def train(samples):
    with anyreduce.init() as group:
        model = group.wrap(regression.make_model(group.rank).to(group.device))
        regression.train(model, samples[group.rank :: group.world_size].to(group.device))
        print(f"hello from rank {group.rank}\\n", end="")
        return group.rank, str(group.device), Result(model)

def launch_and_compare(device, **options):
    regression.train(alone := regression.make_model(0).to(device), regression.samples().to(device))
    results = anyreduce.launch(train, args=(regression.samples(),), **options)
    for _, _, result in results:
        assert isinstance(result, Result)
        torch.testing.assert_close(result.weights.cpu(), Result(alone).weights.cpu())
    print("returned", [result[:2] for result in results])
"""


def test_a_script_needs_no_main_guard_and_no_torch_distributed():
    with Job(host=Host(2, distributed=False), cards_each=2) as job:  # For the ranks' results.
        (job.folder / "registers.py").write_text("print('registered')")
        script = f"import registers\n{TRAINING}\nlaunch_and_compare('cuda')"
        (job.folder / "script.py").write_text(script)
        job.start("script.py")
        job.wait()
        assert job.output().count("registered") == 3
        assert "returned [(0, 'cuda:0'), (1, 'cuda:1')]" in job.output()


OPTIONS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", default="0.1")
lr = parser.parse_args().lr
"""


@pytest.mark.wine
def test_a_rank_imports_the_scripts_own_modules_with_its_command_line():
    script = "import anyreduce, options; print('lr', anyreduce.launch(lambda: options.lr, 1))"
    with Job() as job:
        (folder := job.folder / "experiment").mkdir()
        (folder / "options.py").write_text(OPTIONS)
        (folder / "train.py").write_text(script)
        for decoy in ("options.py", "random.py"):
            (job.folder / decoy).write_text("raise SystemExit('from the current folder')")
        job.start(folder / "train.py", "--lr", "0.5")
        job.wait()
        assert "lr ['0.5']" in job.output()


@pytest.mark.wine
def test_from_a_notebook():
    with notebook(CPU, TRAINING) as kernel:
        shown = kernel.succeed("launch_and_compare('cpu', nprocs=2)")
        assert "hello from rank 1" in shown
        assert "returned [(0, 'cpu'), (1, 'cpu')]" in shown
        assert kernel.ranks() == []


def divide_by_rank(numerator):
    with anyreduce.init(device="cpu") as group:
        if group.rank == 1:
            return numerator / 0
        if group.rank == 2:
            time.sleep(600)
        return group.all_reduce(torch.ones(1))


def launch_and_fail():
    error = caught(anyreduce.launch, divide_by_rank, 3, args=(1,))
    return error, "".join(traceback.format_exception(error)), psutil.Process().children()


@pytest.mark.wine
def test_a_ranks_exception_is_raised_here_with_its_traceback():
    error, shown, children = run(launch_and_fail)
    assert isinstance(error, ZeroDivisionError)
    assert "on rank 1" in shown
    assert "return numerator / 0" in shown
    assert children == []


def time_out_on_a_rank_that_then_exits():
    with anyreduce.init(device="cpu") as group:
        if group.rank == 0:
            raise anyreduce.CollectiveError("Gave up on rank 1")
        time.sleep(GRACE)  # As a watchdog does.
        os._exit(1)


def fail_in_a_library_that_aborts_the_peer():
    with anyreduce.init(device="cpu") as group:
        if group.rank == 0:
            raise torch.distributed.DistBackendError("NCCL error")
        caught(group.barrier)
        time.sleep(0.3)
        os._exit(1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (time_out_on_a_rank_that_then_exits, "Gave up on rank 1"),
        (fail_in_a_library_that_aborts_the_peer, "NCCL error"),
    ],
)
def test_an_exit_that_follows_from_an_error_does_not_hide_it(function, cause):
    assert str(run(caught, anyreduce.launch, function, 2)) == cause


def with_no_gpu():
    return anyreduce.launch(lambda: weights(regression.make_model(0)))


def test_with_no_gpu_auto_starts_one_rank_and_says_so():
    with Job(with_no_gpu) as job:
        job.start()
        ((result,),) = job.results(1)
        assert result.equal(weights(regression.make_model(0)))
        assert "starting one rank, since" in job.output()


def test_a_result_that_cannot_be_sent_back_is_an_error():
    error = run(caught, anyreduce.launch, threading.Lock, 1)
    assert isinstance(error, anyreduce.OptionError)
    assert "result cannot be sent back" in str(error)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"function": None}, "needs a function"),
        ({"nprocs": 0}, "nprocs=0"),
        ({"nprocs": 1.5}, "nprocs=1.5"),
        ({"args": "ab"}, "args must be a tuple"),
        ({"nproc": 2}, "nprocs"),
        ({"nprocs": 2, "args": (threading.Lock(),)}, "cannot be sent to them"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(arguments, complaint):
    with pytest.raises(anyreduce.OptionError, match=complaint):
        anyreduce.launch(**{"function": print, **arguments})
