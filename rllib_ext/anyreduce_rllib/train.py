"""AnyReduceConfig, which gives Ray Train's workers a backend that works."""

import math
import sys
from typing import Any

import ray
from torch import nn
from typing_extensions import override

from anyreduce import Group
from anyreduce._adapter import (
    DEFAULT_TIMEOUT,
    RAY,
    Options,
    RankFacts,
    TimeoutLike,
    announce_once,
    current_group,
    facts_of,
    init_group,
    init_single_rank,
    install,
    refuse_unknown,
    replace,
    resolve,
    this_machine,
    uses_torch_distributed,
    warn_if_untested,
)
from anyreduce_rllib._install import RAY_TRAIN
from anyreduce_rllib._rendezvous import calls_through, own_rendezvous_config, share_config

__all__ = ["AnyReduceConfig"]

with RAY.adapting(extra="rllib"):
    from ray.train.backend import Backend, BackendConfig
    from ray.train.torch import TorchConfig, config, get_device, prepare_model

    install(RAY_TRAIN)


class AnyReduceConfig(TorchConfig):
    """A `torch_config` for TorchTrainer that opens whichever backend works for its workers.

    Args:
        backend: "auto", "nccl", "shm" or "gloo". Only "auto" falls back.
        reduction: Where sums are made: "auto", "cpu", "first_gpu", "sharded" or "hierarchical".
        timeout: How long to wait for another worker, in seconds or as a timedelta.
    """

    def __init__(
        self,
        backend: str = "auto",
        reduction: str = "auto",
        timeout: TimeoutLike = DEFAULT_TIMEOUT,
        **unknown: object,
    ) -> None:
        refuse_unknown(unknown, ("backend", "reduction", "timeout"), "AnyReduceConfig")
        warn_if_untested(RAY)
        # Here: the backend's hooks run in an actor, which has the cluster's environment.
        self._options = Options.parse(backend, reduction, timeout).with_environment()
        super().__init__(self._options.backend, timeout_s=math.ceil(self._options.timeout))

    @property
    @override
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True  # As stock does, for NCCL's sake.

    @override
    def on_training_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        """Open the group, in the first hook where workers of either Ray Train know their ranks."""
        assert isinstance(backend_config, AnyReduceConfig)
        share_config(calls_through(worker_group), len(worker_group))
        worker_group.execute(_join, backend_config._options, len(worker_group))

    @override
    def on_shutdown(self, worker_group: Any, backend_config: BackendConfig) -> None:
        # Not for long: after a failure, a worker may be stuck in NCCL until Ray ends it.
        ray.wait(worker_group.execute_async(_leave), num_returns=len(worker_group), timeout=5)


def _join(options: Options, workers: int) -> None:
    # RANK, LOCAL_RANK and so on, by which libraries tell that they need start no ranks.
    config._set_torch_distributed_env_vars()
    if workers == 1:
        group = init_single_rank(options, _place())
    else:
        group = init_group(options, _place, own_rendezvous_config(), monitored=True)
        if not uses_torch_distributed(group.plan):
            _serve_prepare_model(group)
    if group.rank == 0:
        announce_once(group.plan)


def _place() -> RankFacts:
    if ray.get_gpu_ids():  # Ray counts GPUs that torch may not see. This raises, and says why.
        resolve("gpu", this_machine(), asked="use_gpu=True")
    return facts_of(get_device())


def _serve_prepare_model(group: Group) -> None:
    def replica(
        model: nn.Module, device_ids: object = None, output_device: object = None, **options: Any
    ) -> nn.Module:
        return group.wrap(model, **options)

    # The module is that of Ray Train's first version, or of its second.
    replace(sys.modules[prepare_model.__module__], "DistributedDataParallel", replica)


def _leave() -> None:
    if group := current_group():
        group.close()
