"""`anyreduce test`: it passes where training is right, and says why where it is not."""

import json
import math
import os
import socket
from pathlib import Path

import pytest
import torch

from anyreduce._ddp import parity
from tests.released.stored import missing_keys
from tests.support.machines import CPU, SIMGPU, Host, require_simgpu
from tests.support.processes import ROOT, run_command

NO_DISTRIBUTED = Host(2, distributed=False)
# Start-up's own self-test would notice these, so it is turned off.
FAULTS = """
import wrapt

@wrapt.when_imported("anyreduce._backends.self_test")
def _(module):
    module.check_values = lambda *args, **kwargs: None

@wrapt.when_imported("anyreduce._backends.interface")
def _(module):
    stock = module.Backend.all_reduce
    module.Backend.all_reduce = lambda self, tensor, op, contents="": {}
"""
NO_AVERAGING = FAULTS.format("None if tensor.is_floating_point() else stock(self, tensor, op)")
SUM_FOR_MEAN = FAULTS.format("stock(self, tensor, 'sum' if op == 'mean' else op)")
IN_A_CHECK = "import os, sys, time\nif 'anyreduce._cli.verify.child' in sys.orig_argv:\n    {}"
# What doctor's child would report of a CPU-only torch, without the time of importing one.
QUICK_FINDINGS = """
if "anyreduce._cli.doctor.torch_child" in sys.orig_argv:
    from anyreduce._process.child import report_to_parent
    report_to_parent({"version": "2.13.0", "cuda": None, "rocm": None, "built_with": []})
    os._exit(0)
"""

starts_ray = pytest.mark.xdist_group("ray")


@pytest.fixture
def command(tmp_path):
    def run(*arguments, sitecustomize="", env=None, **options):
        (tmp_path / "sitecustomize.py").write_text(sitecustomize)
        path = os.pathsep.join(filter(None, [str(tmp_path), str(ROOT), os.getenv("PYTHONPATH")]))
        return run_command("test", *arguments, env={"PYTHONPATH": path, **(env or {})}, **options)

    return run


def checks_of(done):
    report = json.loads(done.stdout)
    assert (report["format"], report["passed"]) == (1, done.code == 0)
    assert missing_keys("test.json", report) == set()
    return report["checks"]


def words(text):
    return " ".join(text.split())


def test_two_gpus_pass_with_progress(command):
    done = command("PyTorch", host=Host(2, nccl="absent", gloo="no-transport"))
    assert done.stdout.splitlines() == [
        "PASS  pytorch: 2 ranks on cuda:0, cuda:1, over shm",
        "      not nccl: torch was built without NCCL",
        "",
        "Passed: the weights match one process's, on simgpu, simgpu.",
    ]
    assert "Training through pytorch, 2 ranks on cuda:0, cuda:1..." in done.stderr
    assert done.code == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [Host(2, nccl="absent"), Host(1, nccl="absent"), CPU], ids=str)
def test_fsdp_and_a_comm_hook_pass_with_each_rank_on_one_gpu(command, host):
    checks = checks_of(command("fsdp", "comm-hook", "--json", host=host))
    opened = {2: [["cuda:0"], ["cuda:1"]], 1: [["cuda:0"]] * 2, 0: [[], []]}[host.gpus]
    assert [(c["name"], c["state"], c["gpus_opened"]) for c in checks] == [
        (name, "pass", opened) for name in ("fsdp", "comm-hook")
    ]


WRONG_SHARDS_AND_HALVES = """
import wrapt

@wrapt.when_imported("anyreduce._c10d.process_group")
def _(module):
    def zeroing(name, is_hit):
        stock = getattr(module.ProcessGroup, name)
        def call(self, *args, **kwargs):
            if is_hit(*args):
                (args[0][0] if name == "allreduce" else args[1]).zero_()
            return stock(self, *args, **kwargs)
        setattr(module.ProcessGroup, name, call)
    zeroing("allreduce", lambda tensors, *_: str(tensors[0].dtype) == "torch.float16")
    zeroing("reduce_scatter_single", lambda *_: True)
"""


