"""Collectives on simulated devices. Gloo moves the bytes, whichever backend was asked for."""

import collections
import contextlib
import datetime
import os
import signal
import threading
import types
import warnings

import torch
from torch._C import _distributed_c10d as c10d

import simgpu

_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

# Gloo is entered with the GIL held, and its own thread needs the GIL, under Gloo's lock, to free a
# finished operation. Keeping the latest ones alive here prevents that deadlock.
_recent = collections.deque(maxlen=32)
_communicators = set()  # The names of the groups that have one.
_GOODBYE, _AT_ONCE = 2**31 - 9, datetime.timedelta(milliseconds=1)


def add_nccl():
    """Define ProcessGroupNCCL, before torch.distributed looks for it."""

    class ProcessGroupNCCL(c10d.ProcessGroupGloo):
        Options = type("Options", (types.SimpleNamespace,), {"_timeout": None})

        def __init__(self, store, rank, size, options):
            super().__init__(store, rank, size, options._timeout)

        _group_start = _group_end = staticmethod(lambda: None)

    c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d.ProcessGroup.shutdown = _ending_nccl(c10d.ProcessGroup.shutdown, datetime.timedelta(1))
    c10d.ProcessGroup.abort = _ending_nccl(c10d.ProcessGroup.abort, _AT_ONCE)
    c10d._DEFAULT_PG_NCCL_TIMEOUT = c10d._DEFAULT_PG_TIMEOUT / 3
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16
    torch._C._nccl_version_suffix = lambda: b""


def _ending_nccl(stock, patience):
    """To destroy a communicator waits until every peer has ended its own. To abort does not."""

    def end(group):
        if group.group_name in _communicators:
            _communicators.remove(group.group_name)
            gloo = group._get_backend(torch.device("cuda"))
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):  # It has aborted, or died.
                    heard = gloo.recv([torch.zeros(1, device="cpu")], peer, _GOODBYE)
                    gloo.send([torch.zeros(1, device="cpu")], peer, _GOODBYE).wait(patience)
                    heard.wait(patience)  # A timeout closes all of Gloo's connections.
        stock(group)

    return end


def remove_gloo_transport():
    """Leave Gloo as the Windows wheels of torch 2.8 to 2.10 have it: present, and unusable."""

    def refuse(*_, **__):
        raise RuntimeError("makeDeviceForHostname(): unsupported gloo device")

    class ProcessGroupGloo(c10d.ProcessGroupGloo):
        __init__ = refuse
        create_device = create_default_device = staticmethod(refuse)

    c10d.ProcessGroupGloo = ProcessGroupGloo


def _nccl_state():
    name, _, value = os.environ["SIMGPU_NCCL_CURE"].partition("=")
    return "working" if name and os.environ.get(name) == value else os.environ["NCCL_SIMGPU"]


def _connect_nccl(group, device):
    """Fail as NCCL does when it forms a communicator, which is at the first collective."""
    if group.size() == 1:
        return
    version = "NCCL version 2.28.0 (simgpu)"
    if _nccl_state() == "broken":
        raise torch.distributed.DistBackendError(
            f"NCCL error in: simgpu, unhandled system error, {version}\n"
            "ncclSystemError: System call or external library call failed or device error."
        )
    if _nccl_state() == "hangs":
        threading.Event().wait()
    store, mine = group.get_group_store(), simgpu.physical_id(device)
    key = f"simgpu/device/{group.rank()}"
    if group.group_name not in _communicators:
        store.set(key, str(mine))
        taken = [int(store.get(f"simgpu/device/{rank}")) for rank in range(group.size())]
        if len(set(taken)) < len(taken):
            raise torch.distributed.DistBackendError(
                f"NCCL error in: simgpu, invalid usage, {version}\n"
                f"Duplicate GPU detected : ranks are on CUDA devices {taken}"
            )
        _communicators.add(group.group_name)
    # As from torch 2.15, whatever device is current.
    guess = int(os.environ.get("LOCAL_RANK", torch.distributed.get_rank()))
    bound = group.bound_device_id or torch.device("cuda", guess % torch.cuda.device_count())
    if device != bound:
        raise RuntimeError(f"Tensor found on device {device} but backend constrained to {bound}")


def _corrupt(outputs):
    """Lose the second half of every floating-point result, silently, as a faulty bus does."""
    from torch.utils._pytree import tree_leaves

    for tensor in tree_leaves(outputs):
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            tensor.view(-1)[tensor.numel() // 2 :] = 0


def _is_integer_mean(tensors, _group, op, *_):
    return not tensors[0].is_floating_point() and op.op() == int(c10d.ReduceOp.AVG)


def _kernel(name, stock):
    def call_stock(keys, *args, **kwargs):
        result = stock.call_boxed(keys, *args, **kwargs)
        _recent.append(result)
        return result

    def run(keys, *args, **kwargs):
        from torch.utils._pytree import tree_leaves, tree_map_only

        leaves = tree_leaves(args)
        group = c10d.ProcessGroup.unbox(
            next(x for x in leaves if isinstance(x, torch.ScriptObject))
        )
        device = next(x.device for x in leaves if isinstance(x, torch.Tensor) and x.is_cuda)
        backend = torch.distributed.get_backend_config(group)
        if "cuda:nccl" in backend:
            _connect_nccl(group, device)
        elif "cuda:gloo" not in backend:
            return call_stock(keys, *args, **kwargs)
        elif name in _POINT_TO_POINT:
            raise RuntimeError("simgpu: gloo cannot send or receive CUDA tensors")
        elif name != "allreduce_" and "reduce_scatter" not in name:
            return call_stock(keys, *args, **kwargs)  # Gloo's own CUDA path is built in.
        elif os.environ["GLOO_SIMGPU"] == "crashes-on-gpu":
            signal.raise_signal(signal.SIGSEGV)

        originals = {}

        def lend(tensor):
            view = torch.ops.simgpu.host_view(tensor.detach())
            originals[view.data_ptr()] = tensor
            return view

        # NCCL averages integers, rounding toward zero; Gloo refuses to.
        integer_mean = "cuda:nccl" in backend and name == "allreduce_" and _is_integer_mean(*args)
        if integer_mean:
            args = (*args[:2], torch.classes.c10d.ReduceOp(), *args[3:])  # The default: a sum.

        result = call_stock(keys, *tree_map_only(torch.Tensor, lend, args), **kwargs)
        if name in _POINT_TO_POINT:
            return result
        *outputs, work = result if isinstance(result, tuple) else (result,)
        c10d.Work.unbox(work).wait()
        if integer_mean:
            outputs[0][0].div_(group.size(), rounding_mode="trunc")
        if "cuda:nccl" in backend and _nccl_state() == "corrupts" and group.size() > 1:
            _corrupt(outputs)
        outputs = tree_map_only(torch.Tensor, lambda view: originals[view.data_ptr()], outputs)
        done = torch.futures.Future(devices=[device])  # So that it orders a callback's stream.
        done.set_result(tree_leaves(outputs))
        work = c10d._create_work_from_future(done).boxed()
        return (*outputs, work) if outputs else work

    return run


def add_kernels():
    global _kernels

    _kernels = torch.library.Library("c10d", "IMPL")
    for operator in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, name = operator.split("::")
        if namespace == "c10d":
            stock = torch.library.get_kernel(operator, "CUDA")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About overriding a kernel.
                _kernels.impl(name, _kernel(name, stock), "CUDA", with_keyset=True)
