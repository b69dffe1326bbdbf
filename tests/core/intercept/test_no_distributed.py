"""Other people's code on one GPU, where torch was built without torch.distributed."""

import json
from pathlib import Path

import pytest
import torch

from tests.core.intercept.test_serving import NCCL, SCRIPTS, assert_as_one_process, train
from tests.support.machines import CPU, Host
from tests.support.processes import Job

JETSON = Host(1, distributed=False)
SERVED = "is served by a group of one: torch was built without torch.distributed"


def fail(*arguments, host=JETSON, code=None, exit_code=1, env=None):
    with Job(host=host, env=env) as job:
        (job.folder / "script.py").write_text(code or "")
        process = job.start("-m", "anyreduce", "run", *arguments)
        job.wait()
        assert process.returncode == exit_code
        return job.output()


def test_every_call_gives_what_stock_gloo_gives():
    script, stock = SCRIPTS / "group_of_one.py", Host(1, gloo="working")
    (expected,), output = train("-n1", script, "gloo", host=stock)
    assert "anyreduce:" not in output
    (found,), output = train("-n1", script, "nccl", host=JETSON)
    assert SERVED in output
    assert found["seen"] == expected["seen"]
    assert sum("refused" in result for result in found["seen"].values()) == 15
    assert_as_one_process([found], ("cuda:0",))


@pytest.mark.parametrize("launcher", ["run", pytest.param("launch", marks=pytest.mark.exhaustive)])
def test_torchs_launchers(launcher):
    options = ["--use-env"] if launcher == "launch" else []
    command = "python", "-m", f"torch.distributed.{launcher}", *options, "--nproc_per_node=1"
    ranks, _ = train(*command, SCRIPTS / "plain_ddp.py", NCCL, host=JETSON)
    assert_as_one_process(ranks, ("cuda:0",))


def test_the_older_launcher_passes_the_local_rank():
    code = "import sys; sys.exit(str(sys.argv[1:]))"
    output = fail("-m", "torch.distributed.launch", "script.py", "x", code=code)
    assert "['--local-rank=0', 'x']" in output


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"strategy": "ddp", "manual": True}, marks=pytest.mark.old_releases),
        pytest.param({"strategy": "ddp"}, marks=pytest.mark.exhaustive),
        pytest.param({"strategy": "ddp_spawn"}, marks=pytest.mark.exhaustive),
        pytest.param({"strategy": "ddp", "fabric": True}, marks=pytest.mark.exhaustive),
    ],
    ids=json.dumps,
)
def test_stock_lightning(options):
    ranks, _ = train(SCRIPTS / "with_lightning.py", json.dumps(options), host=JETSON)
    assert_as_one_process(ranks, ("cuda:0",))
    assert ranks[0]["ranks"] == [0]


@pytest.mark.hugging_face
def test_the_hugging_face_trainer():
    script, offline = SCRIPTS / "with_trainer.py", {"HF_HUB_OFFLINE": 1}
    (found,), output = train("-n1", script, host=JETSON, env=offline)
    assert SERVED in output
    assert found["device"] == "cuda:0"
    (alone,), _ = train(script, host=CPU, env=offline, under=())
    assert (alone["weights"] - alone["before"]).abs().max() > 1e-3
    torch.testing.assert_close(found["weights"], alone["weights"], rtol=0, atol=1e-6)


def test_the_rest_can_be_imported_and_raises_only_when_it_is_used():
    output = fail(SCRIPTS / "imports_the_rest.py")
    assert "wrapped: False\nseen: False False None None\nserved: True True" in output
    assert "BackendError: torch.distributed.fsdp.FullyShardedDataParallel is missing" in output


def test_a_guarded_import_fails_as_it_does_without_us(tmp_path):
    code = """
for name in "tensor _tensor optim checkpoint _functional_collectives distributed_c10d".split():
    try:
        __import__(f"torch.distributed.{name}")
    except Exception as error:
        print(name, type(error).__name__)
"""
    (script := tmp_path / "script.py").write_text(code)
    _, stock = train(script, host=JETSON, under=())
    assert stock.count("Error") == 6
    assert train(script, host=JETSON)[1] == stock


@pytest.mark.parametrize("option", ["--nproc_per_node=2", "--tee=3", "--max_restarts=3"])
def test_the_stand_in_for_torchrun_says_what_it_cannot_do(option):
    output = fail("-m", "torch.distributed.run", option, "script.py", exit_code=2)
    assert "only to start one rank" in output
    assert "anyreduce run torchrun" not in output


def test_several_ranks_are_refused_with_advice():
    code = "import torch.distributed as dist\nif dist.is_available():\n dist.init_process_group()"
    output = fail("-n2", "script.py", code=code)
    assert "can run as one process, and not as 2.\nStart one rank" in output
    assert "group.wrap(model)" in output


def test_ranks_in_a_group_of_ours_are_not_told_that_they_are_alone():
    code = """
import anyreduce, torch
from torch.distributed import is_initialized
with anyreduce.init(device="cpu"):
    assert not hasattr(torch.distributed, "is_initialized")
    is_initialized()
"""
    assert "BackendError: This torch was built without" in fail("-n2", "script.py", code=code)


SPELLINGS = """
import sys, torch.distributed as dist
def helper():
    return dist.is_available()
kept = dist.is_available()
print("answers:", kept, helper(), dist.is_available() or None)
assert kept
"""


@pytest.mark.parametrize(
    ("options", "forced", "answers"),
    [
        (["-n1"], None, "True True True"),
        ([], '"1" ', "True True True"),
        ([], None, "False False None"),
        (["-n1"], "off", "False False None"),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_the_answer_to_a_ranks_own_script_is_one_and_can_be_forced(options, forced, answers):
    env, exit_code = {"ANYREDUCE_DISTRIBUTED": forced}, int("False" in answers)
    output = fail(*options, "script.py", code=SPELLINGS, exit_code=exit_code, env=env)
    assert f"answers: {answers}" in output
    assert ("set ANYREDUCE_DISTRIBUTED=1" in output) == (not options and not forced)


@pytest.mark.exhaustive
def test_a_library_may_name_the_operators_that_are_missing():
    code = """
import torch
operators = torch.ops._c10d_functional
def implements(keys):
    return lambda function: dict.fromkeys(keys, function)
@implements([operators.wait_tensor.default, torch.ops.c10d_functional.wait_tensor.default])
def table(): ...
print("seen:", len(table), hasattr(operators, "all_reduce"))
operators.wait_tensor(torch.ones(1))
"""
    output = fail("script.py", code=code)
    assert "seen: 2 False" in output
    assert "BackendError: torch.ops._c10d_functional.wait_tensor is missing" in output


OPENS_A_SAVED_WRAPPER = """
import sys, torch, torch.distributed as dist
model, op, expected = torch.load(sys.argv[1], weights_only=False)
assert type(model) is torch.nn.parallel.DistributedDataParallel and op is dist.ReduceOp.AVG
assert model(torch.ones(2)).tolist() == expected
sys.exit(f"opened, over {model.process_group.name()}")
"""


@pytest.mark.exhaustive
def test_a_wrapper_and_an_op_that_release_0_2_0_saved():
    saved = Path(__file__).with_name("wrapper-0.2.0.pt")
    assert "opened, over gloo" in fail("script.py", saved, code=OPENS_A_SAVED_WRAPPER)
