"""Steps into `import torch` at three points, and into torchvision's. Costs nothing until then."""

import atexit
import contextlib
import glob
import os
import re
import sys
import time

import simgpu

_DISTRIBUTED_ENTRY_POINTS = ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init")
_DISTRIBUTED_OPERATORS = ("c10d::", "_c10d_functional", "_dtensor::", "symm_mem::")


def _remove_distributed(bindings):
    """Leave torch._C as a USE_DISTRIBUTED=0 build has it; torch's own Python does the rest."""
    for name in _DISTRIBUTED_ENTRY_POINTS:
        vars(bindings).pop(name, None)
    bindings._has_distributed = lambda: False
    get_operation = bindings._jit_get_operation

    def get_local_operation(name):
        if name.startswith(_DISTRIBUTED_OPERATORS):
            raise RuntimeError(f"No such operator {name}")
        return get_operation(name)

    bindings._jit_get_operation = get_local_operation


def _after_bindings(bindings):
    from simgpu import _cuda

    _cuda.add_bindings(bindings)
    if os.environ["SIMGPU_DISTRIBUTED"] == "0":
        _remove_distributed(bindings)


def _before_c10d(_):
    if os.environ["SIMGPU_DISTRIBUTED"] == "0":
        return  # Its own imports fail, with the error of such a build.
    from simgpu import _collectives

    if os.environ["NCCL_SIMGPU"] != "absent":
        _collectives.add_nccl()
    if os.environ["GLOO_SIMGPU"] == "no-transport":
        _collectives.remove_gloo_transport()


def _autograd_is_running():
    for path in glob.glob("/proc/self/task/*/stat"):
        with contextlib.suppress(OSError), open(path, "rb") as file:  # Reading lets go of the GIL.
            if re.search(rb"\(pt_autograd_\d+\) R", file.read()):
                return True
    return False


def _wait_for_autograd():
    """A device's thread frees its graph after backward() has returned, and needs the GIL for that.

    If Python has begun to exit by then, it ends the thread inside a destructor, which aborts.
    """
    deadline = time.monotonic() + 5
    while _autograd_is_running() and time.monotonic() < deadline:
        time.sleep(0.005)


def _after_torch(torch):
    from simgpu import _cuda

    _cuda.finish(torch)
    atexit.register(_wait_for_autograd)
    if torch.distributed.is_available():
        from simgpu import _collectives

        _collectives.add_kernels()


def _after_torchvision(_):
    from simgpu import _cuda

    _cuda.add_nms()


_BEFORE = {"torch.distributed.distributed_c10d": _before_c10d}
_AFTER = {"torch._C": _after_bindings, "torch": _after_torch, "torchvision": _after_torchvision}


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in _BEFORE and name not in _AFTER:
            return None
        if name == "torch._C":
            simgpu._library()
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            _BEFORE.get(name, id)(module)
            execute(module)
            _AFTER.get(name, id)(module)

        spec.loader.exec_module = exec_module
        return spec


def install():
    """Put the finder first, moving it there if it is already installed."""
    others = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    sys.meta_path[:] = [_Finder(), *others]
