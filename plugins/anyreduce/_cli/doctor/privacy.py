"""Removes personal details from a report, so that it can be pasted in public."""

import contextlib
import getpass
import os
import re
import socket
from typing import Any, TypeVar

import msgspec

Report = TypeVar("Report")

_RELEVANT = re.compile(
    r"(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|(TORCH_)?NCCL_.*|GLOO_.*|USE_LIBUV"
    r"|ANYREDUCE_(BACKEND|REDUCTION|DISABLE|PROBE_TIMEOUT)"
)
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|KEY")
# Text that other programs, or the user, wrote. The rest must stay as it is to be replayed.
_FREE_TEXT: tuple[str, ...] = ("error", "cuda_error", "torch_error", "cards_error")
_FREE_TEXT += ("failure", "cause", "output", "passed_over")
_REPLAYED = re.compile(r".*_VISIBLE_DEVICES|ANYREDUCE_.*")


def relevant_variables() -> dict[str, str]:
    names = (name for name in os.environ if _RELEVANT.fullmatch(name) and not _SECRET.search(name))
    return {name: _encodable(os.environ[name]) for name in sorted(names)}


def anonymize(report: Report) -> Report:
    """Takes the user's name, their home folder and the host's name out of errors and paths."""
    replacements = _personal_words()

    def scrub(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: scrub(inner, name) for name, inner in value.items()}
        if isinstance(value, tuple | list):
            return [scrub(inner, key) for inner in value]
        if value and (key in _FREE_TEXT or (key.isupper() and not _REPLAYED.fullmatch(key))):
            value = _encodable(value)
            for pattern, replacement in replacements:
                value = re.sub(pattern, replacement, value)
        return value

    return msgspec.convert(scrub(msgspec.to_builtins(report), ""), type(report))


def _personal_words() -> list[tuple[str, str]]:
    names = {os.environ.get(variable, "") for variable in ("USER", "USERNAME", "LOGNAME")}
    with contextlib.suppress(KeyError, OSError, ImportError):  # A container's user may have none.
        names.add(getpass.getuser())
    host = socket.gethostname()
    words = [(host, "<host>"), (host.partition(".")[0], "<host>")]
    words += ((name, "<user>") for name in names)
    # Paths come with either slash, doubled in a repr, and on Windows in any case.
    home = re.split(r"[\\/]+", os.path.expanduser("~").rstrip("\\/"))
    patterns = [("(?i)" + r"[\\/]+".join(map(re.escape, home)) + r"\b", "~")] if home[1:] else []
    patterns.append((r"(?i)([\\/](?:home|Users)[\\/]+)[^\\/'\"]+(?=[\\/])", r"\1<user>"))
    alone = r"(?<![^\W_]){}(?![^\W_])"
    return patterns + [(alone.format(re.escape(word)), mark) for word, mark in words if word]


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
