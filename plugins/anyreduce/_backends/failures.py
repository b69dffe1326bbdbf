"""The errors of a collective: a library has failed, or the ranks disagree, and where each is."""

import contextlib
import re
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from types import FrameType

from anyreduce._errors import AnyReduceError, CollectiveError
from anyreduce._log import descriptor_advice, name_ranks, summarize

_HOOK = re.compile(r"on_\w+|\w+_step")  # As training frameworks name them.
OURS = ("anyreduce", "anyreduce_lightning", "anyreduce_rllib")

_progress: Callable[[], str] = str


@contextlib.contextmanager
def errors_from(library: str) -> Iterator[None]:
    try:
        yield
    except AnyReduceError:
        raise
    except (RuntimeError, OSError) as error:
        elsewhere = "If another rank has died or stalled, its own output has the cause."
        raise CollectiveError(
            f"{library} failed, with {summarize(error)}\n{descriptor_advice(error) or elsewhere}"
        ) from error


def disagreement(
    names: Sequence[int], descriptions: Sequence[str], locations: Sequence[str]
) -> CollectiveError:
    """Each argument has an entry for each rank."""
    ranks_by_call = defaultdict(list)
    for name, description, location in zip(names, descriptions, locations, strict=False):
        ranks_by_call[description + (location and f"\n    at {location}")].append(name)
    sides = "".join(f"  {name_ranks(ranks)}: {call}\n" for call, ranks in ranks_by_call.items())
    fix = "Every rank must make the same calls, in the same order, on the same dtype and size."
    if len(set(locations)) > 1:
        fix += (
            "\nThe usual causes are ranks with different numbers of batches, and a call that only "
            "rank 0 makes."
        )
    if any("backward pass" in description for description in descriptions):
        fix += (
            "\nThat includes each backward() of a wrapped model, with the same parameters frozen. "
            "For one on a single rank, call the wrapper inside no_sync()."
        )
    return CollectiveError(f"The ranks disagree on what to do next.\n{sides}{fix}")


def tell_progress_by(describe: Callable[[], str]) -> None:
    """Add a framework's own position, such as its epoch and batch, to each location."""
    global _progress
    _progress = describe


def describe_location() -> str:
    """Return the innermost line of the user's code, and what it has called in a library."""
    frames = _stack_of(threading.current_thread())
    if not any(map(_is_the_users, frames)):  # The queue's thread, or one of autograd's.
        frames = _stack_of(threading.main_thread())
    line, called = [], []
    for frame in frames:
        if _is_the_users(frame):
            line = [f"{frame.f_code.co_filename}:{frame.f_lineno}, in {_name(frame)}"]
            break
        if _is_a_librarys_public_function(frame):
            called.append(frame)
    hooks = [frame for frame in called if _HOOK.fullmatch(frame.f_code.co_name)]
    above_torch = [frame for frame in called if package_of(frame) != "torch"]
    shown = called[-1:] + hooks[:1] + above_torch[:1]
    chain = " > ".join(line + [_name(frame) for frame in reversed(called) if frame in shown])
    location = f"{chain} ({progress})" if (progress := _progress()) else chain
    return location.encode(errors="replace").decode()  # A path need not be valid text.


def _stack_of(thread: threading.Thread) -> list[FrameType]:
    """The innermost frame is first."""
    frame = sys._current_frames().get(thread.ident or 0)
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _name(frame: FrameType) -> str:
    return getattr(frame.f_code, "co_qualname", frame.f_code.co_name)  # From Python 3.11.


def is_installed(frame: FrameType) -> bool:
    """Whether the code is a library's, and not the user's own."""
    folders = PurePath(frame.f_code.co_filename).parts
    return package_of(frame) == "torch" or "site-packages" in folders or "dist-packages" in folders


def _is_the_users(frame: FrameType) -> bool:
    package = package_of(frame)
    return not (package in OURS or package in sys.stdlib_module_names or is_installed(frame))


def _is_a_librarys_public_function(frame: FrameType) -> bool:
    is_public = all(part[0].isalpha() for part in _name(frame).split("."))
    return is_public and is_installed(frame) and package_of(frame) not in OURS
