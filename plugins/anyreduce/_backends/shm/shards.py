"""All-gather and reduce-scatter through the buffer. A rank reads its own shard in place."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from anyreduce._backends.arithmetic import combine
from anyreduce._backends.chunks import (
    chunks,
    copy_of_chunk,
    flat_if_contiguous,
    is_dense,
    write_chunk,
)
from anyreduce._backends.library import HOST
from anyreduce._backends.shm.buffer import CURRENT, SharedBuffer


def all_gather(buffer: SharedBuffer, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    tensor, outputs = flat_if_contiguous(tensor), list(map(flat_if_contiguous, outputs))
    senders = list(range(buffer.world_size))
    if (own := outputs[buffer.rank]).shape == tensor.shape and own.device == tensor.device:
        senders.remove(buffer.rank)
        own.copy_(tensor)  # Nothing to do for FSDP2, whose input is its place in the output.
    with buffer.duplex(tensor):
        for start, _ in chunks(tensor.numel(), buffer.slot_bytes // tensor.element_size()):
            slots = buffer.slots(CURRENT, tensor.dtype)
            buffer.put(tensor, start, slots[buffer.rank])
            buffer.step()
            for sender in senders:
                buffer.take(outputs[sender], start, slots[sender])


def reduce_scatter(
    buffer: SharedBuffer, output: Tensor, inputs: Sequence[Tensor], op: str, *, on_host: bool
) -> None:
    """Each rank sums its own shard, where its output is unless `on_host`."""
    output, inputs = flat_if_contiguous(output), list(map(flat_if_contiguous, inputs))
    rank, ranks, own = buffer.rank, buffer.world_size, inputs[buffer.rank]
    place = HOST if on_host else output.device
    room = buffer.slot_bytes // output.element_size() // max(ranks - 1, 1)
    reads_in_place = is_dense(own) and own.device == place
    # A sum may overwrite only those parts that its first addition has read.
    overwrites = rank > 1 and output.data_ptr() == own.data_ptr()
    writes_in_place = is_dense(output) and output.device == place and not overwrites
    alike = all(is_dense(tensor) and tensor.device == own.device for tensor in inputs)

    with buffer.duplex(own) if alike else contextlib.nullcontext():
        for start, length in chunks(output.numel(), room):
            # A slot has a place for each other rank, starting with the next after its owner.
            slots = buffer.slots(CURRENT, output.dtype)
            for index in range(ranks - 1):
                sent = slots[rank][index * room :][:length]
                buffer.put(inputs[(rank + 1 + index) % ranks], start, sent)
            buffer.step()
            parts = [
                buffer.fetch(slot[(rank - sender - 1) % ranks * room :][:length], place)
                for sender, slot in enumerate(slots)
                if sender != rank
            ]
            if reads_in_place:
                parts.insert(rank, own[start : start + length])
            else:
                parts.insert(rank, copy_of_chunk(own, start, length, place))
            if writes_in_place:
                combine(parts, op, out=output[start : start + length])
            else:
                combine(parts, op, out=(total := torch.empty_like(parts[0])))
                write_chunk(output, start, total)
