"""The logger, and the phrases that messages share."""

import contextlib
import errno
import functools
import io
import logging
import sys
from collections.abc import Iterable

log = logging.getLogger("anyreduce")

INSTALL_CUDA_WHEEL = (
    "Install a CUDA build from https://pytorch.org/get-started/locally/ "
    "(on Windows, the torch on PyPI is CPU-only)"
)
LOOK_IN_ITS_OUTPUT = "Look for the cause in its own output. With none, suspect a lack of memory."
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, getattr(errno, "WSAEMFILE", errno.EMFILE))


def announce(message: object) -> None:
    """Log at INFO, visibly even where logging was never set up: a fallback must not be silent."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if log.hasHandlers():
        log.info("%s", message)
    elif log.isEnabledFor(logging.INFO):
        print_to_stderr(message)


@functools.cache
def note_once(message: str) -> None:
    announce(f"anyreduce: {message}")


def print_to_stderr(message: object) -> None:
    with contextlib.suppress(OSError, ValueError):  # The terminal, or the reader, may be gone.
        print(message, file=sys.stderr, flush=True)


def keep_lines_whole() -> None:
    """Ranks leave a collective at the same instant. Unbuffered, their words interleave."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.write_through:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.reconfigure(line_buffering=True, write_through=False)


def add_advice(error: BaseException, advice: str) -> None:
    """Show `advice` in the traceback of someone else's error, whose type and text stay the same."""
    if sys.version_info >= (3, 11):
        error.add_note(f"anyreduce: {advice}")
    else:
        error.__cause__ = RuntimeError(f"anyreduce: {advice}")


def name_ranks(ranks: Iterable[int]) -> str:
    """Write "rank 1 and rank 2", so that a search of the logs for one rank finds it."""
    *first, last = (f"rank {rank}" for rank in sorted(ranks))
    return f"{', '.join(first)} and {last}" if first else last


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def descriptor_advice(error: BaseException) -> str | None:
    """Return the fix, if `error` says that this process has run out of file descriptors."""
    if isinstance(error, OSError) and error.errno in _NO_DESCRIPTORS:
        return (
            "Close files and groups that are no longer used, or raise the limit with `ulimit -n`."
        )
    return None


def summarize(error: BaseException) -> str:
    """Put an exception on one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
