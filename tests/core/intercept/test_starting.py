"""Starts that stock cannot make are cured or named, and no unchecked NCCL is handed over."""

import json
import socket
import sys

import psutil
import pytest

from tests.core.intercept.test_serving import TORCHRUN
from tests.core.launch.test_run import running
from tests.support.machines import CPU, Host
from tests.support.processes import Job, wait_until

pytestmark = pytest.mark.exhaustive  # Each starts several interpreters.
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs namespaces")

RUN = ("-m", "anyreduce", "run")
IMPORTS = "import torch, torch.distributed as dist\n"
ADDS = "dist.all_reduce(total := torch.ones(8, device=device)); note('sum', total.tolist())\n"
RIGHT = [[2.0] * 8] * 2


def adding(backend, more="", before="", device="'cpu'"):
    opens = f"dist.init_process_group({backend!r}{more})\n"
    return f"{IMPORTS}{before}\n{opens}device = {device}\n{ADDS}"


OWN_GPU = "f'cuda:{RANK}'"
CHOOSES = "torch.cuda.set_device(RANK); torch.ones(1).cuda()\n"
# Only the probe's children read these, since this process has started CUDA and made its choice.
NO_PROBE = "os.environ['SIMGPU_DRIVER'] = '470.82.01'"
PROBE_PASSES = """
from anyreduce._init.probe import cache as probing
probing.run_probe = lambda *_: probing.ProbeResult(None)
"""
WAS_ALONE = """
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.destroy_process_group()
"""


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    ("nccl", "before"),
    [
        pytest.param("corrupts", NO_PROBE, id="no probe"),
        pytest.param("broken", NO_PROBE, id="no probe, and it raises"),
        pytest.param("corrupts", PROBE_PASSES, id="the probe passes", marks=pytest.mark.slow),
        pytest.param("corrupts", WAS_ALONE, id="a group of one passed"),
    ],
)
def test_a_faulty_nccl_is_replaced(nccl, before):
    code = adding("nccl", before=CHOOSES + before, device=OWN_GPU)
    code += "dist.all_reduce(total, group=dist.new_group()); note('again', total[-1].item())"
    with running(code, host=Host(2, nccl=nccl)) as run:
        assert run.finish() == 0
        assert (run.notes("sum"), run.notes("again")) == (RIGHT, [4, 4])
        assert 'init_process_group("nccl") is served by shm' in run.job.output()


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("nccl", ["corrupts", "working"])
def test_gpus_that_are_chosen_later_are_checked_at_their_first_use(nccl):
    code = f"""{IMPORTS}{PROBE_PASSES}
stock = vars(dist.ProcessGroup)["allreduce"]
dist.init_process_group("nccl")
subgroup = dist.new_group()
os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"
torch.cuda.set_device(RANK)
errors = []
for use in (
    lambda: dist.all_reduce(torch.ones(8).cuda(), group=subgroup),
    lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda()),
    lambda: dist.broadcast(torch.ones(8).cuda(), 0),
):
    try:
        use()
    except RuntimeError as error:
        errors.append("wrong values" in str(error) and "ANYREDUCE_BACKEND=shm" in str(error))
import simgpu
note("seen", [errors, simgpu.physical_id(), vars(dist.ProcessGroup)["allreduce"] is stock])
dist.destroy_process_group()
"""
    with running(code, host=Host(4, nccl=nccl, can_pin=False)) as run:
        assert run.finish() == 0
        errors, is_restored = [True] * 3 * (nccl == "corrupts"), nccl == "working"
        assert run.notes("seen") == [[errors, gpu, is_restored] for gpu in (2, 3)]


@pytest.mark.usefixtures("empty_cache")
def test_an_nccl_that_can_be_neither_probed_nor_checked_at_once_is_replaced():
    code = f"""{IMPORTS}
from torch.distributed._functional_collectives import all_reduce
driver = os.environ["SIMGPU_DRIVER"]
{NO_PROBE}
dist.init_process_group("nccl")
os.environ["SIMGPU_DRIVER"] = driver
note("sum", all_reduce(torch.ones(8).cuda(RANK), "sum", dist.group.WORLD).wait().tolist())
"""
    with running(code, host=Host(2, nccl="corrupts")) as run:
        assert (run.finish(), run.notes("sum")) == (0, RIGHT)
        assert "is served by shm: it could not be tried" in run.job.output()


@pytest.mark.parametrize("by_hand", [False, True], ids=["launcher", "by hand"])
def test_one_group_after_another_on_one_port(by_hand):
    """It runs on each end of torch's range too, and needs no GPU."""
    code = """
import os, time, psutil
held = []
for backend in ["nccl", "cpu:gloo,cuda:nccl"] * 3:
    dist.init_process_group(backend)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.ones(1)).backward()
    dist.all_reduce(model.module.bias.grad, group=dist.new_group(backend="gloo"))
    assert (dist.get_backend(), model.module.bias.grad.item()) == (backend, 2)
    time.sleep(0.2 * (dist.get_rank() == 0))
    dist.destroy_process_group()
    held.append(psutil.Process().num_threads())
print("grew:", held[-1] > held[1] + 2)
"""
    with Job() as job:
        if by_hand:
            for rank in range(2):
                start_by_hand(job, code, rank, (*RUN, "python"))
        else:
            job.start(*RUN, "-n2", "python", "-c", IMPORTS + code)
        job.wait()
        assert job.output().count("grew: False") == 2
        assert "Traceback" not in job.output()


