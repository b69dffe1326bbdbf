"""The code blocks of the README and the docs run as written, and their links lead somewhere."""

import ast
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys

import pytest

from tests.support.docs import PAGES, blocks, commands
from tests.support.machines import Host
from tests.support.processes import ROOT, Job, run, run_ranks
from tests.support.pythons import OFFLINE_PIP, copy_the_source, virtual_environment

# What a page leaves to its reader.
LIGHTNING_MODEL = """
from lightning.pytorch.demos.boring_classes import BoringDataModule as MyData
from lightning.pytorch.demos.boring_classes import BoringModel as MyModel
"""
RAY_CLUSTER = """
import ray
ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
"""
QUICK_PPO = """
from ray.rllib.algorithms import ppo
quick = ppo.PPOConfig().training(train_batch_size_per_learner=128, num_epochs=1)
ppo.PPOConfig = quick.copy
"""
FRAMEWORKS = """
from lightning import Trainer
from ray.rllib.algorithms.ppo import PPOConfig
"""
PLAIN_MODEL = """
import torch, anyreduce
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
dataset, Net = torch.ones(256, 1), lambda: nn.Linear(1, 1)
def fit(model, loader):
    for batch in loader:
        model(batch).sum().backward()
"""
# What comes before a page's code, and what must hold after it.
PROGRAMS = {
    "README": (
        FRAMEWORKS,
        "assert 'anyreduce' in config.learner_config_dict\n"
        "assert type(trainer.strategy).__name__ == 'AnyReduceStrategy'",
    ),
    "architecture": ("import anyreduce", "anyreduce.init('relay')"),
    "lightning": (LIGHTNING_MODEL + RAY_CLUSTER, "assert result.error is None"),
    "pytorch": ("", "assert model.module.weight.grad is not None"),
    "rllib": (RAY_CLUSTER + QUICK_PPO, "assert (len(results), results.num_errors) == (2, 0)"),
    "troubleshooting": (PLAIN_MODEL, "assert list(weights) == ['weight', 'bias']"),
}
SPLITS = re.compile(r"anyreduce[._]split")
START_RAY = ("lightning", "rllib")
SHOWN = {
    "tools/torch_build.py": "pip install",
    "-m": "Successfully installed",
    "doctor": "auto picks",
}
SHOWN |= {"test": "Passed", "bench": "Fastest", "enable": "Enabled for", "disable": "Disabled for"}
FOR_DEVELOPERS = ("architecture", "development", "performance")
TORCHRUN = (
    "#!{}\nfrom torch.distributed.run import main\nmain()"  # The shared torch's is on no PATH.
)


def program(page, *, splits=False):
    """A page's blocks in order, with each diff applied. Those that split a model need GPUs."""
    return "\n".join(
        re.sub(r"^(-.*\n|[+ ])", "", text, flags=re.M) if language == "diff" else text
        for language, text in blocks(page, "python", "diff")
        if bool(SPLITS.search(text)) == splits
    )


def succeed(job, *arguments, **options):
    process = job.start(*arguments, **options)
    job.wait()
    assert process.returncode == 0, arguments
    return (job.folder / f"output-{len(job.processes) - 1}").read_text("utf-8", errors="replace")


def test_no_block_is_left_out():
    assert {page for page in PAGES if program(page)} == {*PROGRAMS, "sharding", "fine-tuning"}
    kinds = {language for page in PAGES for language, _ in blocks(page)}
    assert kinds == {"python", "diff", "sh", "yaml", "text", "mermaid"}
    assert [page for page in PAGES for _ in blocks(page, "yaml")] == ["lightning"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.xdist_group("ray")] if page in START_RAY else [])
        for page in PROGRAMS
    ],
)
def test_a_pages_python_runs(page):
    before, after = PROGRAMS[page]
    with Job(env={"PYTHONIOENCODING": "utf-8"}) as job:  # Tune prints paths.
        (job.folder / "page.py").write_text("\n".join([before, program(page), after]), "utf-8")
        succeed(job, "page.py")


