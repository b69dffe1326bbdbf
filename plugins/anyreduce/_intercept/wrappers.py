"""Replacements for four functions of torch.distributed. Each gets the stock one first.

Nothing here starts CUDA: a script may go on to set CUDA_VISIBLE_DEVICES, or to fork.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from anyreduce._backends.library import libraries_in, without_library
from anyreduce._backends.nccl import opening_stock_group
from anyreduce._devices.discovery import count_gpus
from anyreduce._errors import CollectiveError
from anyreduce._intercept.fallback import open_fallback
from anyreduce._intercept.init_methods import config_from_store, config_from_url, open_store
from anyreduce._log import announce, print_to_stderr
from anyreduce._options import Options
from anyreduce._patch import named_arguments
from anyreduce._rendezvous.rendezvous import join_rendezvous

_LIBRARIES = {"nccl", "gloo"}
_OURS = "anyreduce_"

_fell_back = False
_found_working: set[str] = set()
# Once torch has made a store, it may go on listening on the port, and shares it only with itself.
_torch_has_the_port = False


def init_process_group(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    global _fell_back
    call = named_arguments(stock, args, kwargs)
    asked = _name(call.get("backend"))
    library = _library_behind(asked)
    store, url = call.get("store"), call.get("init_method")
    misused = dist.is_initialized() or (store is not None and url is not None)
    if library is None or library in _found_working or opening_stock_group.get() or misused:
        return stock(**call)

    options = Options.parse("auto", "auto", call.get("timeout")).with_environment()
    rank, world_size = call.get("rank", -1), call.get("world_size", -1)
    url = url or "env://"
    joined = contextlib.ExitStack()
    with _noting_unserved_ranks():
        if store is None and _names_a_port(url) and not _torch_has_the_port:
            config = config_from_url(url, rank, world_size, options.timeout)
        else:
            if store is None:
                store, rank, world_size = open_store(url, rank, world_size, options.timeout)
                call.update(init_method=None, store=store, rank=rank, world_size=world_size)
            config = config_from_store(store, rank, world_size, options.timeout)
        peers = joined.enter_context(join_rendezvous(config, options.timeout))
    with joined:
        fallback = open_fallback(library, options, call.get("device_id"), peers)

    if fallback is None:
        _found_working.add(library)
        return stock(**call)
    _fell_back = True
    if config.rank == 0:
        request = f'"{asked}"' if asked else ""
        announce(f"anyreduce: init_process_group({request}) is {fallback}")
    return None


def new_group(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = named_arguments(stock, args, kwargs)
    asked = _name(call.get("backend"))
    default = dist.get_backend_config() if dist.is_initialized() else ""
    library = _library_behind(asked) if asked else None
    served = _fell_back and _OURS in default and bool(library or not asked)
    unbuilt = library == "nccl" and "cuda:gloo" in default and not dist.is_nccl_available()
    if unbuilt and dist.get_rank() == 0:
        announce(f'anyreduce: new_group("{asked}") is served by gloo: torch was built without NCCL')
    if served or unbuilt:
        call = without_library(call)
    return stock(**call)


def rendezvous(stock: Callable[..., Any], /, url: str, *args: Any, **kwargs: Any) -> Any:
    global _torch_has_the_port
    _torch_has_the_port |= _names_a_port(str(url))
    return stock(url, *args, **kwargs)


def get_backend(stock: Callable[..., str], /, group: dist.ProcessGroup | None = None) -> str:
    """Say "gloo" for ours: scripts want a known name, and torch's profiler acts on "nccl"."""
    name = stock(group)
    return "gloo" if _fell_back and name.startswith(_OURS) else name


@contextlib.contextmanager
def _noting_unserved_ranks() -> Iterator[None]:
    try:
        yield
    except (CollectiveError, dist.DistError):
        # Ranks that one launcher has started are all served alike.
        if os.environ.get("LOCAL_WORLD_SIZE", "") != os.environ.get("WORLD_SIZE"):
            print_to_stderr(
                "anyreduce: ranks cannot join unless all of them are served, or none. Use "
                "`anyreduce run` or `enable` for each, or here set ANYREDUCE_DISABLE=1."
            )
        raise


def _names_a_port(url: str) -> bool:
    return urlparse(url).scheme in ("env", "tcp")


def _name(backend: object) -> str:
    return str(backend).lower() if backend and backend != "undefined" else ""


def _library_behind(asked: str) -> str | None:
    """Return "nccl" or "gloo", whichever decides if a request works, or None for any other."""
    if not asked:
        if count_gpus():
            return "nccl"
        if torch.xpu.device_count():
            return None
        # A CUDA build defaults to NCCL even with no GPU.
        return "nccl" if torch.backends.cuda.is_built() else "gloo"
    named = libraries_in(asked)
    if not named <= _LIBRARIES:
        return None
    return "nccl" if "nccl" in named else "gloo"
