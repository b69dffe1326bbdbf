"""Decides whether a script gets the library that it asks for, or a group of ours in its place.

Stock has checked the arguments and opened its store by now. Nothing here starts CUDA: a script may
go on to set CUDA_VISIBLE_DEVICES, or to fork.
"""

import functools
import os
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import _disable_current_modes

from anyreduce._backends.nccl import opening_stock_group
from anyreduce._c10d.fsdp import watch_fsdp
from anyreduce._c10d.group_base import GroupBase
from anyreduce._c10d.stand_ins import Call, libraries_by_device, read_call, serve_subgroup
from anyreduce._devices.discovery import host_id
from anyreduce._errors import BackendError
from anyreduce._intercept.checking import check_at_first_use, check_now, is_unchecked
from anyreduce._intercept.fallback import Request, open_nccl_or_ours
from anyreduce._intercept.gloo_trial import fault_of_gloo
from anyreduce._intercept.roll_call import SERVE_ALL, NotServedError, RollCall, can_poll
from anyreduce._log import add_advice, announce, keep_lines_whole
from anyreduce._options import DEFAULT_TIMEOUT, Options, require_same_options
from anyreduce._patch import Stock
from anyreduce._process.job import EXITS_VARIABLE, note_joining
from anyreduce._table import install_on_import
from anyreduce._torch.table import SERVED_GROUP


class _Report(msgspec.Struct):
    options: str
    host: str
    fault: str | None


def open_group(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces the helper beneath init_process_group() and new_group()."""
    return serve_subgroup(functools.partial(_open, stock), *args, **kwargs)


def _open(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    if not (call := read_call(args, kwargs)):
        return stock(*args, **kwargs)
    libraries = set(libraries_by_device(call["backend"]).values())
    if call["group_size"] > 1:
        note_joining()
        if EXITS_VARIABLE in os.environ:
            keep_lines_whole()
    if not libraries or call["group_rank"] is None or opening_stock_group.get():
        return stock(**call)
    _install()
    default = dist.group.WORLD
    inherited = set(libraries_by_device(dist.get_backend_config()).values()) if default else set()
    if libraries <= inherited:
        group, store = stock(**call)
        if "nccl" in libraries and is_unchecked(default) and call["group_size"] > 1:
            check_at_first_use(group)
        return group, store
    with _disable_current_modes():  # Under FakeTensorMode, say, no value could be checked.
        return _decide(stock, call, libraries, inherited)


def _decide(stock: Stock, call: Call, libraries: set[str], inherited: set[str]) -> Any:
    if libraries == {"gloo"} and not can_poll(call["store"]):
        return stock(**call)
    options = _options(call, libraries)
    fault = None
    if options.backend not in ("auto", "nccl" if "nccl" in libraries else "gloo"):
        fault = f"ANYREDUCE_BACKEND={options.backend} asks for it"
    elif options.reduction != "auto":
        fault = f"ANYREDUCE_REDUCTION={options.reduction} asks for it"
    elif "gloo" in libraries:
        on_gpus = "nccl" not in libraries | inherited and call["backend"] != "cpu:gloo"
        fault = fault_of_gloo(with_peers=call["group_size"] > 1, on_gpus=on_gpus)
    try:
        request, fault = _agree(stock, call, options, fault)
    except NotServedError as error:
        if "nccl" in libraries:
            raise BackendError(
                f"{error}, so NCCL can be neither checked nor replaced.\n{SERVE_ALL} "
                "ANYREDUCE_DISABLE=1 switches `enable` off."
            ) from None
        announce(f"anyreduce: {error}, so Gloo is used as the script asks. {SERVE_ALL}")
        return stock(**call)

    if fault or "nccl" in libraries:
        return open_nccl_or_ours(request, fault)
    return _open_gloo(stock, request.call)


def open_named_group(call: Call) -> GroupBase:
    """Open a group of ours for a script that has named our backend, from inside stock's helper."""
    note_joining()
    options = Options.parse("auto", "auto", call["timeout"]).with_environment()
    with _disable_current_modes():
        request, reason = _agree(None, call, options, 'the script asked for "anyreduce"')
        group: GroupBase = open_nccl_or_ours(request, reason)[0]
    return group


def _options(call: Call, libraries: set[str]) -> Options:
    # Ours keep their own default, since a PC's rank 0 can take long to save.
    is_default = not call["timeout"] or call["timeout"] is c10d.default_pg_nccl_timeout
    options = Options.parse("auto", "auto", DEFAULT_TIMEOUT if is_default else call["timeout"])
    forced = options.with_environment()
    # A side group of Gloo's stays Gloo, where that works.
    applies = "nccl" in libraries or not (dist.is_initialized() or forced.backend == "nccl")
    return forced if applies else options


def _agree(
    stock: Stock | None, call: Call, options: Options, fault: str | None
) -> tuple[Request, str | None]:
    """Wait for all ranks, and return the first fault that any has found."""
    reports = [_Report(str(options), host_id(), fault)]
    if call["group_size"] > 1:
        store = dist.PrefixStore(call["group_name"], call["store"])
        roll_call = RollCall(store, call["group_rank"], call["group_size"], options.timeout)
        answers, fresh = roll_call.gather(msgspec.to_builtins(reports[0]))
        reports, call = msgspec.convert(answers, list[_Report]), {**call, "store": fresh}
    require_same_options([report.options for report in reports])
    request = Request(stock, call, options, len({report.host for report in reports}) == 1)
    return request, next((report.fault for report in reports if report.fault), None)


def _open_gloo(stock: Stock, call: Call) -> Any:
    try:
        group, store = stock(**call)
        if call["group_size"] > 1 and "cpu" in libraries_by_device(call["backend"]):
            check_now(group, torch.device("cpu"))
    except RuntimeError as error:
        add_advice(error, "If no other rank has failed, set ANYREDUCE_BACKEND=shm to avoid Gloo.")
        raise
    return group, store


@functools.cache
def _install() -> None:
    watch_fsdp()
    install_on_import(SERVED_GROUP, {"DistributedDataParallel.__init__": _wait_for_broadcast})


def _wait_for_broadcast(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Lightning builds DDP on a stream that it never waits for, and then uses the weights."""
    stock(*args, **kwargs)
    if torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream():
        torch.cuda.current_stream().synchronize()
