"""How ranks find each other, and what happens when they do not."""

import contextlib
import os
import socket
import sys

import psutil
import pytest
import torch

import anyreduce
from anyreduce._backends.gloo.flat import Gloo
from anyreduce._backends.shm import halves
from anyreduce._rendezvous.environment import variables_for_ranks
from anyreduce._rendezvous.monitor import PeerMonitor
from anyreduce._rendezvous.sockets import listen
from tests.support.machines import Host
from tests.support.processes import Job, caught, file_barrier, run_ranks, wait_until


def total(contribution=1, **options):
    with anyreduce.init(device="cpu", **options) as group:
        addresses = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        assert addresses <= {"127.0.0.1"}
        return group.all_reduce(torch.tensor(contribution)).item()


def test_importing_has_no_side_effects():
    code = (
        "import os, sys, torch; before = dict(os.environ); from anyreduce import *;"
        "print('result', torch.cuda.is_initialized(), before == os.environ,"
        " {'ray', 'lightning', 'torchmetrics'} & sys.modules.keys())"
    )
    with Job(host=Host(1)) as job:
        job.start("-c", code)
        job.wait()
        assert "result False True set()" in job.output()


def open_twice():
    return [total(backend=backend) for backend in ("shm", "gloo")]


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun's store needs libuv")
def test_under_torchrun():
    with Job(open_twice) as job:
        address = ["--master-addr=127.0.0.1", f"--master-port={job.port}"]
        job.start(launcher=["-m", "torch.distributed.run", "--nproc-per-node=2", *address])
        assert job.results(2) == [[2, 2]] * 2
        assert job.output().count("anyreduce: 2 ranks, backend shm") == 1


def connect(port):
    with contextlib.suppress(OSError):
        return socket.create_connection(("127.0.0.1", port), timeout=60)


def test_unknown_clients_and_other_jobs_are_refused():
    with Job(total, env={"ANYREDUCE_TOKEN": "ours"}) as ours, Job(total, 100) as theirs:
        theirs.port = ours.port
        ours.start_rank(0, 2)
        silent, halting, babbling = (wait_until(lambda: connect(ours.port)) for _ in range(3))
        with silent, halting, babbling:
            halting.sendall(b"hel")
            babbling.sendall(b"GET / HTTP/1.1\r\n" * 9)
            theirs.start_ranks(2)
            theirs.wait()
            ours.start_rank(1, 2)
            assert ours.results(2) == [2, 2]
        with pytest.raises(anyreduce.CollectiveError, match="cannot listen on port"):
            theirs.result(0)
        with pytest.raises(anyreduce.CollectiveError, match="belongs to another job"):
            theirs.result(1)


def test_two_jobs_at_once_keep_to_themselves():
    with Job(total, 1) as one, Job(total, 100) as other:
        one.start_ranks(2)
        other.start_ranks(2)
        assert (one.results(2), other.results(2)) == ([2, 2], [200, 200])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems treat TIME_WAIT otherwise")
def test_no_other_program_is_given_a_jobs_port_while_its_ranks_start():
    def any_free_port():
        with listen(0, local=True) as listener:
            return listener.getsockname()[1]

    ports = {int(variables_for_ranks(2)[0]["MASTER_PORT"]) for _ in range(50)}
    assert not ports & {any_free_port() for _ in range(5000)}
    for port in ports:
        listen(port, local=True).close()


def test_a_rank_does_not_join_a_listener_that_lacks_the_token():
    with Job(caught, total) as job, socket.create_server(("127.0.0.1", job.port)) as listener:
        listener.settimeout(60)
        job.start_rank(1, 2)
        with listener.accept()[0] as impostor:
            impostor.sendall(
                b"\x01\x00\x00\x00\x20" + impostor.recv(32)
            )  # Echoes the rank's proof.
            job.wait()
        assert "does not know this job's token" in str(job.result(1))


def wait_for_a_third():
    file_barrier(2)
    return caught(total, timeout=5)


