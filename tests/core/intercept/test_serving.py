"""Scripts that ask for NCCL, unedited, against one process."""

import json
import os
import runpy
import shutil
import sys

import pytest
import torch

import anyreduce
from tests.core.intercept.scripts import regression
from tests.support.docs import documented
from tests.support.machines import CPU, Host, weights
from tests.support.processes import ROOT, Job, run

SCRIPTS = ROOT / "tests" / "core" / "intercept" / "scripts"
WINDOWS_PC = Host(2, nccl="absent", gloo="no-transport")
NCCL = json.dumps({"backend": "nccl"})
TORCHRUN = "python -m torch.distributed.run --nproc_per_node=2"
SERVED = 'anyreduce: init_process_group("nccl") is served by shm: torch was built without NCCL'


def train(*arguments, host=WINDOWS_PC, env=None, under=("-m", "anyreduce", "run"), files=None):
    """What each rank saved, and the output. `files` are copied to its folder, under new names."""
    with Job(host=host, env=env) as job:
        for name, path in (files or {}).items():
            shutil.copy(path, job.folder / name)
        process = job.start(*under, *arguments)
        job.wait()
        assert process.returncode == 0
        return [torch.load(path) for path in sorted(job.folder.glob("rank-*.pt"))], job.output()


def train_by(command, *more, **options):
    return train(*command, *more, under=["-m"], **options)


def assert_as_one_process(ranks, devices=("cuda:0", "cuda:1")):
    regression.train(alone := regression.make_model(0), regression.samples())
    assert tuple(rank["device"] for rank in ranks) == devices
    for rank in ranks:
        torch.testing.assert_close(rank["weights"], weights(alone), rtol=0, atol=1e-12)


def test_plain_ddp():
    ranks, output = train("-n", "auto", SCRIPTS / "plain_ddp.py", NCCL)
    assert_as_one_process(ranks)
    assert [line for line in output.splitlines() if "anyreduce" in line] == [SERVED]


def test_a_script_that_spawns_its_own_ranks():
    ranks, output = train(SCRIPTS / "own_launcher.py")
    assert_as_one_process(ranks)
    assert [(rank["greetings"], rank["on_host"]) for rank in ranks] == [
        (["from 0", "from 1"], 3)
    ] * 2
    assert output.count(SERVED) == 1


@pytest.mark.hugging_face
@pytest.mark.parametrize("launcher", ["-n2", "accelerate launch --multi_gpu --num_processes=2"])
def test_accelerate(launcher):
    ranks, output = train(*launcher.split(), SCRIPTS / "with_accelerate.py")
    assert_as_one_process(ranks)
    assert all(rank["seen"].equal(regression.samples()) for rank in ranks)
    assert output.count("is served by shm") == 1


