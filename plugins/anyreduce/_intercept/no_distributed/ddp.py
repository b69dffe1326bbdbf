"""Makes DistributedDataParallel work in a group of one, where it has nothing to average.

Its methods are replaced and not the class, which libraries subclass and test for with isinstance.
"""

import contextlib
from typing import Any

from anyreduce._intercept.no_distributed.groups import require_group
from anyreduce._patch import Stock, named_arguments
from anyreduce._table import Handler, install_on_import
from anyreduce._torch.table import SERVED_ALONE

# Options that libraries read back.
_KEPT = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")


def install(_: object) -> None:
    from torch.nn.modules.module import Module

    methods: dict[str, Handler] = {
        "__init__": _init,
        "forward": _forward,
        "to_kwargs": _to_kwargs,
        "__getstate__": lambda _, *args: Module.__getstate__(*args),
        "__setstate__": lambda _, *args: Module.__setstate__(*args),
        "join": lambda *_, **__: contextlib.nullcontext(),
        "_get_ddp_logging_data": lambda *_: {},
        **dict.fromkeys(("register_comm_hook", "_set_static_graph", "_sync_buffers"), _skip),
    }
    handlers = {f"DistributedDataParallel.{name}": each for name, each in methods.items()}
    install_on_import(SERVED_ALONE, {**handlers, "prepare_for_backward": _skip})


def _skip(*_: object, **__: object) -> None:
    pass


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


def _forward(stock: Stock, self: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    if self.device_ids:
        (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])
    return self.module(*inputs, **kwargs)


def _to_kwargs(stock: Stock, self: Any, inputs: Any, kwargs: Any, device_id: int) -> Any:
    """Move the inputs to the GPU, as stock does."""
    import torch
    from torch.distributed.utils import _to_kwargs

    moved = _to_kwargs(inputs, kwargs, torch.device(self.device_type, device_id), False)
    return moved if moved[0] else (((),), ({},))
