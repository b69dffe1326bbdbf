"""What comes before a SingleDeviceStrategy, to split its model over several GPUs."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anyreduce import OptionError, PlacementError, split
from anyreduce._adapter import (
    SplitOptions,
    Stock,
    moved,
    refuse_unknown,
    run_beside,
    run_step,
    unsplit,
)
from anyreduce_lightning._packages import package_of

_AnyStrategy: Any = object


class Splitting(_AnyStrategy):  # type: ignore[misc]
    """To Lightning this is one device, the first GPU. It needs no launcher and no sampler."""

    _stock_options: tuple[str, ...]

    def __init__(
        self, *, shares: Sequence[float] | None = None, chunks: int = 1, **kwargs: Any
    ) -> None:
        """
        Args:
            shares: Each GPU's part of the model, such as (2, 1). By default, by free memory.
            chunks: Cut each batch into this many pieces, so that the GPUs work at once.
            **kwargs: As for Lightning's SingleDeviceStrategy, but for `device`.
        """
        refuse_unknown(kwargs, ["shares", "chunks", *self._stock_options], type(self).__name__)
        self._options = SplitOptions.parse(shares, chunks)
        super().__init__(**kwargs)
        # Lightning sets each of these on a strategy that has it.
        self.parallel_devices: list[torch.device] | None = None
        self.num_nodes = self._num_nodes = 1

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else torch.device("cuda", 0)

    def _configure_launcher(self) -> None:
        """Check the request, since this is the first hook that knows it."""
        if self.root_device.type != "cuda":
            raise PlacementError(
                f"A split is over CUDA GPUs, but the devices here are {self.root_device.type}.\n"
                'Set accelerator="cuda", or use strategy="auto".'
            )
        has_peers = os.getenv("WORLD_SIZE", "").strip() not in ("", "1")
        if has_peers or self.num_nodes * self._num_nodes > 1:
            raise OptionError(
                "A split runs in one process, so each rank of this job would train alone.\n"
                'Start the script with plain `python` and one node, or use strategy="anyreduce".'
            )
        self._options.require_a_share_each(len(self.parallel_devices or ()))

    def _split(self, module: nn.Module) -> None:
        options = self._options
        split(module, self.parallel_devices, shares=options.shares, chunks=options.chunks)

    @contextlib.contextmanager
    def _on_the_host(self, empty_init: bool | None, precision: Any) -> Iterator[None]:
        """Stock makes a model on the first GPU, where it may not fit."""
        utilities = package_of(self).fabric.module("utilities.init")
        with utilities._EmptyInit(enabled=bool(empty_init)), precision:
            yield


class TrainerSplit(Splitting):
    _stock_options = "accelerator", "checkpoint_io", "precision_plugin"

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return self._on_the_host(empty_init, self.precision_plugin.tensor_init_context())

    def model_to_device(self) -> None:
        self._split(self.model)

    def setup(self, trainer: Any) -> None:
        """As stock's, which would end by moving all optimizer state to the first GPU."""
        self.accelerator.setup(trainer)
        self.model: Any = self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """torch puts each state beside its parameter."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def save_checkpoint(self, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        """From the host, or load_from_checkpoint() would put the whole model on one GPU."""
        super().save_checkpoint(moved(checkpoint, "cpu"), *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return run_step(self.model, super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return run_step(self.model, super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return run_step(self.model, super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return run_step(self.model, super().predict_step, *args, **kwargs)

    def teardown(self) -> None:
        super().teardown()
        if self.model is not None:
            unsplit(self.model)


def call_hook(stock: Stock, trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    """Let a hook combine tensors from several GPUs, as Lightning's own BaseFinetuning does."""
    if isinstance(trainer.strategy, Splitting) and hook_name.startswith("on_"):
        return run_beside(trainer.strategy.model, stock, trainer, hook_name, *args, **kwargs)
    return stock(trainer, hook_name, *args, **kwargs)


class FabricSplit(Splitting):
    _stock_options = "accelerator", "checkpoint_io", "precision"

    def module_init_context(self, empty_init: bool | None = None) -> Any:
        return self._on_the_host(empty_init, self.precision.module_init_context())

    def module_to_device(self, module: nn.Module) -> None:
        self._split(module)
