"""What the ranks of a host share: a socket between each two, and memory that has no file.

All of it vanishes with the last process. multiprocessing.shared_memory would not: it leaks after
SIGKILL, and it gives SIGBUS in Docker's 64 MB /dev/shm.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping

from anyreduce._process.timeouts import POLL_INTERVAL
from anyreduce._rendezvous.config import new_token
from anyreduce._rendezvous.deadline import Deadline
from anyreduce._rendezvous.listener import Listener, send_hello
from anyreduce._rendezvous.rendezvous import Rendezvous
from anyreduce._rendezvous.sockets import LOOPBACK, close_on_fork, listen


def connect_mesh(rendezvous: Rendezvous, cleanup: contextlib.ExitStack) -> dict[int, socket.socket]:
    """Return a socket to each other rank. `cleanup` closes them."""
    rank, world_size, token = rendezvous.rank, rendezvous.world_size, rendezvous.token
    mesh = {}
    with (
        local_listener() as (sock, address),
        contextlib.closing(Listener(sock, token)) as listener,
    ):
        for peer, peer_address in enumerate(rendezvous.gather(address)[:rank]):
            mesh[peer] = cleanup.enter_context(local_connection(peer_address))
            send_hello(mesh[peer], token, rank, world_size)
        # All waiting is left to the rendezvous, which notices a rank that dies.
        rendezvous.gather()
        deadline = Deadline(rendezvous.timeout, "to connect")
        while missing := set(range(rank + 1, world_size)) - mesh.keys():
            deadline.check(rendezvous.monitor.named(missing))
            for accepted in listener.accept(POLL_INTERVAL):
                accepted.sock.setblocking(True)
                mesh[accepted.rank] = cleanup.enter_context(accepted.sock)
    return mesh


if sys.platform == "win32":

    @contextlib.contextmanager
    def local_listener() -> Iterator[tuple[socket.socket, str]]:
        with listen(0, local=True) as listener:
            yield listener, str(listener.getsockname()[1])

    def local_connection(address: str) -> socket.socket:
        return close_on_fork(socket.create_connection((LOOPBACK, int(address))))

    def share_memory(
        rendezvous: Rendezvous, mesh: Mapping[int, socket.socket], size: int
    ) -> mmap.mmap:
        name = rendezvous.gather(f"anyreduce-{new_token()}")[0]
        return mmap.mmap(-1, size, tagname=name)

else:
    _LINUX = sys.platform == "linux"
    _CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

    @contextlib.contextmanager
    def local_listener() -> Iterator[tuple[socket.socket, str]]:
        # Linux has names that are not files. Elsewhere the path is limited to about 100 bytes,
        # which the user's temporary folder may exceed.
        address = f"\0anyreduce-{new_token()}" if _LINUX else f"/tmp/anyreduce-{new_token()}"
        with close_on_fork(socket.socket(socket.AF_UNIX)) as listener:
            listener.bind(address)
            try:
                listener.listen(128)
                yield listener, address
            finally:
                if not _LINUX:
                    os.unlink(address)

    def local_connection(address: str) -> socket.socket:
        sock = close_on_fork(socket.socket(socket.AF_UNIX))
        sock.connect(address)
        return sock

    def share_memory(
        rendezvous: Rendezvous, mesh: Mapping[int, socket.socket], size: int
    ) -> mmap.mmap:
        with contextlib.ExitStack() as cleanup:
            if rendezvous.rank == 0:
                descriptor = _nameless_file()
                cleanup.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                for sock in mesh.values():
                    socket.send_fds(sock, [b"m"], [descriptor])
            rendezvous.gather()  # It has been sent, so receiving it cannot block.
            if rendezvous.rank != 0:
                if not (received := socket.recv_fds(mesh[0], 1, 1)[1]):  # It had no room.
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                descriptor = received[0]
                cleanup.callback(os.close, descriptor)
            return mmap.mmap(descriptor, size)

    def _nameless_file() -> int:
        # Not os.memfd_create, which conda's Python lacks. A real file would be written to disk.
        create = getattr(ctypes.CDLL(None), "memfd_create", None) if _LINUX else None
        if create and (descriptor := int(create(b"anyreduce", _CLOSE_ON_EXEC))) >= 0:
            return descriptor
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
