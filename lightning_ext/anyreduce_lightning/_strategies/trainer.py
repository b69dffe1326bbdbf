"""The part of the strategy that is only for a Trainer."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from typing_extensions import override

from anyreduce import BackendError
from anyreduce._adapter import Replica, Stock, backend_of, synchronize_state
from anyreduce_lightning._strategies.ddp import DataParallel, is_on_one_device
from anyreduce_lightning._strategies.sigterm import SigtermHandling

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainerStrategy(DataParallel, SigtermHandling):
    @override
    def set_world_ranks(self) -> None:
        if not self._is_single_device:
            super().set_world_ranks()

    @override
    def setup_distributed(self) -> None:
        if not self._is_single_device:  # setup_environment() has done the rest.
            self._package.fabric.module("utilities.seed").reset_seed()

    @override
    def setup(self, trainer: "Trainer") -> None:
        if self._uses_ddp:
            super().setup(trainer)
            return
        if not self._is_single_device and (self._layer_sync or self._ddp_comm_hook):
            option = "sync_batchnorm=True" if self._layer_sync else "ddp_comm_hook"
            raise BackendError(
                f"{option} needs torch.distributed, which this torch was built without. "
                "Leave it out."
            )
        self._package.module("strategies").Strategy.setup(self, trainer)

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        assert self.lightning_module
        if isinstance(self.model, Replica) and not self.lightning_module.automatic_optimization:
            self.model.prepare_for_backward(closure_loss)
        super().pre_backward(closure_loss)

    @override
    def block_backward_sync(self) -> Any:
        if isinstance(self.model, Replica):
            return self.model.no_sync()
        return super().block_backward_sync()

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if self._uses_ddp:
            return super().reduce(tensor, group, reduce_op)
        return self._reduce_without_ddp(tensor, reduce_op)

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if isinstance(exception, RuntimeError) and "ddp_find_unused_parameters" in str(exception):
            exception.args = (
                "Some parameters had no part in the loss of training_step.\n"
                "If that is meant, use strategy=AnyReduceStrategy(find_unused_parameters=True).",
            )

    @override
    def teardown(self) -> None:
        if isinstance(self.model, Replica):
            self.model = self.lightning_module
        if self._is_single_device:
            self._package.module("strategies").Strategy.teardown(self)
        else:
            super().teardown()

    @override
    def _setup_model(self, model: nn.Module) -> Any:
        if self._is_single_device:
            return model
        if (group := self._own_group) is None:
            return self._once_built(super()._setup_model(model))
        assert self.lightning_module
        if self.lightning_module.trainer.state.fn == "fit":
            return group.wrap(model, **self._ddp_kwargs)
        synchronize_state(model, backend_of(group))
        return model


def is_distributed(stock: Stock, connector: Any) -> bool:
    """Stock counts any DDPStrategy as distributed, which adds a sampler and rules out the Tuner."""
    return not is_on_one_device(connector.strategy) and bool(stock(connector))
