import importlib.util
import re

import pytest

from tests.support.machines import CPU, ONE_GPU, unavailable
from tests.support.processes import ROOT, Job

EXAMPLES = {"ppo_rllib.py": "ray", "ppo_lightning.py": "lightning", "ppo_torch.py": "torch"}

each_example = pytest.mark.parametrize("example", EXAMPLES)


def run_example(example, flags="", host=CPU):
    for package in ("gymnasium", EXAMPLES[example]):
        if not importlib.util.find_spec(package):
            unavailable(f"needs {package}")
    with Job(host=host) as job:
        preload = example.removeprefix("ppo_").removesuffix(".py")
        process = job.start(ROOT / "examples" / example, *flags.split(), preload=preload)
        job.wait()
        returns = re.findall(r"iteration +\d+ +mean return +(\S+)", job.output())
        return process.returncode, job.output(), list(map(float, returns))


@each_example
@pytest.mark.gpu
def test_with_no_arguments_it_takes_the_gpu_and_learns(example):
    code, output, returns = run_example(example, host=ONE_GPU)
    assert "rank 0: cuda:0" in output
    assert returns[0] < 50
    assert max(returns[:-1]) < 200 <= returns[-1]
    assert code == 0


@pytest.mark.exhaustive  # In CI, tests/installed has two ranks learn.
@each_example
def test_two_ranks_learn_on_the_cpu(example):
    code, output, returns = run_example(example, "--ranks 2 --backend shm")
    assert "2 ranks, backend shm" in output
    assert "rank 1: cpu" in output
    assert returns[-1] >= 200
    assert code == 0


@each_example
def test_it_fails_if_it_does_not_learn(example):
    code, output, returns = run_example(example, "--env Pendulum-v1 --device cpu --iterations 1")
    assert len(returns) == 1
    assert returns[0] < 0
    assert "Did not reach a mean return of 200" in output
    assert code == 1
