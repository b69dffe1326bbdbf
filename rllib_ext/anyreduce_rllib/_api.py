"""The two public functions."""

from typing import TypeVar

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup

from anyreduce import AnyReduceError, OptionError, Plan
from anyreduce._options import DEFAULT_TIMEOUT, DeviceLike, TimeoutLike
from anyreduce._versions import RAY, warn_if_untested
from anyreduce_rllib._hooks import plan_of_learners
from anyreduce_rllib._settings import Settings

Config = TypeVar("Config", bound=AlgorithmConfig)


def configure(
    config: Config,
    device: DeviceLike | None = None,
    backend: str = "auto",
    reduction: str = "auto",
    timeout: TimeoutLike = DEFAULT_TIMEOUT,
    **unknown: object,
) -> Config:
    """Opt `config` in, and return it. Its other settings may come before or after this call.

    Args:
        config: Changed in place, as by its own methods. It keeps `num_learners`.
        device: None to follow `num_gpus_per_learner` and `local_gpu_idx`, "auto" for the best one
            present, "cpu", "cuda" for one GPU each, or one GPU such as "cuda:1".
        backend: "auto", "nccl", "shm" or "gloo". Only "auto" falls back.
        reduction: "auto", or "cpu" to sum in host memory.
        timeout: How long a learner waits for another, in seconds or as a timedelta.
    """
    if not isinstance(config, AlgorithmConfig):
        raise OptionError(
            f"configure() takes an AlgorithmConfig, such as PPOConfig(), not {config!r:.80}."
        )
    given = {"device": device, "backend": backend, "reduction": reduction, "timeout": timeout}
    Settings.parse({**given, **unknown}, "configure()").store_in(config)
    warn_if_untested(RAY)
    return config


def plan_of(algo: Algorithm | LearnerGroup) -> Plan:
    """Where the learners of `algo` run, which backend they chose, and why."""
    plan = plan_of_learners(getattr(algo, "learner_group", algo))
    if plan is None:
        raise AnyReduceError(
            f"This {type(algo).__name__} has no plan. Pass its config to "
            "anyreduce_rllib.configure(), and then pass what build_algo() returns to plan_of()."
        )
    return plan
