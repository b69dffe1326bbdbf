"""Makes Lightning know the strategy. A Trainer that does not use it behaves as stock."""

from lightning.pytorch.strategies import StrategyRegistry

from anyreduce_lightning import _upstream
from anyreduce_lightning._devices import check_request
from anyreduce_lightning._live_group import patient_barrier
from anyreduce_lightning._strategy import AnyReduceStrategy

_NAME = "anyreduce"


def register() -> None:
    StrategyRegistry.register(
        _NAME,
        AnyReduceStrategy,
        description="DDP over whichever backend works on this machine",
        override=True,
    )
    _upstream.check_devices_first(_is_ours, check_request)
    _upstream.count_one_device_as_not_distributed(AnyReduceStrategy)
    _upstream.allow_all_gather_without_distributed(AnyReduceStrategy)
    _upstream.offer_prepare_data_barrier(patient_barrier)


def _is_ours(strategy: object) -> bool:
    named = isinstance(strategy, str) and strategy.lower() == _NAME
    return named or isinstance(strategy, AnyReduceStrategy)
