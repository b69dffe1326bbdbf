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
    assert max(returns[:-1]) < 475 <= returns[-1]  # CartPole's own target.
    assert code == 0


@pytest.mark.exhaustive  # In CI, tests/installed has two ranks learn.
@each_example
def test_two_ranks_learn_on_the_cpu(example):
    code, output, returns = run_example(example, "--ranks 2 --backend shm --target 200")
    assert "2 ranks, backend shm" in output
    assert "rank 1: cpu" in output
    assert returns[-1] >= 200
    assert code == 0


@pytest.mark.exhaustive
@each_example
def test_the_command_in_its_header_learns_pendulum(example):
    flags = re.search(r"--env Pendulum.*", (ROOT / "examples" / example).read_text())[0]
    code, _, returns = run_example(example, flags)
    assert returns[-1] >= -300
    assert code == 0


@each_example
def test_it_fails_if_it_does_not_learn(example):
    code, output, returns = run_example(example, "--env Acrobot-v1 --device cpu --iterations 1")
    assert len(returns) == 1
    assert "Did not reach a mean return of -100" in output
    assert code == 1


@pytest.mark.exhaustive
@each_example
def test_an_environment_with_no_target_is_trained_on_to_the_end(example):
    code, output, returns = run_example(example, "--env Pendulum-v1 --device cpu --iterations 2")
    assert len(returns) == 2
    assert "Pendulum-v1 has no target of its own" in output
    assert code == 0