def test_a_rank_that_never_joins_is_named_by_all():
    with Job(wait_for_a_third) as job:
        job.start_rank(0, 3)
        job.start_rank(1, 3)
        for error in job.results(2):
            assert isinstance(error, anyreduce.CollectiveError)
            assert "Gave up on rank 2 after 5 s" in str(error)


def freeze_rank_0_once_it_has_said_who_is_missing():
    send = PeerMonitor.send

    def send_and_freeze(monitor, message, peers=()):
        send(monitor, message, peers)
        if message == b"[2]":
            psutil.Process().suspend()

    PeerMonitor.send = send_and_freeze
    file_barrier(2)
    return caught(total, timeout=3)


def test_a_rank_0_that_freezes_while_ranks_join_is_named_in_place_of_those_it_lacked():
    with Job(freeze_rank_0_once_it_has_said_who_is_missing) as job:
        job.start_rank(0, 3)
        job.wait([job.start_rank(1, 3)])
        assert "Gave up on rank 0" in str(job.result(1))


def start_with_a_faulty_shm():
    if os.environ["RANK"] == "1":
        answer = halves._answer
        halves._answer = lambda rank, own, *rest: answer(rank, own.clone(), *rest)
    return caught(total, backend="shm")


def test_an_shm_that_gives_one_rank_wrong_values_is_refused_on_all():
    for error in run_ranks(start_with_a_faulty_shm, 2):
        assert isinstance(error, anyreduce.BackendError)
        assert "failed its self-test (On rank 1: returned" in str(error)


def start_with_a_gloo_that_only_its_probe_can_open():
    def refuse(*_, **__):
        raise RuntimeError("no device")

    Gloo.__init__ = refuse
    return caught(total, backend="gloo")


def test_a_backend_that_fails_after_its_probe_is_probed_again_next_time(empty_cache):
    host = Host(gloo="working")
    for error in run_ranks(start_with_a_gloo_that_only_its_probe_can_open, 2, host=host):
        assert "gloo failed as it started, which no probe had foreseen" in str(error)
    assert list((empty_cache / "probes").iterdir()) == []


def start_badly():
    rank = int(os.environ["RANK"])
    errors = [
        caught(anyreduce.init, device="cuda:7" if rank == 1 else "cuda:0"),
        caught(anyreduce.init, backend=["shm", "gloo"][rank]),
        caught(anyreduce.init, device="cuda"),
        caught(anyreduce.init, backend="none"),
    ]
    with anyreduce.init():
        errors.append(caught(anyreduce.init))
    os.environ["WORLD_SIZE"] = str(2 + rank)
    return [*errors, caught(anyreduce.init)]


def test_a_mistake_on_one_rank_is_reported_on_all():
    for errors in run_ranks(start_badly, 2, host=Host(1)):
        expected = [
            (anyreduce.PlacementError, 'device="cuda:7" was asked for'),
            (anyreduce.OptionError, 'but rank 1 for backend="gloo"'),
            (anyreduce.PlacementError, "means one GPU for each rank"),
            (anyreduce.BackendError, "it serves one rank, and there are 2"),
            (anyreduce.BackendError, "has a default group already"),
            (anyreduce.CollectiveError, "Rank 1 counts 3 ranks"),
        ]
        for error, (kind, words) in zip(errors, expected, strict=True):
            assert isinstance(error, kind)
            assert words in str(error)


ABANDON_AN_OPENING = """
import contextlib, datetime, sys, time, types
import torch.distributed as dist
from anyreduce import CollectiveError
from anyreduce._rendezvous.monitor import PeerMonitor

class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(1)

sys.modules["slow"] = types.SimpleNamespace(shutdown=SlowShutdown())
store = dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=False)
(monitor := PeerMonitor(int(sys.argv[1]))).close()
with contextlib.suppress(CollectiveError):
    monitor.run(lambda: store.wait(["a peer"], datetime.timedelta(seconds=1)), 60)
print("abandoned")
"""


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_an_abandoned_opening_that_ends_as_python_exits_does_not_abort_it(rank):
    with Job() as job:
        process = job.start("-c", ABANDON_AN_OPENING, rank)
        job.wait()
        assert process.returncode == 0
        assert "abandoned" in job.output()
