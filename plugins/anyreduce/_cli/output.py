"""What the commands' output has in common."""

import json
import textwrap

import msgspec

from anyreduce._log import print_to_stderr

WIDTH = 79


def show_progress(step: str) -> None:
    print_to_stderr(f"{step}...")


def fill(text: str, width: int = WIDTH, indent: str = "") -> str:
    """Break lines at spaces alone, so that an address or a setting can still be copied."""
    return textwrap.TextWrapper(
        width, indent, indent, break_long_words=False, break_on_hyphens=False
    ).fill(text)


def to_json(report: dict[str, object]) -> str:
    """Return ASCII, which survives any console."""
    return json.dumps(msgspec.to_builtins(report), indent=1)
