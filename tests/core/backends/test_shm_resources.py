"""What shm takes from the machine, and that it gives all of it back."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import anyreduce
from anyreduce._backends.shm import system
from anyreduce._tensors.chunks import read_chunk, write_chunk
from tests.support.machines import unavailable
from tests.support.processes import Job, run_ranks, shared_bytes, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@given(st.lists(st.integers(1, 4), max_size=4), st.integers(1, 30), st.randoms())
def test_chunks_follow_row_major_order_whatever_the_strides(shape, size, chance):
    order = chance.sample(range(len(shape)), len(shape))
    whole = torch.arange(2 * torch.Size(shape).numel()).view(*shape, 2)
    source, target = (tensor[..., 0].permute(order) for tensor in (whole, torch.zeros_like(whole)))
    for start in range(0, source.numel(), size):
        read_chunk(source, start, buffer := torch.empty(size, dtype=torch.int64))
        expected = source.reshape(-1)[start : start + size]
        assert torch.equal(buffer[: len(expected)], expected)
        write_chunk(target, start, buffer)
    assert torch.equal(target, source)


def extra_memory(mebibytes):
    """The most memory that moving a tensor of that size took, beyond the tensor itself."""
    tensor = torch.ones(mebibytes << 8, 1024)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = psutil.Process().memory_info().rss
    dist.all_reduce(tensor)
    dist.broadcast(tensor[:, :1000], 0)  # Not contiguous, to tempt a whole copy.
    dist.reduce(tensor, 0, dist.ReduceOp.MAX)
    dist.recv(tensor, 0) if dist.get_rank() else dist.send(tensor, 1)
    own = tensor.chunk(2)[dist.get_rank()]
    dist.reduce_scatter_tensor(own, tensor, dist.ReduceOp.AVG)
    dist.all_gather_into_tensor(tensor, own)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    assert tensor.min() == tensor.max() == 2
    return (int(status["VmHWM"].split()[0]) << 10) - before


def measure_memory():
    with anyreduce.init("shm", "cpu"):
        return extra_memory(100), extra_memory(1024), shared_bytes()


@linux_only
def test_memory_does_not_grow_with_the_tensor():
    """Not in forked ranks, whose memory also grows as they touch what they inherited."""
    for small, large, shared in run_ranks(measure_memory, 2, fresh=True):
        assert large <= small + (2 << 20)
        assert 0 < shared < 2 * (16 << 20)


def resources():
    return psutil.Process().num_fds(), shared_bytes()


def open_and_close():
    counts, threads = [], psutil.Process().num_threads()
    for _ in range(6):
        with anyreduce.init("shm", "cpu") as group:
            dist.recv(torch.ones(1), 0) if group.rank else dist.send(torch.ones(1), 1)
            dist.barrier(dist.new_group())
        wait_until(lambda: psutil.Process().num_threads() == threads)
        counts.append(resources())
    return counts


@linux_only
def test_closing_gives_everything_back():
    for counts in run_ranks(open_and_close, 2):
        assert len(set(counts)) == 1
        assert counts[0][1] == 0


def reduce_and_linger(as_on_macos):
    system._LINUX = not as_on_macos
    with anyreduce.init("shm", "cpu") as group:
        total = group.all_reduce(torch.ones(25_000_000))  # More than /dev/shm holds.
        Path(f"ready-{group.rank}-{total.min():g}").touch()
        threading.Event().wait()


def files_in_tmp():
    """The folders there belong to launchers, which other tests may be running."""
    return {path for path in Path("/tmp").glob("anyreduce*") if path.is_socket() or path.is_file()}


@linux_only
@pytest.mark.xdist_group("tmp")
@pytest.mark.parametrize("as_on_macos", [False, True])
def test_a_small_dev_shm_and_an_odd_temporary_folder_and_nothing_left(tmp_path, as_on_macos):
    temporary = tmp_path / ("длинный путь 长 " * 5) / ("x" * 120)
    temporary.mkdir(parents=True)
    small_shm = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    small_shm += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*small_shm, "true"]).returncode:
        unavailable("needs a mount namespace")
    before = files_in_tmp()
    with Job(reduce_and_linger, as_on_macos, env={"TMPDIR": temporary}, under=small_shm) as job:
        ranks = job.start_ranks(3)
        wait_until(lambda: len(list(job.folder.glob("ready-*-3"))) == 3)
        assert [os.listdir(f"/proc/{rank.pid}/root/dev/shm") for rank in ranks] == [[]] * 3
        for rank in ranks:
            rank.kill()
        job.wait()
        assert not job.survivors()
    assert not list(temporary.iterdir())
    assert files_in_tmp() == before
