"""Stops all ranks of a Trainer when one stops. After SIGTERM in training, on the same batch.

Stock heeds only rank 0, and runs a collective inside the signal handler, which may have
interrupted another collective.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader
from typing_extensions import override

from anyreduce._adapter import Stock, current_group, lifetime_of, log
from anyreduce_lightning._strategies.base import BaseStrategy

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Stock
else:
    _Stock = object


class SigtermHandling(BaseStrategy, _Stock):
    _terminated = False  # This process has had the signal.
    _agreed = False  # Every rank knows.

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if isinstance(dataloader, DataLoader) and dataloader.num_workers:
            earlier = dataloader.worker_init_fn
            if isinstance(earlier, functools.partial) and earlier.func is _start_worker:
                dataloader.worker_init_fn = earlier.args[0]
            # Stock seeds the workers later, and only if the loader has no worker_init_fn by then.
            data = self._package.fabric.module("utilities.data")
            data._auto_add_worker_init_fn(dataloader, self.global_rank)
            dataloader.worker_init_fn = functools.partial(_start_worker, dataloader.worker_init_fn)
        return super().process_dataloader(dataloader)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._vote():
            self._stop_after_this_batch()

    @override
    def on_train_end(self) -> None:
        if self._vote():
            self._stop_now()

    # Outside training, ranks may have different numbers of batches, and so cannot vote.

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_terminated()
        return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_terminated()
        return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_terminated()
        return super().predict_step(*args, **kwargs)

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        # Lightning turns signals into a plain exit, and Hydra any exception.
        if not (self._agreed or self._is_single_device) and (group := current_group()):
            lifetime_of(group).note_failure(exception)

    @override
    def teardown(self) -> None:
        self._terminated = self._agreed = False
        super().teardown()

    def _vote(self) -> bool:
        if not self._is_single_device and self.reduce_boolean_decision(self._terminated, all=False):
            self._terminated = self._agreed = True
        return self._agreed

    def _stop_if_terminated(self) -> None:
        if self._terminated:
            self._stop_now()

    def _stop_after_this_batch(self) -> None:
        assert self.lightning_module
        self.lightning_module.trainer._signal_connector.received_sigterm = True

    def _stop_now(self) -> None:
        self._stop_after_this_batch()
        raise self._package.module("utilities.exceptions").SIGTERMException


def note_signal(stock: Stock, connector: Any, number: int, frame: object) -> None:
    if not _votes(strategy := connector.trainer.strategy):
        stock(connector, number, frame)
        return
    log.warning("anyreduce: rank %d received SIGTERM.", strategy.global_rank)
    if strategy.launcher and not strategy._terminated:
        strategy.launcher.kill(number)
    strategy._terminated = True


def broadcast_signal(stock: Stock, loop: Any) -> None:
    if not _votes(loop.trainer.strategy):
        stock(loop)


def _votes(strategy: object) -> bool:
    return isinstance(strategy, SigtermHandling) and not strategy._is_single_device


def _start_worker(given: Callable[[int], None] | None, worker: int) -> None:
    """Leave the rank's process group, to which torchrun and shells send SIGTERM.

    A worker that died of it would stop the trainer with torch's error, before it could save.
    """
    if given:
        given(worker)
    if sys.platform != "win32" and os.getpgrp() != os.getpid():  # `given` may have done it.
        os.setsid()