def run_the_page_on_sharding():
    lightning, plain = (text for _, text in blocks("sharding", "python") if not SPLITS.search(text))
    names = {}
    exec(plain, names)  # First, since Lightning leaves its group open.
    exec(f"{LIGHTNING_MODEL}\nfrom torch.nn import Linear as Block\n{lightning}", names)
    return os.path.exists("checkpoint/.metadata"), names["strategy"].plan.backend


def test_the_page_on_sharding_runs():
    host = Host(2, nccl="absent")
    assert run_ranks(run_the_page_on_sharding, 2, host=host) == [(True, "shm")] * 2


def run_what_splits():
    names = {}
    exec(f"{LIGHTNING_MODEL}\nfrom tests.core.split.models import ResNet as Net", names)
    found, names["model"] = [], names["Net"]()
    for page in "README", "sharding":
        exec(program(page, splits=True), names)
        found.append({each.device.index for each in names["model"].parameters()})
    return found, names["trainer"].state.finished


def test_the_blocks_that_split_a_model_run():
    splitting = {page for page in PAGES if program(page, splits=True)}
    assert splitting == {"README", "sharding", "fine-tuning"}  # test_notebooks.py runs the last.
    assert run(run_what_splits, host=Host(2)) == ([{0, 1}] * 2, True)


def test_the_yaml_trains_through_lightning_cli():
    cli = "from lightning.pytorch.cli import LightningCLI\nLightningCLI(MyModel, MyData)"
    with Job() as job:
        (job.folder / "config.yaml").write_text(blocks("lightning", "yaml")[0][1])
        (job.folder / "cli.py").write_text(LIGHTNING_MODEL + cli)
        output = succeed(job, "cli.py", "fit", "--config=config.yaml", "--trainer.max_steps=2")
        assert "2 ranks, backend shm" in output


def run_in_other_lanes():
    trees = (ast.parse(path.read_text("utf-8")) for path in ROOT.glob("tests/**/test_*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    lines = (call.args[0].value for call in calls if ast.unparse(call.func) == "documented")
    return {tuple(shlex.split(line)) for line in lines}


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="its torchrun is a script")
@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("page", [p for p in PAGES if commands(p) and p not in FOR_DEVELOPERS])
def test_a_pages_commands_run(page, tmp_path, empty_cache):
    """In order, in a copy of the source and an environment of their own. CI itself runs nox."""
    python, elsewhere = virtual_environment(tmp_path / "env"), run_in_other_lanes()
    (torchrun := python.with_name("torchrun")).write_text(TORCHRUN.format(python))
    torchrun.chmod(0o755)
    with Job(env=OFFLINE_PIP | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}) as job:
        copy_the_source(job.folder)
        (job.folder / "package").mkdir()
        (job.folder / "train.py").write_text("print('it ran')")
        shutil.copy(job.folder / "train.py", job.folder / "package")
        for words in (
            each for each in commands(page) if each not in elsewhere and "nox" not in each
        ):
            arguments = words[1:] if words[0] == "python" else ("-m", *words)
            if ">" in words:
                with open(job.folder / words[-1], "w+") as report:
                    succeed(job, *arguments[:-2], python=python, stdout=report)
                    assert json.loads((job.folder / words[-1]).read_text())["format"] == 1
            else:
                shown = "it ran" if words[1] == "run" else SHOWN[words[1]]
                assert shown in succeed(job, *arguments, python=python)


def test_other_commands_name_what_exists():
    text = "".join(path.read_text("utf-8") for path in PAGES.values())
    for module in re.findall(r"-m ((?:benchmarks|tests)\.\w+)", text):
        assert importlib.util.find_spec(module), module
    for session in re.findall(r"nox -s (\w+)", text):
        assert f"def {session}(" in (ROOT / "noxfile.py").read_text("utf-8")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")
    ):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
