"""Connects every rank of a host to every other."""

import contextlib
import socket

from anyreduce._backends.shm.system import local_connection, local_listener
from anyreduce._rendezvous.deadline import POLL_INTERVAL, Deadline
from anyreduce._rendezvous.listener import Listener, send_hello
from anyreduce._rendezvous.rendezvous import Rendezvous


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
