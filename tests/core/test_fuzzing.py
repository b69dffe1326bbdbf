"""Whatever comes from outside gives the right value or an error of ours, and nothing else."""

import contextlib
import json
import os
import socket
import struct
import tempfile
import threading
import time
import tracemalloc
from unittest import mock

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import anyreduce
from anyreduce._devices.discovery import Machine
from anyreduce._devices.masks import Mask
from anyreduce._devices.placement import parse_device, resolve
from anyreduce._init.probe import cache
from anyreduce._rendezvous import connections
from anyreduce._rendezvous.config import RendezvousConfig
from anyreduce._rendezvous.environment import read_ranks
from anyreduce._rendezvous.listener import Listener, token_digest
from anyreduce._rendezvous.rendezvous import join_rendezvous
from tests.support.fuzz import json_values, strung_from

VARIABLE, TOKEN = "CUDA_VISIBLE_DEVICES", "secret"
ENORMOUS = "9" * 5000  # More digits than int() reads.
masks = strung_from(*"0123,,,, -+;'\"x\t", "10", "-1", "GPU-a", "GPU-b", "MIG-a", "all")
devices = strung_from(*"01: -,\n٣", "cuda", "cuda:", "GPU", "cpu", "mps", "xpu", "auto", most=4)


@settings(max_examples=1000)
@given(masks)
@example("-0")
@example("0,GPU-a")
@example("GPU-a, GPU-b")
def test_a_mask_names_the_gpus_that_torch_reads_in_it(value):
    with mock.patch.dict(os.environ, {VARIABLE: value}):
        assume(VARIABLE in os.environ and not torch.version.hip)
        try:
            theirs = torch.cuda._parse_visible_devices()
        except ValueError:
            assert Mask(VARIABLE, value).accident(gpu_count=0)
            return
    assert Mask(VARIABLE, value).ids == list(map(str, theirs))


def outcome_of(function, *arguments):
    """The result, or an error of ours."""
    try:
        return function(*arguments)
    except anyreduce.AnyReduceError as error:
        return error


clean_masks = st.lists(st.sampled_from("012"), min_size=1, unique=True).map(",".join)


@settings(max_examples=500)
@given(masks | clean_masks | st.text(), st.integers(0, 3))
@example(ENORMOUS, 1)
def test_under_any_mask_auto_takes_a_gpu_or_was_told_to_take_none_or_says_why(value, installed):
    mask, present = Mask(VARIABLE, value), [*map(str, range(installed)), "GPU-a"]
    seen = next((i for i, id_ in enumerate(mask.ids) if id_ not in present), len(mask.ids))
    found = outcome_of(resolve, "auto", Machine("2.13.0", True, seen, (mask,)))
    entries = value.split(",")
    if len(set(entries) & set(present[:-1])) == len(entries):
        assert found == torch.device("cuda:0")
    elif isinstance(found, Exception):
        assert isinstance(found, anyreduce.PlacementError)
        assert f"{VARIABLE}={value} hides GPUs by accident" in str(found)
    else:
        deliberate = set(value.lower().replace(",", " ").split()) <= {"-1", "none", "void"}
        assert found.type == "cuda" or deliberate or (mask.ids[0], installed) == ("0", 0)


# On a machine with two GPUs of each kind, and MPS.
MEANINGS = {
    **dict.fromkeys(("auto", "gpu", "cuda"), "cuda:0"),
    **{f"{kind}{index}": f"cuda:{index}" for kind in ("", "cuda:", "gpu:") for index in (0, 1)},
    **dict.fromkeys(("cpu", "cpu:0"), "cpu"),
    **dict.fromkeys(("mps", "mps:0"), "mps:0"),
    **{"xpu": "xpu:0", "xpu:0": "xpu:0", "xpu:1": "xpu:1"},
}


def meaning_of(typed):
    """Case means nothing, nor do spaces around the parts, or zeros before a CUDA GPU's number."""
    if not isinstance(typed, str | int):
        return None
    *kind, last = (part.strip() for part in str(typed).lower().split(":"))
    if kind in ([], ["cuda"], ["gpu"]) and last.isdecimal() and len(last) < 10:
        last = last.lstrip("0") or "0"
    return MEANINGS.get(":".join([*kind, last]))