@pytest.mark.gpu
def test_a_working_nccl_passes_the_check_at_its_first_use():
    with running(adding("nccl", device=OWN_GPU), host=Host(2, nccl="working")) as run:
        assert (run.finish(), run.notes("sum")) == (0, RIGHT)
        assert "anyreduce:" not in run.job.output()


@pytest.mark.gpu
def test_ddp_that_is_built_on_a_side_stream_is_waited_for():
    """As Lightning builds it. The two ranks share one card."""
    code = f"""{IMPORTS}
dist.init_process_group("nccl")
model = torch.nn.Linear(2048, 2048, bias=False).cuda()
torch.nn.init.constant_(model.weight, RANK + 1)
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    torch.nn.parallel.DistributedDataParallel(model)
note("weights", [model.weight.min().item(), model.weight.max().item()])
"""
    with running(code, host=Host(1)) as run:
        assert (run.finish(), run.notes("weights")) == (0, [[1, 1]] * 2)


def test_nccl_is_checked_as_a_subgroup_of_gloo_too():
    code = f"""{IMPORTS}{CHOOSES}
dist.init_process_group("cpu:gloo")
dist.all_reduce(total := torch.ones(8).cuda(), group=dist.new_group(backend="nccl"))
note("sum", total.tolist())
"""
    with running(code, host=Host(2, nccl="corrupts")) as run:
        assert (run.finish(), run.notes("sum")) == (0, RIGHT)
        assert 'new_group("nccl") is served by shm: the probe' in run.job.output()
        assert "Traceback" not in run.job.output()


def test_a_served_script_can_catch_a_lost_peer_by_torchs_type():
    code = adding("nccl") + "RANK and os._exit(0)\ntry:\n dist.barrier()\n"
    with running(code + "except dist.DistBackendError:\n note('caught', True)") as run:
        assert (run.finish(), run.notes("caught")) == (0, [True])


def start_by_hand(job, code, rank, under):
    variables = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.port}
    return job.start(*under, "-c", IMPORTS + code, env=variables)


@pytest.mark.parametrize("served", [0, 1])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_ranks_of_which_only_one_is_served(backend, served):
    code = f"dist.init_process_group({backend!r})\nassert dist.get_rank() == int(__import__('os')"
    code += ".environ['RANK'])\ndist.all_reduce(total := torch.ones(1)); print('sum', total.item())"
    with Job(
        host=Host(2 * (backend == "nccl"), nccl=None if backend == "gloo" else "working")
    ) as job:
        ranks = [start_by_hand(job, code, r, (*RUN, "python") * (r == served)) for r in range(2)]
        job.wait([ranks[served]])
        assert f"rank {1 - served} is not served" in job.output()
        assert "for every rank, or for none" in job.output()
        if backend == "gloo":
            job.wait()
            assert job.output().count("sum 2.0") == 2
        else:
            assert ranks[served].returncode == 1


def test_a_rank_that_connects_and_says_nothing_is_named():
    """As an unserved rank over real NCCL does, which sets no key."""
    with Job() as job:
        start_by_hand(job, "dist.init_process_group('nccl')", 0, (*RUN, "python"))
        start_by_hand(
            job, "s = next(dist.rendezvous('env://')); import time; time.sleep(99)", 1, ()
        )
        wait_until(lambda: "waiting for rank 1. If a rank is not just slow" in job.output())


@pytest.mark.parametrize("method", ["env://", "file"])
def test_a_rank_that_ends_before_it_joins_is_missed_at_once(method, tmp_path):
    url = method if method == "env://" else (tmp_path / "meeting").as_uri()
    code = adding("gloo", f", {url!r}, rank=RANK, world_size=2")
    with running("RANK and sys.exit()\n" + code) as run:
        assert run.finish() == 1
        assert "Lost rank 1: it ended, with no error" in run.job.output()


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_file_from_runs_that_died_is_harmless(backend, tmp_path):
    """One dies as it starts, and one in training."""
    url = (meeting := tmp_path / "meeting").as_uri()
    code = adding(backend, f", {url!r}, rank=RANK, world_size=2")
    with running(f"RANK and (wait_for({str(meeting)!r}), os._exit(1))\n{code}") as run:
        assert run.finish() == 1
    for late in range(2):
        with running(f"time.sleep(4 * (RANK == {late}))\n{code}dist.barrier(); os._exit(0)") as run:
            assert (run.finish(), run.notes("sum")) == (0, RIGHT)
        assert meeting.exists()


