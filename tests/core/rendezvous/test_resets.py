"""A rank's last words arrive, also where a reset discards unread data, as on Windows."""

import pickle
import socket
import time

import pytest

import anyreduce
from anyreduce._errors import is_timeout
from anyreduce._rendezvous.deadline import Deadline
from anyreduce._rendezvous.monitor import PeerMonitor


class WindowsSocket(socket.socket):
    was_reset = False

    def recv(self, size):
        time.sleep(0.02)  # For a reset that is on its way.
        self.was_reset |= bool(self.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        if self.was_reset:
            raise ConnectionResetError
        return super().recv(size)


@pytest.fixture
def ranks():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    monitors = PeerMonitor(0), PeerMonitor(1)
    for monitor, end in zip(monitors, ends, strict=True):
        monitor.connections.add(1 - monitor.rank, WindowsSocket(fileno=end.detach()))
    yield monitors
    for monitor in monitors:
        monitor.close()


def fail(monitor):
    monitor.cause_of_leaving = anyreduce.CollectiveError("the first cause")
    monitor.close()


def test_when_the_rank_that_fails_has_unread_data(ranks):
    ranks[1].send(b"a signal")
    fail(ranks[0])
    with pytest.raises(anyreduce.CollectiveError, match="the first cause"):
        ranks[1].receive(Deadline(30, ""))


@pytest.mark.parametrize(
    "call",
    [lambda rank: rank.exchange("barrier", 30, 0), lambda rank: rank.gather(None, "", 30)],
    ids=["exchange", "gather"],
)
def test_when_the_other_comes_later_and_speaks_first(ranks, call):
    fail(ranks[0])
    with pytest.raises(anyreduce.CollectiveError, match="the first cause"):
        call(ranks[1])


@pytest.mark.parametrize("in_a_goodbye", [False, True])
@pytest.mark.parametrize("timed_out", [False, True])
def test_a_timeout_is_known_by_its_field_on_the_other_rank_too(ranks, timed_out, in_a_goodbye):
    with pytest.raises(anyreduce.CollectiveError) as own:
        ranks[0].receive(Deadline(0, "here"))
    cause = own.value if timed_out else anyreduce.CollectiveError(str(own.value))
    if in_a_goodbye:
        ranks[0].cause_of_leaving = cause
        ranks[0].close()
    else:
        ranks[0].report(cause)
    with pytest.raises(anyreduce.CollectiveError) as heard:
        ranks[1].receive(Deadline(30, ""))
    in_the_driver = pickle.loads(pickle.dumps(heard.value))
    assert (str(in_the_driver), is_timeout(in_the_driver)) == (str(cause), timed_out)
