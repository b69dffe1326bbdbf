"""The form of a message between ranks: its kind, its length, and that many bytes."""

import struct
from collections.abc import Iterator

from anyreduce._errors import CollectiveError, is_timeout, timeout_error

MESSAGE, FAILURE, GOODBYE = 1, 2, 3
LARGEST_PAYLOAD = 16 << 20
_HEADER = struct.Struct("!BI")
_TIMEOUT = b"\0"  # Before the text of a failure that is one.


def frame(kind: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def failure_frame(cause: CollectiveError | None, kind: int = FAILURE) -> bytes:
    text = str(cause or "").encode(errors="replace")
    return frame(kind, _TIMEOUT + text if cause and is_timeout(cause) else text)


def failure_in(payload: bytes) -> CollectiveError:
    text = payload.removeprefix(_TIMEOUT).decode(errors="replace")
    return timeout_error(text) if payload.startswith(_TIMEOUT) else CollectiveError(text)


def not_anyreduce(peer: int) -> CollectiveError:
    return CollectiveError(
        f"What answers at the address of rank {peer} is not anyreduce.\n"
        "Give this job a MASTER_PORT that no other program uses."
    )


def take_frames(received: bytearray, peer: int) -> Iterator[tuple[int, bytes]]:
    """Remove each whole frame from the front. One that is too long is refused by its header."""
    while len(received) >= _HEADER.size:
        kind, length = _HEADER.unpack_from(received)
        if kind not in (MESSAGE, FAILURE, GOODBYE) or length > LARGEST_PAYLOAD:
            raise not_anyreduce(peer)
        end = _HEADER.size + length
        if len(received) < end:
            return
        payload = bytes(received[_HEADER.size : end])
        del received[:end]
        yield kind, payload