@pytest.mark.wine
@pytest.mark.skipif(sys.platform != "win32", reason="only there are paths not UTF-8")
@pytest.mark.parametrize("user", ["Zoë", "长"])
def test_a_file_under_a_user_name_that_is_not_ascii(user, tmp_path):
    (tmp_path / user).mkdir()
    url = (tmp_path / user / "meeting").as_uri()
    with running(adding("gloo", f", {url!r}, rank=RANK, world_size=2")) as run:
        assert (run.finish(), run.notes("sum")) == (0, RIGHT)


def test_under_our_launcher_nothing_listens_beyond_loopback():
    code = adding("nccl", before="os.environ['MASTER_ADDR'] = 'localhost'") + "import psutil\n"
    code += "note('ips', [c.laddr.ip for c in psutil.Process().net_connections() if not c.raddr])"
    with running(code + "; dist.barrier()") as run:
        assert run.finish() == 0
        assert {ip for ips in run.notes("ips") for ip in ips} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("line", "opens", "fix"),
    [
        ("--master-port={port}", "", "Leave out --master-port"),
        (f"{TORCHRUN} --master_port={{port}}", "", "by --master-port or --rdzv-endpoint"),
        (
            "-n1",
            "os.environ['MASTER_PORT'] = '{port}'; open_()",
            "If the script sets that variable",
        ),
        ("-n1", "open_('tcp://127.0.0.1:{port}', rank=0, world_size=1)", "gives as init_method"),
    ],
    ids=["our flag", "torchrun's flag", "variable", "URL"],
)
def test_a_port_that_is_taken(line, opens, fix):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        code = f"{IMPORTS}open_ = lambda *a, **k: dist.init_process_group('gloo', *a, **k)\n{opens}"
        with running(code.format(port=port), *line.format(port=port).split(), "script.py") as run:
            assert run.finish() != 0
            assert f"Port {port} is taken by process {psutil.Process().pid}" in run.job.output()
            assert fix in run.job.output()


@pytest.mark.slow
def test_no_launcher():
    with running(adding("nccl"), "script.py") as run:
        assert run.finish() == 1
        assert "ValueError: Error initializing" in run.job.output()
        assert "was started without one. Use `anyreduce run -n 2" in run.job.output()


def in_own_namespaces(setup):
    run = 'env -u GLOO_SOCKET_IFNAME "$@"'
    return ["unshare", "--uts", "--net", "--map-root-user", "sh", "-c", f"{setup} && {run}", "-"]


def named(name):
    rename = f"import socket; socket.sethostname({json.dumps(name)})"
    return f"ip link set lo up && {sys.executable} -c '{rename}'"


@linux_only
@pytest.mark.parametrize(
    ("setup", "backend", "said"),
    [
        (named("my laptop"), "nccl", "'my laptop', cannot be looked up"),
        (named("10.9.9.9"), "gloo", "is no address of this machine"),
    ],
    ids=["no address", "an old address"],
)
def test_a_host_name_that_leads_nowhere(setup, backend, said):
    with Job(under=in_own_namespaces(setup)) as job:
        (job.folder / "script.py").write_text(f"note = print\n{adding(backend)}")
        process = job.start(*RUN, *TORCHRUN.split(), "--standalone", "script.py")
        job.wait()
        assert (process.returncode, job.output().count("[2.0, 2.0")) == (0, 2)
        assert said in job.output()


@linux_only
def test_gloo_is_served_where_its_address_is_closed():
    closed = "ip addr add 10.9.9.9 dev lo && ip rule add pref 1 to 10.9.9.9 prohibit"
    local_last = "ip rule add pref 2 lookup local && ip rule del pref 0"
    with Job(under=in_own_namespaces(f"{named('10.9.9.9')} && {closed} && {local_last}")) as job:
        (job.folder / "script.py").write_text(f"note = print\n{adding('gloo')}")
        process = job.start(*RUN, "-n2", "script.py")
        job.wait()
        assert (process.returncode, job.output().count("[2.0, 2.0")) == (0, 2)
        assert "is served by shm: Gloo's address, 10.9.9.9, cannot be reached" in job.output()


@pytest.mark.parametrize(
    "host", [CPU, pytest.param(Host(1, gloo="working"), marks=pytest.mark.gpu)], ids=str
)
def test_gloo_needs_a_probe_only_on_gpus_and_only_once(host, empty_cache):
    code = f"""{IMPORTS}
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
for _ in range(2):
    started = []
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    print("children:", len(started))
"""
    with running(code, "script.py", host=host) as run:
        assert run.finish() == 0
        assert run.job.output().splitlines() == [f"children: {host.gpus}", "children: 0"]


def test_a_gloo_that_crashes_on_gpus_is_served():
    host = Host(2, nccl="absent", gloo="crashes-on-gpu")
    with running(adding("gloo", device=OWN_GPU), host=host) as run:
        assert (run.finish(), run.notes("sum")) == (0, RIGHT)
        assert 'init_process_group("gloo") is served by shm: the probe' in run.job.output()
