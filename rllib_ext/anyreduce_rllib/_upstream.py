"""Every private name of Ray's that this adapter relies on. Each has a contract test.

The replacements step aside for any config that has not opted in.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import ray
import torch
from ray._private import state, worker
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner import learner_group
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from anyreduce import Group
from anyreduce._versions import replace_attribute, require_attributes

OptedIn = Callable[[object], bool]
Build = Callable[[AlgorithmConfig], None]

require_attributes(
    TorchLearner,
    "_make_modules_ddp_if_necessary",
    "_update",
    "distributed",
    "postprocess_gradients",
)
require_attributes(worker, "_global_node", "global_worker", "WORKER_MODE")
require_attributes(state.state, "get_cluster_config")

if TYPE_CHECKING:
    _Learner = TorchLearner
else:
    _Learner = object  # A mixin: the user's class comes after it.


class LearnerHooks(_Learner):
    """TorchLearner's private hooks, turned into ones of our own."""

    _anyreduce_group: Group
    _hides_distribution = False

    if TYPE_CHECKING:

        def _begin_update(self) -> None: ...

        def _share_modules(self) -> None: ...

    @property  # type: ignore[override]
    def _device(self) -> torch.device | None:
        group = vars(self).get("_anyreduce_group")
        return group and group.device

    @_device.setter
    def _device(self, stock_choice: object) -> None:
        """Ignored: it can be the CPU when a GPU was asked for."""

    @property
    def distributed(self) -> bool:
        return not self._hides_distribution and super().distributed

    @contextlib.contextmanager
    def _as_if_not_distributed(self) -> Iterator[None]:
        """Keeps add_module() from wrapping the new module in DDP."""
        self._hides_distribution = True
        try:
            yield
        finally:
            self._hides_distribution = False

    def _optimizers_in_order(self) -> list[Any]:
        return [self._named_optimizers[name] for name in sorted(self._named_optimizers)]

    def _make_modules_ddp_if_necessary(self) -> None:
        self._share_modules()

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        self._begin_update()
        return super()._update(*args, **kwargs)

    def _sync_update_plan(self, plan: Any) -> Any:
        """The number of minibatches, and so on. Stock's does nothing without torch.distributed."""
        if self._anyreduce_group.world_size == 1:
            return plan
        fields = [field if isinstance(field, tuple) else (field,) for field in plan]
        numbers = torch.tensor([int(number) for field in fields for number in field], device="cpu")
        most = iter(self._anyreduce_group.all_reduce(numbers, "max").tolist())

        def agreed(own: Any) -> Any:
            return tuple(map(agreed, own)) if isinstance(own, tuple) else type(own)(next(most))

        return type(plan)(*map(agreed, plan))


def wrap_learner_class(opted_in: OptedIn, wrap: Callable[[type], type]) -> None:
    """When it is read, so that the user's class can be set before or after configure()."""
    stock = inspect.getattr_static(AlgorithmConfig, "learner_class").fget

    def learner_class(config: AlgorithmConfig) -> Any:
        return wrap(stock(config)) if opted_in(config) else stock(config)

    replace_attribute(AlgorithmConfig, "learner_class", property(learner_class, doc=stock.__doc__))


def before_validation(opted_in: OptedIn, settle: Callable[[AlgorithmConfig], None]) -> None:
    stock = AlgorithmConfig.validate

    @functools.wraps(stock)
    def validate(config: AlgorithmConfig) -> None:
        if opted_in(config) and not config._is_frozen:
            settle(config)
        stock(config)

    replace_attribute(AlgorithmConfig, "validate", validate)


def before_algorithm_setup(opted_in: OptedIn, check: Callable[[AlgorithmConfig], None]) -> None:
    stock = Algorithm.setup

    @functools.wraps(stock)
    def setup(algorithm: Algorithm, config: AlgorithmConfig) -> None:
        if algorithm.config is not None and opted_in(algorithm.config):
            check(algorithm.config)
        stock(algorithm, config)

    replace_attribute(Algorithm, "setup", setup)


def around_learner_group_init(
    opted_in: OptedIn, around: Callable[[LearnerGroup, AlgorithmConfig, Build], None]
) -> None:
    stock = LearnerGroup.__init__

    @functools.wraps(stock)
    def init(learners: LearnerGroup, *, config: AlgorithmConfig, **kwargs: Any) -> None:
        if not opted_in(config):
            return stock(learners, config=config, **kwargs)
        try:
            around(learners, config, lambda settled: stock(learners, config=settled, **kwargs))
        except BaseException:
            # Left to __del__, a half-built group starts a new cluster and hangs the exit.
            if executor := vars(learners).get("_backend_executor"):
                executor.shutdown(graceful_termination=False)
            learners._is_shut_down = True
            raise

    replace_attribute(LearnerGroup, "__init__", init)


def replace_train_backend(ours: type, make_config: Callable[[], object]) -> None:
    """Stock's opens a process group for any remote learner, over NCCL if it has a GPU."""
    stock = learner_group._get_backend_config

    def get_backend_config(learner_class: Any) -> object:
        return make_config() if issubclass(learner_class, ours) else stock(learner_class)

    replace_attribute(learner_group, "_get_backend_config", get_backend_config)


def in_ray_worker() -> bool:
    return ray.is_initialized() and worker.global_worker.mode == worker.WORKER_MODE


def cluster_is_this_process() -> bool:
    """Whether ray.init() here started the cluster, which is then this machine and no other."""
    node = worker._global_node
    return node is not None and node.is_head()


def cluster_can_grow() -> bool:
    if cluster_is_this_process():
        return False
    # The cluster launcher and KubeRay leave these marks, also with the older autoscaler.
    launched = os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    if launched or "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ:
        return True
    config = state.state.get_cluster_config()
    limits = [group.max_count for group in config.node_group_configs] if config else []
    return -1 in limits or sum(limits) > sum(node["Alive"] for node in ray.nodes())
