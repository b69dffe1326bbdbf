"""Ranks that are started by hand share a secret that only their user can read."""

import os
import socket
import sys
import tempfile

import pytest

import anyreduce
from anyreduce._rendezvous import frames
from anyreduce._rendezvous.listener import send_hello
from anyreduce._rendezvous.secret import users_secret
from tests.core.test_shm_failures import posix_only
from tests.core.test_startup import connect, total
from tests.support.processes import Job, caught, run, run_ranks, wait_until

pytestmark = pytest.mark.exhaustive


def with_tmpdir(function, folder, *args, **kwargs):
    tempfile.tempdir = str(folder)
    return function(*args, **kwargs)


def total_in(folders):
    return caught(with_tmpdir, total, folders[int(os.environ["RANK"])], timeout=5)


def test_ranks_that_start_together_make_one_private_secret(tmp_path):
    assert run_ranks(with_tmpdir, 3, total, tmp_path) == [3] * 3
    (secret,) = tmp_path.glob("anyreduce-token*")
    assert len(secret.read_text()) == 32
    assert sys.platform == "win32" or secret.stat().st_mode & 0o777 == 0o600


def test_a_rank_with_another_secret_is_refused_and_both_name_the_variable(tmp_path_factory):
    for error in run_ranks(total_in, 2, [tmp_path_factory.mktemp("user") for _ in range(2)]):
        assert isinstance(error, anyreduce.CollectiveError)
        assert "the same ANYREDUCE_TOKEN" in str(error)


def test_a_process_with_no_token_cannot_join():
    with Job(total) as job:
        job.start_rank(0, 2)
        with wait_until(lambda: connect(job.port)) as stranger:
            send_hello(stranger, "", 1, 2)
            assert stranger.recv(1) == bytes([frames.FAILURE])
        job.start_rank(1, 2)
        assert job.results(2) == [2, 2]


def test_a_greeting_that_was_overheard_on_the_port_is_not_enough():
    with Job(caught, total) as job:
        with socket.create_server(("127.0.0.1", job.port)) as squatter:
            squatter.settimeout(60)
            job.start_rank(1, 2)
            with squatter.accept()[0] as victim:
                greeting = victim.recv(40)
        job.wait()
        job.start_rank(0, 2)
        with wait_until(lambda: connect(job.port)) as stranger:
            stranger.sendall(greeting + frames.frame(frames.MESSAGE, b'"a guess"') * 2)
            job.wait()
        assert "joined without this job's token" in str(job.result(0))


@posix_only
@pytest.mark.parametrize("fault", ["others can read it", "it is a link", "there is no folder"])
def test_a_secret_that_is_not_private_is_not_used(tmp_path, fault):
    path = tmp_path / f"anyreduce-token-{os.geteuid()}"
    if fault == "others can read it":
        path.touch()
        path.chmod(0o644)
    elif fault == "it is a link":
        path.symlink_to(__file__)
    else:
        tmp_path.rmdir()
    error = run(caught, with_tmpdir, users_secret, tmp_path)
    assert isinstance(error, anyreduce.OptionError)
    assert str(path) in str(error)
    assert "ANYREDUCE_TOKEN" in str(error)
