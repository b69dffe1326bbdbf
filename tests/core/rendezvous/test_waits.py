"""What ends a wait for another rank, and whether the cause arrives."""

import concurrent.futures
import contextlib
import gc
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import anyreduce
from tests.support.machines import CPU, Host
from tests.support.processes import TIMEOUT, Job, caught, run, run_ranks, wait_until

each_backend = pytest.mark.parametrize(
    ("backend", "host"), [("shm", CPU), ("gloo", Host(gloo="working"))], ids=["shm", "gloo"]
)
WITH_NCCL = Host(2, nccl="working")
SHORT = timedelta(seconds=0.3)


def with_timeout(options):
    options.timeout = SHORT
    return options


TIMED_CALLS = {
    "irecv": lambda group: dist.irecv(torch.ones(1), 1, group).wait(SHORT),
    "barrier": lambda group: group.barrier(opts=with_timeout(dist.BarrierOptions())),
    "all_reduce": lambda group: group.allreduce(
        [torch.ones(1)], with_timeout(dist.AllreduceOptions())
    ),
    "monitored_barrier": lambda group: group.monitored_barrier(SHORT),
    "set_timeout": lambda group: (group.set_timeout(SHORT), dist.barrier(group)),
}


def call_a_rank_that_never_answers(backend):
    with anyreduce.init(backend, "cpu", timeout=60) as group:
        errors = {}
        for name, call in TIMED_CALLS.items():
            subgroup = dist.new_group(timeout=timedelta(seconds=60))
            if group.rank == 0:
                errors[name] = str(caught(call, subgroup))
            group.barrier()
        dist.group.WORLD.monitored_barrier(timedelta(seconds=30))
        return errors


@each_backend
def test_a_timeout_for_one_call_holds(backend, host):
    errors = run_ranks(call_a_rank_that_never_answers, 2, backend, host=host)[0]
    assert all("after 0.3 s" in errors[name] for name in TIMED_CALLS), errors
    assert "Gave up on rank 1" in errors["monitored_barrier"]


def close_under_threads(backend):
    pool = concurrent.futures.ThreadPoolExecutor()
    with anyreduce.init(backend, timeout=300) as group:
        tensor = torch.ones(1, device=group.device)
        calls = [lambda: group.all_reduce(tensor).item()]
        if backend != "nccl":
            subgroup = dist.new_group()
            calls += [lambda: dist.recv(tensor, 1), lambda: dist.barrier(subgroup)]
        if group.rank == 1:
            return wait_until(Path("released").exists)
        waiting = [pool.submit(call) for call in calls]
        time.sleep(0.5)
    errors = [future.exception(timeout=30) for future in waiting]
    Path("released").touch()
    return errors


@pytest.mark.parametrize(
    ("backend", "host"),
    [("shm", CPU), ("gloo", Host(gloo="working")), ("nccl", WITH_NCCL)],
    ids=str,
)
def test_close_releases_threads_that_are_waiting(backend, host):
    for error in run_ranks(close_under_threads, 2, backend, host=host)[0]:
        assert isinstance(error, anyreduce.CollectiveError)
        assert "was closed" in str(error)


def reduce_across_a_pause(backend):
    with anyreduce.init(backend, "cpu", timeout=60) as group:
        group.barrier()
        impatient = dist.new_group(timeout=timedelta(seconds=2))
        group.barrier()
        Path(f"pid-{group.rank}-{os.getpid()}").touch()
        if group.rank == 1:
            wait_until(Path("resumed").exists)
        dist.all_reduce(total := torch.ones(1), group=impatient)
        return total.item()


@each_backend
def test_a_job_that_was_paused_whole_goes_on(backend, host):
    with Job(reduce_across_a_pause, backend, host=host) as job:
        job.start_ranks(2)
        wait_until(lambda: len(list(job.folder.glob("pid-*"))) == 2, TIMEOUT)
        ranks = [psutil.Process(int(path.name.split("-")[2])) for path in job.folder.glob("pid-*")]
        time.sleep(0.2)
        for rank in ranks:
            rank.suspend()
        time.sleep(2.5)
        for rank in ranks:
            rank.resume()
        time.sleep(0.3)
        (job.folder / "resumed").touch()
        assert job.results(2) == [2, 2]


@contextlib.contextmanager
def closed_by_hand(group):
    try:
        yield group
    finally:
        group.close()


def raise_inside_the_block(backend, manage, on_a_subgroup):
    with manage(anyreduce.init(backend, "cpu", timeout=60)) as group:
        waited_on = dist.new_group() if on_a_subgroup else None
        if group.rank == 1:
            raise ValueError("the first cause")
        dist.barrier(waited_on)


def raise_in_each_way(backend):
    ways = [(lambda group: group, False), (closed_by_hand, False)]
    ways += [(closed_by_hand, True)] * (backend == "shm")
    return [caught(raise_inside_the_block, backend, *way) for way in ways]