@settings(max_examples=500)
@given(
    devices
    | st.sampled_from(list(MEANINGS))
    | st.text()
    | st.integers()
    | st.floats()
    | st.binary()
    | st.none()
)
@example(f"cuda:{ENORMOUS}")
@example("cuda:256")  # To torch, that is cuda:0.
@example(" GPU : 01\n")
@example(1)
def test_a_device_is_the_one_that_it_names_and_anything_else_is_refused(typed):
    machine = Machine("2.13.0", True, 2, xpu_count=2, has_mps=True)
    found = outcome_of(lambda: str(resolve(parse_device(parse_device(typed)), machine)))
    if meant := meaning_of(typed):
        assert found == meant
    else:
        assert isinstance(found, anyreduce.OptionError | anyreduce.PlacementError)


# How a number may be written, and what it then is. An empty variable counts as one that is unset.
SPELLINGS = {form.format(n): n for n in range(4) for form in ("{}", " {} ", "0{}")}
SPELLINGS |= dict.fromkeys(("", " "))
numbers = st.sampled_from(list(SPELLINGS))
non_numbers = strung_from(*"012 -+x٣²", most=3).filter(lambda text: text.strip(" 012") != "")
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def ranks_under(values):
    with mock.patch.dict(os.environ, zip(LAUNCHER_VARIABLES, values, strict=True)):
        return outcome_of(read_ranks)


@settings(max_examples=500)
@given(st.tuples(numbers, numbers, numbers))
@example(("", "", ""))
def test_a_launchers_variables_give_the_rank_that_they_name_if_it_is_in_the_world(values):
    rank, local_rank, world_size = map(SPELLINGS.get, values)
    if not rank and world_size in (None, 1):
        rank, world_size = 0, 1
    if rank is not None and rank < (world_size or 0):
        assert ranks_under(values) == (rank, rank if local_rank is None else local_rank, world_size)
    else:
        assert isinstance(ranks_under(values), anyreduce.OptionError)


@given(st.sampled_from(LAUNCHER_VARIABLES), non_numbers | st.sampled_from(["1 1", ENORMOUS]))
def test_a_launchers_variable_that_is_no_number_is_refused_by_name(corrupted, text):
    error = ranks_under(
        [
            text if name == corrupted else good
            for name, good in zip(LAUNCHER_VARIABLES, "002", strict=True)
        ]
    )
    assert isinstance(error, anyreduce.OptionError)
    assert str(error).startswith(f"{corrupted}={text.strip()} is not a whole number")


kinds = st.sampled_from([connections.MESSAGE, connections.FAILURE, connections.GOODBYE])


@given(st.lists(st.tuples(kinds, st.binary())), st.integers(1, 20))
def test_frames_arrive_whole_however_the_stream_is_cut(sent, piece):
    stream, received, heard = b"".join(connections.frame(*each) for each in sent), bytearray(), []
    for start in range(0, len(stream), piece):
        received += stream[start : start + piece]
        heard += connections.take_frames(received, peer=0)
    assert (heard, received) == (sent, b"")


@given(st.binary(max_size=60) | st.binary(min_size=40, max_size=40), st.integers(0, 31))
def test_the_listener_accepts_the_token_and_nothing_else(noise, shared):
    right = token_digest(TOKEN, "client") + struct.pack("!II", 1, 2)
    server = socket.create_server(("127.0.0.1", 0))
    assume(not (wrong := right[:shared] + noise).startswith(right[:32]))
    with contextlib.closing(Listener(server, TOKEN)) as listener, contextlib.ExitStack() as callers:
        for hello in (wrong, right):
            callers.enter_context(socket.create_connection(server.getsockname())).sendall(hello)
        while not (peers := listener.accept(1)):
            pass
        peers += listener.accept(0)
        for peer in peers:
            peer.sock.close()
    assert [peer[:2] for peer in peers] == [(1, 2)]