@pytest.mark.hugging_face
@pytest.mark.parametrize(
    "command",
    [
        documented("anyreduce run -n 2 train.py"),
        documented("anyreduce run --stats -n 2 train.py"),
        documented("anyreduce run accelerate launch --multi_gpu --num_processes=2 train.py"),
    ],
    ids=["-n", "--stats", "accelerate"],
)
def test_the_hugging_face_trainer(command):
    offline = {"HF_HUB_OFFLINE": 1}
    files = {"train.py": SCRIPTS / "with_trainer.py", "regression.py": SCRIPTS / "regression.py"}
    ranks, output = train_by(command, env=offline, files=files)
    assert ("on transfers" in output) == ("--stats" in command)
    (alone,), _ = train(SCRIPTS / "with_trainer.py", host=CPU, env=offline, under=())
    assert [rank["device"] for rank in ranks] == ["cuda:0", "cuda:1"]
    assert (alone["weights"] - alone["before"]).abs().max() > 1e-3
    for rank in ranks:
        torch.testing.assert_close(rank["weights"], alone["weights"], rtol=0, atol=1e-6)
        assert rank["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    assert output.count("is served by shm") == 1


def test_every_init_method_and_spelling(tmp_path):
    with Job(host=WINDOWS_PC, env={"RENDEZVOUS_FOLDER": tmp_path}) as job:
        job.start("-m", "anyreduce", "run", "-n2", SCRIPTS / "every_init_method.py")
        job.wait()
        assert [path.read_text() for path in job.folder.glob("*.sum")] == ["3"] * 14
        assert job.output().count("is served by shm") == 7
        assert 'init_process_group("gloo") is served by shm: Gloo raises' in job.output()


def test_stock_gloo_first_and_nccl_after_it():
    with Job(host=Host(2, nccl="absent", gloo="working")) as job:
        process = job.start("-m", "anyreduce", "run", "-n2", SCRIPTS / "gloo_first.py")
        job.wait()
        assert [path.read_text() for path in job.folder.glob("*.sum")] == ["3"] * 6
        assert [line for line in job.output().splitlines() if "anyreduce" in line] == [
            'anyreduce: new_group("nccl") is served by shm: torch was built without NCCL',
            SERVED,
        ]
        assert process.returncode == 0


def test_a_library_that_cannot_be_tried_is_left_to_the_script():
    code = """
import torch.distributed as dist
for backend in ("gloo", "nccl"):
    dist.init_process_group(backend, "tcp://127.0.0.1:0", rank=0, world_size=1)
    print("opened", dist.group.WORLD.name())
    dist.destroy_process_group()
"""
    with Job(host=Host(1, old_driver=True)) as job:
        (job.folder / "script.py").write_text(code)
        job.start("-m", "anyreduce", "run", "script.py")
        job.wait()
        lines = job.output().splitlines()
        gloo, notice, nccl = (line for line in lines if line.startswith(("opened", "anyreduce")))
        assert (gloo, nccl) == ("opened gloo", "opened nccl")
        assert "NCCL is checked in the script's own process, since it could not be tried" in notice


@pytest.mark.gpu
def test_where_nccl_works_nothing_changes():
    ranks, output = train("-n2", SCRIPTS / "plain_ddp.py", NCCL, host=Host(2, nccl="working"))
    assert_as_one_process(ranks)
    assert [(rank["backend"], rank["group"]) for rank in ranks] == [("nccl", "nccl")] * 2
    assert "anyreduce" not in output


def test_an_nccl_that_returns_wrong_numbers_is_passed_over():
    ranks, output = train("-n2", SCRIPTS / "plain_ddp.py", "{}", host=Host(2, nccl="corrupts"))
    assert_as_one_process(ranks)
    assert "init_process_group() is served by shm: the probe" in output
    assert "wrong values" in output


NEVER_WAITS_FOR_THE_GPU = """
import sys
if "anyreduce._init.probe" in sys.orig_argv:
    from anyreduce._backends.shm.pinning import PinnedMemory
    PinnedMemory.fence = lambda self: []
"""


@pytest.mark.usefixtures("empty_cache")
def test_an_shm_that_is_wrong_only_on_gpus_is_passed_over(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NEVER_WAITS_FOR_THE_GPU)
    host, env = Host(2, nccl="absent", gloo="crashes-on-gpu"), {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    ranks, output = train("-n2", SCRIPTS / "plain_ddp.py", NCCL, host=host, env=env)
    assert_as_one_process(ranks)
    assert "is served by gloo: torch was built without NCCL. Not shm: the probe" in output


def test_a_script_that_opens_our_group_itself_gets_the_side_group_that_it_names():
    """The benchmark requires that of the Gloo that it compares with, and checks every sum."""
    _, output = train(
        "-n2", "-m", "benchmarks.collectives", "--only=all-reduce", "--rounds=2", host=CPU
    )
    assert output.count("| Gloo") == 3


def test_one_gpu_is_served_too():
    host = Host(1, nccl="absent", gloo="no-transport")
    ranks, output = train("-n1", SCRIPTS / "plain_ddp.py", NCCL, host=host)
    assert_as_one_process(ranks, devices=("cuda:0",))
    assert SERVED in output


def test_the_backend_can_be_named():
    gloo, host = {"ANYREDUCE_BACKEND": "gloo"}, Host(2, nccl="absent", gloo="crashes-on-gpu")
    ranks, output = train("-n2", SCRIPTS / "plain_ddp.py", NCCL, host=host, env=gloo)
    assert_as_one_process(ranks)
    assert "is served by gloo: ANYREDUCE_BACKEND=gloo asks for it" in output


@pytest.mark.exhaustive
def test_the_reduction_can_be_named():
    script, env = SCRIPTS / "plain_ddp.py", {"ANYREDUCE_REDUCTION": "CPU "}
    ranks, output = train("-n2", script, NCCL, host=Host(2, nccl="working"), env=env)
    assert_as_one_process(ranks)
    assert "is served by shm: ANYREDUCE_REDUCTION=cpu asks for it" in output


def train_over_nccl():
    sys.argv[1:], sys.path[:0] = [NCCL], [str(SCRIPTS)]
    runpy.run_path(str(SCRIPTS / "plain_ddp.py"))
    return torch.load(f"rank-{os.environ['RANK']}.pt")


@pytest.mark.exhaustive
def test_a_function_that_asks_for_nccl_inside_launch():
    assert_as_one_process(run(anyreduce.launch, train_over_nccl, host=WINDOWS_PC))


@pytest.mark.wine
@pytest.mark.skipif(sys.platform != "win32", reason="the tests above cover other systems")
@pytest.mark.parametrize(("launcher", "backend"), [("-n2", "nccl"), (TORCHRUN, "gloo")])
def test_on_the_windows_builds(launcher, backend):
    asked = json.dumps({"backend": backend})
    ranks, _ = train(*launcher.split(), SCRIPTS / "plain_ddp.py", asked, host=CPU)
    assert_as_one_process(ranks, devices=("cpu", "cpu"))


@pytest.mark.wine
@pytest.mark.hugging_face
@pytest.mark.skipif(sys.platform != "win32", reason="test_accelerate covers other systems")
def test_accelerates_launcher_on_the_windows_builds():
    launcher = "python -m accelerate.commands.launch --multi_gpu --num_processes=2"
    on_cpus = {"ACCELERATE_USE_CPU": "true"}  # --cpu would not start torchrun.
    ranks, _ = train(*launcher.split(), SCRIPTS / "with_accelerate.py", host=CPU, env=on_cpus)
    assert_as_one_process(ranks, devices=("cpu", "cpu"))


@pytest.mark.wine
@pytest.mark.skipif(sys.platform != "win32", reason="only the Windows builds lack libuv")
def test_every_store_of_torchrun_starts_on_the_windows_builds():
    code = """
import sys
from torch.distributed.run import main
for options in sys.argv[1:]:
    main([*options.split(), "--no-python", sys.executable, "-c", "print('it ran')"])
"""
    with Job() as job:
        c10d = f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{job.port} --rdzv-id=1"
        (job.folder / "script.py").write_text(code)
        process = job.start("-m", "anyreduce", "run", "script.py", "", "--standalone", c10d)
        job.wait()
        assert (process.returncode, job.output().count("it ran")) == (0, 3)
        assert job.output().count("built without libuv") == (torch.__version__ < "2.16")


def test_outside_run_nothing_is_served():
    code = "import anyreduce, torch; anyreduce.init(); torch.distributed.init_process_group('nccl')"
    with Job(host=WINDOWS_PC) as job:
        variables = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
        job.start("-c", code, env={**variables, "MASTER_PORT": job.port})
        job.wait()
        assert "doesn't have NCCL built in" in job.output()


@pytest.mark.parametrize("gpus", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_nccl_is_reported_to_those_who_need_it_and_can_be_served(gpus):
    with Job(host=Host(gpus, nccl="absent")) as job:
        process = job.start("-m", "anyreduce", "run", "-n1", SCRIPTS / "checks_for_nccl.py")
        job.wait()
        assert process.returncode == 0
        answers, output = json.loads((job.folder / "answers.json").read_text()), job.output()
    truthful = {"chooses": ["gloo"] * 2, "version": False, "torch": False, "doctor": False}
    served = {"lists": ["nccl", "gloo"], "by name": True, "insists": True}
    assert answers == truthful | (served if gpus else {"lists": ["gloo"], "by name": False})
    assert output.count("NCCL is reported as available") == output.count(SERVED) == gpus


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"strategy": "ddp"}, marks=pytest.mark.exhaustive),
        pytest.param({"strategy": "ddp_spawn"}, marks=pytest.mark.exhaustive),
        pytest.param({"strategy": "ddp", "fabric": True}, marks=pytest.mark.exhaustive),
    ],
    ids=json.dumps,
)
def test_stock_lightning(options):
    ranks, output = train(SCRIPTS / "with_lightning.py", json.dumps(options))
    assert_as_one_process(ranks)
    assert [(rank["ranks"], rank["mean"]) for rank in ranks] == [([0, 1], 0.5)] * 2
    assert output.count(SERVED) == 1


@pytest.mark.parametrize(
    ("imports", "make"),
    [
        ("lightning", "lightning.Trainer"),
        ("torch, lightning", "lightning.Fabric"),
        ("pytorch_lightning", "pytorch_lightning.Trainer"),
        ("lightning_fabric, pytorch_lightning", "pytorch_lightning.Trainer"),
    ],
)
@pytest.mark.exhaustive
def test_lightning_knows_our_strategies_with_no_import(imports, make):
    names = "anyreduce", "anyreduce_fsdp"
    code = f"import {imports}\nfor name in {names}:\n"
    code += f"    print(type({make}(devices=2, strategy=name).strategy).__name__)"
    _, output = train("python", "-c", code)
    assert {"AnyReduceStrategy", "AnyReduceFSDPStrategy"} <= set(output.splitlines())