@each_backend
def test_the_other_ranks_hear_why_one_left_its_group(backend, host):
    first, _, third = run_ranks(raise_in_each_way, 3, backend, host=host)
    for error in first + third:
        assert "failed on rank 1, with ValueError: the first cause" in str(error)


def leave_two_ranks_to_themselves():
    with contextlib.suppress(KeyError), anyreduce.init("shm", "cpu", timeout=60) as group:
        if group.rank == 0:
            raise KeyError("done")
        if group.rank == 2:
            time.sleep(0.6)
            return dist.send(torch.ones(1), 1)
        dist.recv(received := torch.zeros(1), 2)
        return received.item(), str(caught(dist.recv, received, 0))


def test_an_error_that_is_caught_stops_no_rank_that_can_do_without_that_one():
    received, error = run_ranks(leave_two_ranks_to_themselves, 3)[1]
    assert received == 1
    assert "failed on rank 0, with KeyError" in error


def fail_while_the_other_is_busy():
    with contextlib.suppress(ValueError), anyreduce.init("nccl", timeout=300) as group:
        if group.rank == 1:
            raise ValueError
        wait_until(Path("left").exists, timeout=30)
    Path("left").touch()
    with anyreduce.init("nccl", timeout=30) as group:
        return group.all_reduce(torch.ones(1, device=group.device)).item()


@pytest.mark.gpu
def test_a_rank_that_has_failed_leaves_nccl_without_waiting():
    assert run_ranks(fail_while_the_other_is_busy, 2, host=WITH_NCCL) == [2, 2]


def exit_while_the_other_is_busy():
    if anyreduce.init("nccl", timeout=300).rank == 1:
        sys.exit(3)
    time.sleep(300)


@pytest.mark.gpu
def test_a_rank_that_exits_with_its_group_open_leaves_nccl_without_waiting():
    with Job(exit_while_the_other_is_busy, host=WITH_NCCL) as job:
        assert job.start_ranks(2)[1].wait(100)


def reduce_on_the_other_gpu():
    with anyreduce.init("nccl", f"cuda:{1 - int(os.environ['LOCAL_RANK'])}", timeout=60) as group:
        dist.all_reduce(total := torch.ones(1, device=group.device), group=dist.new_group())
        return total.item(), dist.group.WORLD.bound_device_id == group.device


@pytest.mark.gpu
def test_nccl_is_bound_to_the_ranks_gpu_whatever_its_local_rank():
    assert run_ranks(reduce_on_the_other_gpu, 2, host=WITH_NCCL) == [(2, True)] * 2


def end_before_init(quitter):
    if os.environ["RANK"] != quitter:
        anyreduce.init(device="cpu", timeout=200)


def launch_with_a_rank_that_ends():
    return caught(anyreduce.launch, end_before_init, 2, ("1",))


def test_a_rank_that_ends_before_init_is_missed_at_once():
    assert "Lost rank 1: it ended, with no error" in str(run(launch_with_a_rank_that_ends))
    with Job(end_before_init, "0") as job:
        launcher = job.start(launcher=["-m", "anyreduce", "run", "-n2"])
        job.wait()
        assert launcher.returncode == 1
        assert "Lost rank 0: it ended, with no error" in job.output()


@contextlib.contextmanager
def descriptors_left(spare):
    import resource

    gc.collect()  # Or an earlier failure's descriptors could come free inside the block.
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.ExitStack() as held:
        files = []
        with contextlib.suppress(OSError):
            while True:
                files.append(held.enter_context(open(os.devnull)))
        for file in files[:spare]:
            file.close()
        yield


def open_subgroups_with_few_descriptors(starved):
    outcomes = []
    for spare in range(7):
        try:
            with anyreduce.init(device="cpu", timeout=60) as group:
                with descriptors_left(spare) if group.rank == starved else contextlib.nullcontext():
                    dist.new_group(timeout=timedelta(seconds=30))
                group.barrier()
        except anyreduce.CollectiveError as error:
            outcomes.append(str(error))
    return outcomes


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on descriptors")
@pytest.mark.parametrize("starved", [0, 1])
def test_a_lack_of_descriptors_is_named(starved):
    ranks = run_ranks(open_subgroups_with_few_descriptors, 2, starved)
    assert not any("Gave up" in error for error in ranks[1 - starved])
    errors = ranks[starved]
    assert len(errors) >= 4
    assert all("Too many open files" in error and "ulimit -n" in error for error in errors), errors


def starve_and_stay():
    with descriptors_left(0):
        time.sleep(0.5)
    Path("starved").touch()
    time.sleep(300)


def launch_one_that_starves():
    anyreduce.launch(starve_and_stay, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on descriptors")
def test_a_rank_that_once_lacked_descriptors_ends_with_its_parent():
    with Job(launch_one_that_starves) as job:
        parent = job.start()
        wait_until((job.folder / "starved").exists, TIMEOUT)
        parent.kill()
        assert wait_until(lambda: not job.survivors(), timeout=20)
