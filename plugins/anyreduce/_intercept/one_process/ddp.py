"""Makes DistributedDataParallel work in a group of one, where it has nothing to average.

Its methods are replaced and not the class, which libraries subclass and test for with isinstance.
"""

import contextlib
from types import ModuleType
from typing import Any

import wrapt

from anyreduce._intercept.one_process.groups import require_group
from anyreduce._patch import Stock, named_arguments, patch, replace

# Options that libraries read back.
_KEPT = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")


def install(module: ModuleType) -> None:
    from torch.nn.modules.module import Module

    ddp = module.DistributedDataParallel
    patch(ddp, "__init__")(_init)
    replace(ddp, "forward", _forward)
    replace(ddp, "to_kwargs", _to_kwargs)
    replace(ddp, "__getstate__", Module.__getstate__)
    replace(ddp, "__setstate__", Module.__setstate__)
    replace(ddp, "join", lambda *_, **__: contextlib.nullcontext())
    replace(ddp, "register_comm_hook", lambda *_, **__: None)
    replace(ddp, "_set_static_graph", lambda _: None)
    replace(ddp, "_get_ddp_logging_data", lambda _: {})
    replace(ddp, "_sync_buffers", lambda _: None)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        wrapt.register_post_import_hook(_skip_the_reducer, f"{package}.overrides.distributed")


def _skip_the_reducer(module: ModuleType) -> None:
    """In manual optimization, Lightning drives DDP's reducer itself."""
    replace(module, "prepare_for_backward", lambda *_, **__: None, must_exist=False)


def _init(stock: Stock, self: Any, /, *args: Any, **kwargs: Any) -> None:
    import torch

    call = named_arguments(stock, (self, *args), kwargs)
    torch.nn.Module.__init__(self)
    self.module = call["module"]
    self.process_group = require_group(call.get("process_group"))
    self.device = next(self.module.parameters()).device
    self.device_type, self.dim = self.device.type, call.get("dim", 0)
    on_gpu = call.get("device_ids") and self.device_type != "cpu"
    self.device_ids = [self.device.index] if on_gpu else None
    self.output_device = self.device.index if on_gpu else None
    self.broadcast_buffers = call.get("broadcast_buffers") is not False
    self.parameters_to_ignore = set(getattr(self.module, "_ddp_params_and_buffers_to_ignore", ()))
    self.require_backward_grad_sync = self.require_forward_param_sync = True
    vars(self).update({name: call.get(name, False) for name in _KEPT})


def _forward(self: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    if self.device_ids:
        (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])
    return self.module(*inputs, **kwargs)


def _to_kwargs(self: Any, inputs: Any, kwargs: Any, device_id: int) -> Any:
    """Move the inputs to the GPU, as stock does."""
    import torch
    from torch.distributed.utils import _to_kwargs

    moved = _to_kwargs(inputs, kwargs, torch.device(self.device_type, device_id), False)
    return moved if moved[0] else (((),), ({},))
