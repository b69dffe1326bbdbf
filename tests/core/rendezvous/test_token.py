"""Ranks that are started by hand share a secret that only their user can read."""

import socket
import sys
import tempfile

import pytest

import anyreduce
from anyreduce._rendezvous import connections
from anyreduce._rendezvous.environment import users_secret
from anyreduce._rendezvous.listener import send_hello
from tests.core.backends.test_shm_failures import posix_only
from tests.core.rendezvous.test_startup import connect, total
from tests.support.processes import Job, caught, run_ranks, wait_until

pytestmark = pytest.mark.exhaustive


def at_home(home):
    return {"HOME": home, "XDG_STATE_HOME": None, "TMPDIR": home.parent}


@posix_only
@pytest.mark.parametrize("has_a_home", [True, False])
def test_ranks_that_start_together_make_one_private_secret(tmp_path, has_a_home):
    if has_a_home:
        (tmp_path / "home").mkdir()
    assert run_ranks(in_a_new_tmpdir, 3, total, env=at_home(tmp_path / "home")) == [3] * 3
    (secret,) = tmp_path.rglob("secret")
    assert secret.is_relative_to(tmp_path / "home") == has_a_home
    assert len(secret.read_text()) == 32
    assert secret.parent.stat().st_mode & 0o777 == 0o700


def in_a_new_tmpdir(function):
    tempfile.tempdir = None  # The fork server has looked it up.
    return function()


@posix_only
def test_a_rank_with_another_secret_is_refused_and_both_name_the_variable(tmp_path_factory):
    with Job(caught, total, timeout=5) as job:
        for rank in range(2):
            job.start_rank(rank, 2, **at_home(tmp_path_factory.mktemp("user")))
        for error in job.results(2):
            assert isinstance(error, anyreduce.CollectiveError)
            assert "the same ANYREDUCE_TOKEN" in str(error)


def test_a_process_with_no_token_cannot_join():
    with Job(total) as job:
        job.start_rank(0, 2)
        with wait_until(lambda: connect(job.port)) as stranger:
            send_hello(stranger, "", 1, 2)
            assert stranger.recv(1) == bytes([connections.FAILURE])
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
            stranger.sendall(greeting + connections.frame(connections.MESSAGE, b'"a guess"') * 2)
            job.wait()
        assert "joined without this job's token" in str(job.result(0))


@pytest.mark.skipif(sys.platform != "linux", reason="the folder is elsewhere")
@pytest.mark.parametrize("fault", ["others can read it", "it is a link", "it is empty"])
def test_a_secret_that_is_not_private_is_not_used(tmp_path, monkeypatch, fault):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    users_secret()
    folder = tmp_path / "anyreduce" / "token"
    if fault == "others can read it":
        folder.chmod(0o755)
    elif fault == "it is a link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    else:
        (folder / "secret").unlink()
    with pytest.raises(anyreduce.OptionError, match=r"(?s)anyreduce/token.*ANYREDUCE_TOKEN"):
        users_secret()
