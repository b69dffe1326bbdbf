"""The form of a message between ranks: its kind, its length, and that many bytes."""

import struct
from collections.abc import Iterator

MESSAGE, FAILURE, GOODBYE = 1, 2, 3
LARGEST_PAYLOAD = 16 << 20
_HEADER = struct.Struct("!BI")


class NotAFrame(ValueError):
    pass


def frame(kind: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def failure_frame(reason: str) -> bytes:
    return frame(FAILURE, reason.encode(errors="replace"))


def take_frames(received: bytearray) -> Iterator[tuple[int, bytes]]:
    """Remove each whole frame from the front. One that is too long is refused by its header."""
    while len(received) >= _HEADER.size:
        kind, length = _HEADER.unpack_from(received)
        if kind not in (MESSAGE, FAILURE, GOODBYE) or length > LARGEST_PAYLOAD:
            raise NotAFrame
        end = _HEADER.size + length
        if len(received) < end:
            return
        payload = bytes(received[_HEADER.size : end])
        del received[:end]
        yield kind, payload
