"""AnyReduceConfig, which gives Ray Train's workers a backend that works."""

import math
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
    refuse_unknown,
    resolve,
    this_machine,
    uses_torch_distributed,
    warn_if_untested,
)
from anyreduce_rllib._rendezvous import own_rendezvous_config, share_rendezvous_config

__all__ = ["AnyReduceConfig"]

with RAY.adapting(extra="rllib"):
    from ray.train.backend import Backend, BackendConfig
    from ray.train.torch import TorchConfig, get_device

    from anyreduce_rllib._upstream.train import prepare_models_with, set_launcher_variables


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
        share_rendezvous_config(worker_group)
        worker_group.execute(_join, backend_config._options, len(worker_group))

    @override
    def on_shutdown(self, worker_group: Any, backend_config: BackendConfig) -> None:
        # Not for long: after a failure, a worker may be stuck in NCCL until Ray ends it.
        ray.wait(worker_group.execute_async(_leave), num_returns=len(worker_group), timeout=5)


def _join(options: Options, workers: int) -> None:
    set_launcher_variables()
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

    prepare_models_with(replica)


def _leave() -> None:
    if group := current_group():
        group.close()