@pytest.mark.exhaustive
def test_faults_that_only_fsdp_or_a_comm_hook_meets_are_found(command):
    done = command("pytorch", "fsdp", "comm-hook", "--json", sitecustomize=WRONG_SHARDS_AND_HALVES)
    assert [(c["state"], c["weight_error"] > 0.5) for c in checks_of(done)] == [
        ("pass", False),
        *[("fail", True)] * 2,
    ]


TOUCHES_GPU_0 = """
import wrapt

@wrapt.when_imported("anyreduce._ddp.parity")
def _(module):
    stock = module.make_optimizer
    module.make_optimizer = lambda model: (module.torch.ones(1).cuda(0), stock(model))[1]
"""


@pytest.mark.exhaustive
def test_a_rank_that_opens_another_ranks_gpu_fails(command):
    done = command("pytorch", sitecustomize=TOUCHES_GPU_0, host=NO_DISTRIBUTED, cards_each=2)
    assert "right, but rank 1 has opened a context on cuda:0 and cuda:1" in words(done.stdout)
    assert done.code == 1


NO_WAY_ROUND = """
import wrapt

@wrapt.when_imported("anyreduce._split.peer_copies")
def _(module):
    module._copy_through_host = lambda: None
"""


@pytest.mark.exhaustive
def test_a_split_is_checked_with_its_copies_between_cards(command):
    broken = Host(2, distributed=False, peer_copies="corrupt")
    assert command("split", host=broken).stdout.splitlines()[:2] == [
        "PASS  split: one process on cuda:0, cuda:1",
        "      not direct copies: a direct copy from cuda:0 to cuda:1 gave wrong values",
    ]
    done = command("split", host=broken, sitecustomize=NO_WAY_ROUND)
    assert (done.code, done.stdout[:11]) == (1, "FAIL  split")
    assert "The weights differ from the CPU's" in done.stdout
    assert "It needs two CUDA GPUs" in command("split", host=Host(1)).stdout


@pytest.mark.exhaustive
@starts_ray
def test_one_gpu_passes_in_every_framework_alone_and_shared(command):
    done = command("--json", host=Host(1, distributed=False))
    assert [(c["name"], c["state"], c["devices"], c["backend"]) for c in checks_of(done)] == [
        (name, "pass", ["cuda:0"] * ranks, backend)
        for name in ("pytorch", "lightning", "rllib")
        for ranks, backend in ((1, "none"), (2, "shm"))
    ]
    assert all(check["weight_error"] < 1e-3 for check in checks_of(done))
    assert done.code == 0


@starts_ray
@pytest.mark.wine
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",  # Under Wine, minutes each.
    ["pytorch", "lightning", pytest.param("rllib", marks=pytest.mark.old_releases)],
)
def test_with_no_gpu_it_passes_on_the_cpu_and_says_so(command, name):
    done = command(name)
    assert f"PASS  {name}: 2 ranks on cpu, over shm" in done.stdout
    assert "No GPU is visible, so none was tested" in words(done.stdout)
    assert done.code == 0


def test_it_fails_when_gradients_are_not_averaged(command):
    done = command("pytorch", sitecustomize=NO_AVERAGING)
    assert done.stdout.startswith("FAIL  pytorch: 2 ranks on cpu, over shm")
    assert "The weights differ from one process's" in words(done.stdout)
    assert "The ranks differ from each other" in words(done.stdout)
    assert done.code == 1


@pytest.mark.exhaustive
@starts_ray
def test_every_framework_fails_when_ranks_agree_on_a_sum_for_a_mean(command):
    done = command("--json", sitecustomize=SUM_FOR_MEAN, host=NO_DISTRIBUTED)
    checks = {check["name"]: check for check in checks_of(done)}
    assert list(checks) == ["pytorch", "split", "lightning", "rllib"]
    assert checks.pop("split")["state"] == "pass"  # It has no collectives.
    for check in checks.values():
        assert (check["state"], check["weight_error"] > 0.3) == ("fail", True)
        assert "The ranks agree with each other" in check["cause"]
    assert done.code == 1


@pytest.mark.parametrize("corrupted", [math.nan, math.inf, 1.0])
def test_one_wrong_weight_on_one_rank_is_found(corrupted):
    before = parity.weights_of(model := parity.make_model())
    parity.train(model, parity.whole_batch(2))
    ranks = [parity.Trained.of(model, before) for _ in range(2)]
    assert parity.compare_with_one_process(ranks) == (0, None)
    ranks[1].after["2.weight"][5, 7] = corrupted
    assert "'2.weight' on rank 1" in parity.compare_with_one_process(ranks)[1]