def join_a_host_that_says(reply, *, hangs_up=True):
    def host():
        with listener.accept()[0] as sock, contextlib.suppress(OSError):
            sock.recv(100)
            sock.sendall(reply)
            hangs_up or sock.recv(100)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=host)).start()
        try:
            with join_rendezvous(
                RendezvousConfig(1, 2, *listener.getsockname(), TOKEN), timeout=30
            ):
                pass
        finally:
            thread.join()


WELCOME = connections.frame(connections.MESSAGE, token_digest(TOKEN, "server"))
STILL_MISSING, ALL_HAVE_JOINED = (
    connections.frame(connections.MESSAGE, ranks) for ranks in (b"[2]", b"[]")
)
NONCES = json.dumps(["of an", "earlier job"])
PROOFS = json.dumps([token_digest(TOKEN + NONCES, f"rank {rank}").hex() for rank in range(2)])
EARLIER_PROOFS = b"".join(
    connections.frame(connections.MESSAGE, text.encode()) for text in (NONCES, PROOFS)
)
payloads = st.binary() | json_values.map(lambda value: json.dumps(value).encode())
replies = st.lists(st.binary() | st.builds(connections.frame, kinds, payloads), max_size=3).map(
    b"".join
)


@given(st.sampled_from([b"", WELCOME]), replies)
@example(WELCOME, connections.frame(connections.MESSAGE, b"[" * 100_000))
@example(WELCOME, connections.frame(connections.MESSAGE, b'["\xff"]'))
@example(WELCOME, ALL_HAVE_JOINED)
@example(WELCOME, STILL_MISSING + ALL_HAVE_JOINED)
@example(b"", ALL_HAVE_JOINED)
@example(WELCOME, ALL_HAVE_JOINED + connections.frame(connections.MESSAGE, b"7"))
@example(WELCOME, ALL_HAVE_JOINED + connections.frame(connections.MESSAGE, b"[" * 100_000))
@example(WELCOME, ALL_HAVE_JOINED + EARLIER_PROOFS)
def test_no_host_can_prove_itself_by_what_it_has_recorded(greeting, reply):
    error = outcome_of(join_a_host_that_says, greeting + reply)
    assert isinstance(error, anyreduce.CollectiveError)


@pytest.mark.parametrize("length", [connections.LARGEST_PAYLOAD + 1, 2**32 - 1])
def test_an_oversized_message_is_refused_by_its_header(length):
    tracemalloc.start()
    try:
        with pytest.raises(anyreduce.CollectiveError, match="is not anyreduce"):
            join_a_host_that_says(struct.pack("!BI", connections.MESSAGE, length), hangs_up=False)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def cache_entry():
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, ANYREDUCE_CACHE_DIR=home),
    ):
        cache.remember("key", cache.ProbeResult(None))
        yield cache.folder() / "key.json"


entries = st.fixed_dictionaries(
    {}, optional={"failure": json_values, "time": json_values | st.builds(time.time)}
)


@given(st.binary() | (json_values | entries).map(lambda value: json.dumps(value).encode()))
@example(b'{"failure": "", "time": %d}' % (time.time() - 1))
@example(b'{"failure": null, "time": true}')
def test_the_cache_recalls_only_what_it_could_have_written(data):
    with cache_entry() as path:
        path.write_bytes(data)
        if result := cache.recall("key"):
            entry = json.loads(data)
            assert result.failure == entry["failure"] != ""
            assert type(entry["time"]) in (int, float)


@given(st.none() | st.text(min_size=1))
def test_the_cache_recalls_whatever_it_has_written(failure):
    with cache_entry():
        cache.remember("key", cache.ProbeResult(failure))
        assert cache.recall("key") == cache.ProbeResult(failure)


def test_an_oversized_cache_entry_is_not_read():
    with cache_entry() as path:
        os.truncate(path, 1 << 26)
        tracemalloc.start()
        try:
            assert cache.recall("key") is None
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()
