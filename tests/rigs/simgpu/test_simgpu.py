"""What only the simulator has: faults, counters, and copies that are always late.

It runs inside the simulator: tests/rigs/test_rigs.py starts it.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import simgpu

LAUNCHER = [sys.executable, Path(__file__).with_name("simgpu")]


def python(code, *options, **env):
    command = [*LAUNCHER, *options, sys.executable, "-c", f"import os, torch\n{code}"]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_non_blocking_copy_needs_its_own_device_synchronized():
    host = torch.ones(3, device="cuda:1").to("cpu", non_blocking=True)
    assert host.is_pinned()
    assert host.isnan().all()
    torch.cuda.synchronize(0)
    assert host.isnan().all()
    torch.cuda.synchronize(1)
    assert host.tolist() == [1, 1, 1]


def test_counters():
    before = simgpu.counters()
    x = torch.ones(4).to("cuda:1")
    x.neg().cpu()
    after = simgpu.counters()
    change = [
        after[1][k] - before[1][k] for k in ("ops", "host_to_device", "device_to_host", "syncs")
    ]
    assert change == [1, 1, 1, 2]
    assert after[0]["ops"] == before[0]["ops"]


def test_visible_devices_are_fixed_at_first_use():
    code = """import simgpu
print(torch.cuda.device_count())
os.environ["CUDA_VISIBLE_DEVICES"] = "3,1,9,0"
torch.cuda.is_available()
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
print(simgpu.physical_id(0), simgpu.physical_id(1), torch.cuda.device_count())"""
    assert python(code, "--gpus", "4", CUDA_VISIBLE_DEVICES="0,2,3").split() == ["3", "3", "1", "2"]


def test_fork_after_use_raises():
    code = """torch.ones(1, device="cuda")
if os.fork() == 0:
    try: torch.ones(1, device="cuda")
    except RuntimeError as error: print(error, flush=True)
    os._exit(0)
os.wait()"""
    assert "forked subprocess" in python(code)


def test_no_distributed():
    code = "print(torch.distributed.is_available(), torch.ones(1).cuda().device)"
    assert python(code, "--no-distributed") == "False cuda:0"


RANK = """import faulthandler, os, sys, torch, torch.distributed as dist
faulthandler.enable()
backend, store, rank, device = sys.argv[1:]
dist.init_process_group(backend, init_method=f"file://{store}", rank=int(rank), world_size=2)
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


def output_of_two_ranks(folder, fault, backend, devices):
    command = [*LAUNCHER, "--gpus=2", fault, sys.executable, "-c", RANK, backend, folder / "store"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([*command, str(rank), device], **pipes)
        for rank, device in enumerate(devices.split())
    ]
    try:
        return "".join(rank.communicate(timeout=120)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()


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
def test_two_ranks(tmp_path, nccl, backend, devices, expected):
    assert output_of_two_ranks(tmp_path, f"--nccl={nccl}", backend, devices).count(expected) >= 2


@pytest.mark.parametrize(
    ("fault", "backend", "expected"),
    [
        ("--nccl=corrupts", "nccl", "result 0.0"),
        ("--nccl=hangs", "nccl", "Timeout"),
        ("--gloo=no-transport", "gloo", "unsupported gloo device"),
        ("--gloo=crashes-on-gpu", "gloo", "Segmentation fault"),
    ],
)
def test_injected_faults(tmp_path, fault, backend, expected):
    assert expected in output_of_two_ranks(tmp_path, fault, backend, "cuda:0 cuda:1")


def test_registered_host_memory_is_pinned():
    host, runtime = torch.zeros(4), torch.cuda.cudart()
    assert runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0) == 0
    host[2:].copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert host[2:].isnan().all()
    torch.cuda.synchronize()
    assert host.tolist() == [0, 0, 1, 1]
    assert runtime.cudaHostUnregister(host.data_ptr()) == 0
    assert not host.is_pinned()


def test_an_event_covers_only_the_copies_before_it():
    first = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
    event.synchronize()
    assert first.item() == 1
    assert second.isnan()
    torch.cuda.synchronize()


def test_registered_memory_must_not_change_under_a_copy_out_of_it():
    host, runtime = torch.zeros(4), torch.cuda.cudart()
    runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    host[:2].to("cuda", non_blocking=True)
    host[2:] = 1
    torch.cuda.synchronize()
    host[:2].to("cuda", non_blocking=True)
    host[1] = 1
    with pytest.raises(RuntimeError, match="overwritten"):
        torch.cuda.synchronize()
    runtime.cudaHostUnregister(host.data_ptr())
