"""The code blocks of the README and the docs run as written, and their links lead somewhere."""

import importlib.util
import os
import re
import shlex
import shutil

import pytest

from tests.support.machines import Host
from tests.support.processes import ROOT, Job, run, run_ranks

PAGES = {path.stem: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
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
OTHERS_PROGRAMS = {"accelerate", "gui.bat", "torchrun", "yolo"}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)
    return [(language, text) for language, text in found if not languages or language in languages]


def program(page, *, splits=False):
    """A page's blocks in order, with each diff applied. Those that split a model need GPUs."""
    return "\n".join(
        re.sub(r"^(-.*\n|[+ ])", "", text, flags=re.M) if language == "diff" else text
        for language, text in blocks(page, "python", "diff")
        if bool(SPLITS.search(text)) == splits
    )


def commands(page):
    lines = (line for _, text in blocks(page, "sh") for line in text.splitlines())
    return [shlex.split(part, comments=True) for line in lines for part in line.split("&&")]


def succeed(job, *arguments):
    process = job.start(*arguments)
    job.wait()
    assert process.returncode == 0, arguments
    return (job.folder / f"output-{len(job.processes) - 1}").read_text("utf-8", errors="replace")


def test_no_block_is_left_out():
    assert {page for page in PAGES if program(page)} == {*PROGRAMS, "sharding"}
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
    assert {page for page in PAGES if program(page, splits=True)} == {"README", "sharding"}
    assert run(run_what_splits, host=Host(2)) == ([{0, 1}] * 2, True)


def test_the_yaml_trains_through_lightning_cli():
    cli = "from lightning.pytorch.cli import LightningCLI\nLightningCLI(MyModel, MyData)"
    with Job() as job:
        (job.folder / "config.yaml").write_text(blocks("lightning", "yaml")[0][1])
        (job.folder / "cli.py").write_text(LIGHTNING_MODEL + cli)
        output = succeed(job, "cli.py", "fit", "--config=config.yaml", "--trainer.max_steps=2")
        assert "2 ranks, backend shm" in output


def test_our_own_commands_run(empty_cache):
    """Those that have tests of their own are only parsed, and other people's programs left out."""
    ours = [words for page in PAGES for words in commands(page) if words[0] == "anyreduce"]
    with Job() as job:
        (job.folder / "package").mkdir()
        (job.folder / "train.py").write_text("print('it ran')")
        shutil.copy(job.folder / "train.py", job.folder / "package")
        for words in dict.fromkeys(map(tuple, ours)):
            if OTHERS_PROGRAMS & set(words):
                continue
            if words[1] in ("bench", "test", "enable", "disable"):
                assert "Usage" in succeed(job, "-m", *words, "--help")
            elif ">" in words:
                output = succeed(job, "-m", *words[:-2])
                (job.folder / words[-1]).write_text(output[output.index("{") :])
            elif "benchmarks" not in words[-1]:
                assert re.search("it ran|auto picks", succeed(job, "-m", *words))


def test_other_commands_name_what_exists():
    """CI runs those that install and test, in lanes of their own."""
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
