"""Opting in, and what is refused before any training."""

import json
import logging
import os
import pickle
import sys

import pytest
import ray
import torch
from ray.cluster_utils import Cluster
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.learner import learner_group
from ray.train.torch import TorchConfig

import anyreduce
from anyreduce_rllib import configure, plan_of
from anyreduce_rllib._resources import require_room
from tests.rllib.runs import small_ppo
from tests.support.clusters import cluster
from tests.support.machines import CPU, Host
from tests.support.processes import Job, caught, run, wait_until


@pytest.mark.old_releases
def test_a_config_that_did_not_opt_in_is_stock():
    configure(small_ppo())
    config = small_ppo()
    assert config.learner_class is PPOTorchLearner
    assert config.learner_config_dict == {}
    assert isinstance(learner_group._get_backend_config(config.learner_class), TorchConfig)
    with pytest.raises(anyreduce.AnyReduceError, match="has no plan"):
        plan_of(config)


@pytest.mark.old_releases
def test_the_option_is_plain_data_that_survives_what_tune_does():
    config = configure(small_ppo(num_learners=2), device="GPU:0", backend="NCCL", timeout=5)
    stored = json.loads(json.dumps(config.learner_config_dict["anyreduce"]))
    assert stored.items() >= {"device": "cuda:0", "backend": "nccl", "timeout": 5}.items()
    again = PPOConfig().update_from_dict(pickle.loads(pickle.dumps(config.copy().to_dict())))
    again.validate()
    assert again.learner_class is config.learner_class is not PPOTorchLearner
    assert again.num_gpus_per_learner == 0.5


def test_unpickling_the_option_imports_the_plugin_if_it_is_there():
    data = pickle.dumps(configure(small_ppo()).learner_config_dict)
    load = f"print(pickle.loads({data!r})['anyreduce']['backend'], 'anyreduce' in sys.modules)"
    with Job() as job:
        job.start("-c", f"import pickle, sys; {load}")
        job.start("-I", "-S", "-c", f"import pickle, sys; {load}")  # No site-packages.
        job.wait()
        assert [line for line in job.output().splitlines() if line.startswith("auto")] == [
            "auto True",
            "auto False",
        ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "mpi"}, "backend='mpi' is unknown"),
        ({"device": "tpu"}, "device='tpu' is not a device"),
        ({"devise": "cuda"}, "Did you mean 'device'"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(anyreduce.OptionError, match=words):
        configure(small_ppo(), **options)


def test_the_old_api_stack_is_refused():
    config = configure(small_ppo()).api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    with pytest.raises(anyreduce.OptionError, match="new API stack"):
        config.validate()


def refusal(device=None, backend="auto", **learners):
    error = caught(configure(small_ppo(**learners), device=device, backend=backend).build_algo)
    return f"{type(error).__name__}: {error}"


def refusals_without_a_gpu():
    return [refusal(num_learners=n, num_gpus_per_learner=1) for n in (0, 1)]


@pytest.mark.old_releases
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU-only torch")
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_gpu_on_a_cpu_only_torch(in_cluster):
    for error in in_cluster(refusals_without_a_gpu):
        assert error.startswith("PlacementError: num_gpus_per_learner=1 was asked for, but torch")
        assert "CPU-only build" in error


def refusals_with_gpus():
    with cluster(num_gpus=0):
        errors = {
            "Call ray.init(num_gpus=2)": refusal(num_learners=1, num_gpus_per_learner=1),
            "torch sees 2 GPUs here": refusal("auto", num_learners=2),
            "physical GPU 3 is cuda:0 here": refusal("cuda:3"),
            "local_gpu_idx=2 was asked for": refusal("cuda", local_gpu_idx=2),
            "Ray chooses the GPUs of remote learners": refusal(1, num_learners=1),
            "mps serves one learner": refusal("mps", num_learners=2),
            "call ray.init(num_cpus=3)": refusal("cpu", num_learners=3),
        }
    with cluster():
        errors["the Ray cluster has 2 GPUs"] = refusal("cuda", num_learners=3)
        named = refusal("cuda", "nccl", num_learners=2)
        wait_until(lambda: ray.available_resources().get("GPU") == 2)  # No learner is left.
    return errors, named


def test_learners_that_cannot_be_placed_or_connected():
    errors, named = run(refusals_with_gpus, host=Host(4, nccl="absent", mask="3,1"))
    for words, error in errors.items():
        assert error.startswith("PlacementError")
        assert words in error
    assert named.startswith('BackendError: backend="nccl" was asked for, but torch was built')


def ask_a_separately_started_cluster():
    logging.basicConfig(stream=sys.stdout)
    config = configure(small_ppo(num_learners=1, num_gpus_per_learner=1))
    started = Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
    try:
        ray.init(started.address)
        require_room(config)  # The test's home folder has the cluster launcher's file in it.
        os.environ["HOME"] = os.environ["USERPROFILE"] = os.getcwd()
        return caught(require_room, config)
    finally:
        ray.shutdown()
        started.shutdown()


@pytest.mark.old_releases
def test_a_cluster_that_can_grow_gets_a_warning_and_a_fixed_one_an_error():
    with Job(ask_a_separately_started_cluster) as job:
        job.start()
        assert "the Ray cluster has 0 GPUs" in str(job.results(1)[0])
        assert job.output().count("Waiting for the Ray cluster to grow") == 1


def test_a_learner_that_is_not_built_says_so():
    config = configure(PPOConfig())
    with pytest.raises(anyreduce.AnyReduceError, match=r"Call its build\(\) first"):
        config.learner_class(config=config).set_state({})


def test_no_name_of_ours_can_hide_one_of_a_users_learner():
    ours = configure(PPOConfig()).learner_class
    added = set(dir(ours)) - {*dir(PPOConfig().learner_class), "_device"}  # Stock sets that one.
    assert [name for name in added if not name.startswith(("_anyreduce", "__"))] == []
