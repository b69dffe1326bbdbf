"""Child processes of either kind, subprocess's or multiprocessing's, behind one interface."""

import codecs
import contextlib
import io
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any, Protocol, TextIO

import torch

from anyreduce._process.child import kill_tree, module_command, module_environment


class Child(Protocol):
    @property
    def exit_code(self) -> int | None: ...

    def close(self) -> None:
        """Ends it, and its own children, if it is still running."""


class Interpreter:
    """Runs a module. Its output goes to sys.stdout and sys.stderr, so a notebook shows it."""

    def __init__(self, module: str, arguments: list[str], variables: Mapping[str, str]) -> None:
        streams = {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
        self._process = subprocess.Popen(
            module_command(module, *arguments),
            env={**module_environment(), **streams, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        pairs = [(self._process.stdout, sys.stdout), (self._process.stderr, sys.stderr)]
        self._relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in pairs]
        for relay in self._relays:
            relay.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def close(self) -> None:
        if self.exit_code is None:
            kill_tree(self._process.pid)
        self._process.wait()
        for relay in self._relays:
            relay.join(timeout=1)  # A grandchild may hold the pipe.


class Multiprocess:
    def __init__(self, start_method: str, target: Callable[..., None], *arguments: object) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._process: multiprocessing.Process = context.Process(target=target, args=arguments)
        self._process.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def close(self) -> None:
        if self._process.pid and self.exit_code is None:
            kill_tree(self._process.pid)
        self._process.join()


def can_fork() -> bool:
    """By trial: even torch.cuda.is_available() can spoil CUDA for forked children."""
    if "fork" not in multiprocessing.get_all_start_methods() or torch.cuda.is_initialized():
        return False
    child = multiprocessing.get_context("fork").Process(target=_exit_if_cuda_is_spoiled)
    child.start()
    child.join()
    return child.exitcode == 0


def _exit_if_cuda_is_spoiled() -> None:
    os._exit(int(torch.cuda._is_in_bad_fork()))


def _relay(source: IO[bytes], sink: TextIO) -> None:
    assert isinstance(source, io.BufferedReader)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    encoding = getattr(sink, "encoding", None) or "utf-8"
    with source:
        while data := source.read1():  # Not by lines: a progress bar has none.
            text = decoder.decode(data).replace("\r\n", "\n")
            with contextlib.suppress(OSError, ValueError):  # A full pipe would stall the child.
                sink.write(text.encode(encoding, "replace").decode(encoding))
                sink.flush()