def test_the_rounding_of_tf32_is_no_failure():
    """bfloat16 keeps three bits fewer."""
    before = parity.weights_of(model := parity.make_model())
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        parity.train(model, parity.whole_batch(1))
    error, cause = parity.compare_with_one_process([parity.Trained.of(model, before)])
    assert (error > 0, cause) == (True, None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("print('last words', flush=True); os._exit(9)", "The process ended with exit code 9."),
        ("print('last words', flush=True); os._exit(0)", "The process exited."),
        ("print('last words', flush=True); time.sleep(600)", "The process hung for 3 s (15 times"),
    ],
    ids=["crashes", "exits", "hangs"],
)
def test_a_check_that_never_reports_fails(command, fault, cause):
    script, impatient = IN_A_CHECK.format(fault) + QUICK_FINDINGS, {"ANYREDUCE_PROBE_TIMEOUT": 0.2}
    done = command(
        "pytorch", "--json", sitecustomize=script, env=impatient if "hung" in cause else {}
    )
    ((check,), code) = checks_of(done), done.code
    assert (check["state"], check["output"], code) == ("fail", ["last words"], 1)
    assert check["cause"].startswith(cause)


def test_the_json_has_the_traceback_and_nothing_personal(command):
    secret = f"{Path.home() / 'lib'} of ada on {socket.gethostname()}"
    fault = (
        f"import anyreduce._cli.verify.pytorch as p; p.launch = lambda *a, **k: open({secret!a})"
    )
    env = {"USER": "ada", "ANYREDUCE_TOKEN": "hunter2", "NCCL_API_KEY": "hunter2"}
    done = command(
        "pytorch", "--json", sitecustomize=IN_A_CHECK.format(fault) + QUICK_FINDINGS, env=env
    )
    (check,) = checks_of(done)
    assert check["cause"].startswith("FileNotFoundError")
    assert check["cause"].endswith("lib of <user> on <host>'")
    assert "Traceback (most recent call last):" in check["output"]
    assert check["output"][-1] == check["cause"]
    assert [each for each in ("hunter2", Path.home().name, " ada ") if each in done.stdout] == []


@pytest.mark.parametrize(
    ("missing", "cause"), [("ray", "It is not installed"), ("gymnasium", "needs the extra")]
)
def test_what_is_not_installed_is_skipped_and_nothing_tested_is_no_pass(command, missing, cause):
    hide = f"import os, sys; sys.modules[{missing!r}] = None"
    done = command("rllib", sitecustomize=hide + QUICK_FINDINGS)
    assert done.stdout.startswith("SKIP  rllib")
    assert cause in words(done.stdout)
    assert (done.stdout.splitlines()[-1], done.code) == ("Failed: nothing could be tested.", 1)


def test_a_gpu_that_torch_cannot_use_is_a_failure_and_not_a_pass_on_the_cpu(command):
    require_simgpu("this needs a CPU-only torch")
    path = os.pathsep.join([str(SIMGPU.with_name("bin")), os.environ["PATH"]])
    driver_alone = {"SIMGPU_COUNT": 1, "SIMGPU_DRIVER": "580.65.06", "CUDA_VISIBLE_DEVICES": None}
    done = command(env={**driver_alone, "PATH": path})
    assert done.stdout.startswith("FAIL  devices")
    assert "is a CPU-only build. Install a CUDA build" in words(done.stdout)
    assert ("Training" in done.stderr, done.code) == (False, 1)


@pytest.mark.parametrize(
    ("arguments", "env", "complaint"),
    [
        (["lightening"], {}, "Did you mean 'lightning'"),
        ([], {"ANYREDUCE_BACKEND": "mpi"}, "ANYREDUCE_BACKEND='mpi' is unknown"),
        ([], {"ANYREDUCE_PROBE_TIMEOUT": "soon"}, "positive number of seconds"),
    ],
)
def test_bad_input_starts_nothing(command, arguments, env, complaint):
    done = command(*arguments, env=env)
    assert (done.code, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert "Looking" not in done.stderr
