"""Broadcasts and gathers pickled objects. Only ranks that showed the token can send one."""

import pickle
from typing import Any, TypeVar

import torch

from anyreduce._backends.base import Backend

T = TypeVar("T")


def broadcast_object(backend: Backend, value: T, source: int) -> T:
    sending = backend.rank == source
    data = bytearray(pickle.dumps(value) if sending else b"")
    size = torch.tensor(len(data), device="cpu")
    backend.broadcast(size, source)
    data = data if sending else bytearray(int(size))
    backend.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
    return value if sending else pickle.loads(data)


def gather_objects(backend: Backend, value: object) -> list[Any]:
    return [broadcast_object(backend, value, rank) for rank in range(backend.world_size)]
