"""Python objects through tensor collectives. Only ranks that showed the token can send one."""

import pickle
from typing import Any, TypeVar

import torch

from anyreduce._backends.base import Collectives

T = TypeVar("T")


def broadcast_object(collectives: Collectives, value: T, source: int) -> T:
    sending = collectives.rank == source
    data = bytearray(pickle.dumps(value) if sending else b"")
    size = torch.tensor(len(data), device="cpu")
    collectives.broadcast(size, source)
    data = data if sending else bytearray(int(size))
    collectives.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
    return value if sending else pickle.loads(data)


def gather_objects(collectives: Collectives, value: object) -> list[Any]:
    return [broadcast_object(collectives, value, rank) for rank in range(collectives.world_size)]
