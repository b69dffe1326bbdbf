"""Registers the strategies with one of Lightning's packages, and patches that package."""

from anyreduce_lightning._devices import check_request
from anyreduce_lightning._group import infinite_barrier
from anyreduce_lightning._sharding import Fsdp, ModelParallel
from anyreduce_lightning._strategy import AnyReduce
from anyreduce_lightning._upstream import patches
from anyreduce_lightning._upstream.hooks import require_hooks
from anyreduce_lightning._upstream.launcher import require_launcher_hooks
from anyreduce_lightning._upstream.logging import pair_logged_values_by_key


def register(
    strategy: type[AnyReduce], fsdp: type[Fsdp], model_parallel: type[ModelParallel]
) -> None:
    package = strategy._package
    require_hooks(package)
    require_launcher_hooks(package)
    patches.check_devices_first(package, check_request)
    patches.allow_default_group_without_distributed(package)
    patches.offer_barrier(package, infinite_barrier)
    patches.give_ranks_the_same_gpus(package)
    if package.is_fabric:
        patches.let_one_device_skip_launch(package)
    else:
        patches.count_one_device_as_not_distributed(package)
        patches.leave_sigterm_to_the_strategy(package)
        pair_logged_values_by_key(package)
    package.register("anyreduce", strategy)
    package.register("anyreduce_fsdp", fsdp)
    package.register("anyreduce_model_parallel", model_parallel)
