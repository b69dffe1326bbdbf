"""The machines that simgpu makes, and their faults. Each case takes processes of its own."""

import pytest

from tests.support.machines import Host, require_simgpu
from tests.support.processes import Job


def output_of(code, host, arguments_of_each):
    require_simgpu("this is a test of simgpu")
    with Job(host=host, env={"GLOO_SOCKET_IFNAME": "lo"}) as job:
        (job.folder / "script.py").write_text(code)
        for arguments in arguments_of_each:
            job.start("script.py", *arguments, preload="torch")
        job.wait()
        return job.output()


def python(code, host):
    output = output_of(f"import os, torch\n{code}", host, [()])
    assert "Traceback" not in output
    return output.strip()


def test_visible_devices_are_fixed_at_first_use():
    code = """import simgpu
print(torch.cuda.device_count())
os.environ["CUDA_VISIBLE_DEVICES"] = "3,1,9,0"
torch.cuda.is_available()
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
print(simgpu.physical_id(0), simgpu.physical_id(1), torch.cuda.device_count())"""
    assert python(code, Host(4, mask="0,2,3")).split() == ["3", "3", "1", "2"]


def test_fork_after_use_raises():
    code = """torch.ones(1, device="cuda")
if os.fork() == 0:
    try: torch.ones(1, device="cuda")
    except RuntimeError as error: print(error, flush=True)
    os._exit(0)
os.wait()"""
    assert "forked subprocess" in python(code, Host(1))


def test_no_distributed():
    code = "print(torch.distributed.is_available(), torch.ones(1).cuda().device)"
    assert python(code, Host(1, distributed=False)) == "False cuda:0"


RANK = """import faulthandler, os, sys, torch, torch.distributed as dist
faulthandler.enable()
backend, store, rank, device = sys.argv[1:]
dist.init_process_group(backend, store=dist.FileStore(store, 2), rank=int(rank), world_size=2)
x = torch.full((1, 1), int(rank) + 1.0, device=device)
total = x.clone()
if os.environ["NCCL_SIMGPU"] == "hangs":
    faulthandler.dump_traceback_later(2, exit=True)
dist.all_reduce(total)
torch.cuda.set_device(device)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
for _ in range(3):
    model.zero_grad()
    model(x).sum().backward()
ranks = [None, None]
dist.all_gather_object(ranks, int(rank))
print("result", total.item(), model.module.weight.grad.item(), ranks)
dist.barrier()
dist.destroy_process_group()"""


def output_of_two_ranks(fault, backend, devices):
    ranks = [(backend, "store", rank, device) for rank, device in enumerate(devices.split())]
    return output_of(RANK, Host(2, **fault), ranks)


@pytest.mark.parametrize(
    ("nccl", "backend", "devices", "expected"),
    [
        ("working", "nccl", "cuda:0 cuda:1", "result 3.0 1.5 [0, 1]"),
        ("absent", "gloo", "cuda:0 cuda:1", "result 3.0 1.5 [0, 1]"),
        ("working", "nccl", "cuda:0 cuda:0", "Duplicate GPU detected"),
        ("working", "nccl", "cpu cpu", "No backend type associated with device type cpu"),
        ("absent", "nccl", "cuda:0 cuda:1", "doesn't have NCCL built in"),
        ("broken", "nccl", "cuda:0 cuda:1", "unhandled system error"),
    ],
)
def test_two_ranks(nccl, backend, devices, expected):
    assert output_of_two_ranks({"nccl": nccl}, backend, devices).count(expected) >= 2


@pytest.mark.parametrize(
    ("fault", "backend", "expected"),
    [
        ({"nccl": "corrupts"}, "nccl", "result 0.0"),
        ({"nccl": "hangs"}, "nccl", "Timeout"),
        ({"gloo": "no-transport"}, "gloo", "unsupported gloo device"),
        ({"gloo": "crashes-on-gpu"}, "gloo", "Segmentation fault"),
    ],
)
def test_injected_faults(fault, backend, expected):
    assert expected in output_of_two_ranks(fault, backend, "cuda:0 cuda:1")


def test_nccl_with_no_device_id_takes_the_gpu_of_its_rank():
    assert (
        output_of_two_ranks({"nccl": "working"}, "nccl", "cuda:1 cuda:0").count(
            "constrained to cuda"
        )
        == 2
    )


LEAVING = """import os, sys, time, torch, torch.distributed as dist
rank, end = int(sys.argv[1]), getattr(dist.distributed_c10d, sys.argv[2])
dist.init_process_group("nccl", store=dist.FileStore("store", 2), rank=rank, world_size=2)
dist.all_reduce(torch.ones(1, device=rank))
deadline = time.monotonic() + float(sys.argv[3])
while rank and not os.path.exists("left") and time.monotonic() < deadline:
    time.sleep(0.02)
if rank:
    print("rank 0 has left:", os.path.exists("left"))
end()
open("left", "w").close()"""


@pytest.mark.parametrize(
    ("end", "patience", "left"),
    [("destroy_process_group", 1, False), ("_abort_process_group", 60, True)],
)
def test_to_destroy_nccl_waits_for_the_others_and_to_abort_does_not(end, patience, left):
    output = output_of(LEAVING, Host(2, nccl="working"), [(rank, end, patience) for rank in (0, 1)])
    assert f"rank 0 has left: {left}" in output


def test_a_script_that_ends_just_after_backward_does_not_abort():
    """On one core, and with this thread holding the GIL, autograd's thread is late to clean up."""
    code = """import ctypes, sys
sys.setswitchinterval(10)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
x = torch.ones(2, device="cuda", requires_grad=True)
x.register_hook(lambda _: os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0)))
for _ in range(2):
    x.sum().backward()
ctypes.PyDLL(None).usleep(100_000)
"""
    assert output_of(f"import os, torch\n{code}", Host(1), [()] * 4) == ""
