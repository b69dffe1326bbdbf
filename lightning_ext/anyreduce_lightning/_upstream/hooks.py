"""The private hooks and settings of Lightning's strategies, under names of our own.

These classes are mixed into the strategies of any of Lightning's packages, and import none.
"""

import contextlib
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from typing_extensions import override

from anyreduce import Plan
from anyreduce._adapter import Replica, require_attributes, tell_progress_by
from anyreduce_lightning._packages import Package
from anyreduce_lightning._upstream.launcher import make_launcher

if TYPE_CHECKING:
    from lightning.fabric.strategies.ddp import DDPStrategy as _FabricDDP
    from lightning.pytorch.strategies import DDPStrategy as _TrainerDDP
else:
    _FabricDDP = _TrainerDDP = object
_AnyStrategy: Any = object


def require_hooks(package: Package) -> None:
    stock = package.module("strategies").DDPStrategy()
    require_attributes(stock, "_configure_launcher", "_launcher", "_ddp_kwargs", "_start_method")
    require_attributes(package.fabric.module("utilities.imports"), "_IS_INTERACTIVE")
    if package.is_fabric:
        require_attributes(
            stock, "_setup_distributed", "_set_world_ranks", "_backward_sync_control"
        )
    else:
        require_attributes(stock, "setup_distributed", "_setup_model")
        require_attributes(package.module("trainer").Trainer, "_active_loop")
        require_attributes(stock, "_ddp_comm_hook", "_layer_sync")
        require_attributes(package.fabric.module("utilities.data"), "_auto_add_worker_init_fn")
    for name in ("FSDPStrategy", "ModelParallelStrategy"):
        sharded = getattr(package.module("strategies"), name)
        require_attributes(sharded, "_configure_launcher", "_get_process_group_backend")
        require_attributes(sharded, "_set_world_ranks" if package.is_fabric else "set_world_ranks")


def _describe_progress(strategy: Any) -> str:
    trainer: Any = getattr(getattr(strategy, "lightning_module", None), "_trainer", None)
    if not (loop := trainer and trainer._active_loop):
        return ""
    done = getattr(loop, "epoch_loop", loop).batch_progress.current.completed
    return f"{trainer.state.stage.value}, epoch {trainer.current_epoch}, batches done: {done}"


class Hooks(_AnyStrategy):  # type: ignore[misc]
    _package: ClassVar[Package]
    _plan: Plan | None = None

    if TYPE_CHECKING:

        @property
        def _is_single_device(self) -> bool: ...

        def _prepare_launch(self) -> None: ...

    def _number_ranks(self) -> None:
        if self._package.is_fabric:
            self._set_world_ranks()
        else:
            self.set_world_ranks()

    def _launch_scripts(self) -> None:
        """Take stock's launcher, which runs the script again for each rank."""
        self._prepare_launch()
        super()._configure_launcher()
        if self._launcher:
            self._launcher.is_for_anyreduce = True

    def _report_progress(self) -> None:
        """Have ranks that disagree say how far each has come."""
        if not self._package.is_fabric:
            strategy = weakref.ref(self)
            tell_progress_by(lambda: _describe_progress(strategy()))

    def _has_exited(self, rank: int) -> bool:
        """Whether a rank that this process has started has ended without an error."""
        started = getattr(self._launcher, "procs", ())  # Only stock's launcher of scripts has any.
        position = rank - self.global_rank - 1
        return bool(0 <= position < len(started) and started[position].poll() == 0)


class ShardingHooks(Hooks):
    if TYPE_CHECKING:

        def _check_devices(self) -> None: ...

    def _configure_launcher(self) -> None:
        """Also check the devices, since this is the first hook that knows them."""
        self._check_devices()
        if self.num_nodes * self.num_processes > 1:  # So that one device works in a notebook.
            self._launch_scripts()

    def _get_process_group_backend(self) -> str:
        return str(dist.get_backend())


class DDPHooks(Hooks):
    @property
    def _ddp_options(self) -> dict[str, Any]:
        return dict(self._ddp_kwargs)

    def _once_built(self, ddp: nn.Module) -> nn.Module:
        """Wait for DDP's first broadcast, which stock leaves on a stream that nothing waits for."""
        if self.root_device.type == "cuda":
            torch.cuda.synchronize(self.root_device)
        return ddp

    def _configure_launcher(self) -> None:
        in_notebook = self._package.fabric.module("utilities.imports")._IS_INTERACTIVE
        if self._is_single_device:
            return
        if in_notebook and self._start_method != "fork":
            self._launcher = make_launcher(self, start_method=None)
        elif self._start_method != "popen":
            self._launcher = make_launcher(self, self._start_method)
        else:
            self._launch_scripts()


class TrainerHooks(Hooks, _TrainerDDP):
    if TYPE_CHECKING:

        def _on_sigterm(self, number: int) -> None: ...

    def _seed_workers(self, dataloader: object) -> None:
        """Stock does so later, and only for a loader that has no worker_init_fn by then."""
        data = self._package.fabric.module("utilities.data")
        data._auto_add_worker_init_fn(dataloader, self.global_rank)

    def _stop_after_this_batch(self) -> None:
        assert self.lightning_module
        self.lightning_module.trainer._signal_connector.received_sigterm = True


class TrainerDDPHooks(DDPHooks, TrainerHooks):
    if TYPE_CHECKING:

        def _wrap_without_ddp(self, model: nn.Module) -> nn.Module | None: ...

    @property
    def _syncs_batch_norm(self) -> bool:
        return self._layer_sync is not None

    @property
    def _has_comm_hook(self) -> bool:
        return self._ddp_comm_hook is not None

    @override
    def set_world_ranks(self) -> None:
        if not self._is_single_device:
            super().set_world_ranks()

    @override
    def _setup_model(self, model: nn.Module) -> Any:
        wrapped = self._wrap_without_ddp(model)
        return self._once_built(super()._setup_model(model)) if wrapped is None else wrapped


class FabricHooks(DDPHooks, _FabricDDP):
    _backward_sync_control: Any

    @override
    def _configure_launcher(self) -> None:
        """Also set the sync control, since this is the first hook that knows the devices."""
        super()._configure_launcher()
        self._backward_sync_control = _SyncControl(
            self._backward_sync_control, self._is_single_device
        )

    @override
    def _set_world_ranks(self) -> None:
        if not self._is_single_device:
            super()._set_world_ranks()

    @override
    def _setup_distributed(self) -> None:
        pass  # setup_environment() has done it.


class _SyncControl:
    """Fabric's no_backward_sync. Pickled Fabric modules hold one, with these attributes."""

    def __init__(self, stock: Any, alone: bool) -> None:
        self._stock, self._alone = stock, alone

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        if self._alone or not enabled:
            return contextlib.nullcontext()
        if isinstance(module, Replica):
            return module.no_sync()
        return self._stock.no_backward_sync(module, enabled)  # type: ignore[no-any-return]
