"""Opting in, and what is refused before any training."""

import importlib
import inspect
import json
import logging
import os
import pickle
import sys

import pytest
import ray
import torch
from ray.cluster_utils import Cluster
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo.appo_learner import APPOLearner
from ray.rllib.algorithms.impala import IMPALA, impala_learner
from ray.rllib.algorithms.marwil.marwil_learner import MARWILLearner
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.ppo_learner import PPOLearner
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.sac_learner import SACLearner
from ray.rllib.core.learner import learner_group
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.env import multi_agent_env_runner, single_agent_env_runner
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.utils import minibatch_utils
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedEpisodeReplayBuffer
from ray.train.torch import TorchConfig

import anyreduce
from anyreduce_rllib import configure, plan_of
from anyreduce_rllib._cluster import require_room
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


@pytest.mark.old_releases
def test_the_private_names_of_ray_that_we_rely_on():
    for owner, names in {
        learner_group.LearnerGroup.__init__: (
            "_get_backend_config( _backend_executor _is_shut_down _workers _worker_manager"
        ),
        FaultTolerantActorManager: "self._fetch_result( _in_flight_req_to_actor_id[call]",
        impala_learner.IMPALALearner.build: (
            "self._learner_thread_in_queue self._learner_thread metrics._threading_lock"
        ),
        impala_learner: "self._update_method( timesteps=",
        single_agent_env_runner: (
            "get_device( self._weights_seq_no self._env_to_module self._module_to_env"
        ),
        multi_agent_env_runner: "self._device = get_device(",
        Algorithm: (
            "_should_create_evaluation_env_runners( self.config.get_state() make_callback( "
            "self._aggregator_actor_to_learner"
        ),
        MultiAgentPrioritizedEpisodeReplayBuffer: "self._module_to_last_sampled_indices",
        OfflineData: "self.batch_iterators",
        PPOLearner: "curr_kl_coeffs_per_module LEARNER_RESULTS_KL_KEY",
        APPOLearner: "curr_kl_coeffs_per_module",
        SACLearner: "curr_log_alpha",
        MARWILLearner: "moving_avg_sqd_adv_norms_per_module",
        TorchLearner.build: "self._device _make_modules_ddp_if_necessary()",
        TorchLearner.apply_gradients: (
            "self._grad_scalers self.config.torch_skip_nan_gradients self._params[ "
            "self._module_optimizers.items() self._lr_scheduler_classes"
        ),
        Learner.postprocess_gradients_for_module: "self._get_clip_function()(",
        TorchLearner.add_module: "self.distributed",
        Learner: "self._named_optimizers self._set_optimizer_state( self._update( self._device",
        AlgorithmConfig: "self._is_frozen",
    }.items():
        source = inspect.getsource(owner)
        assert [name for name in names.split() if name not in source] == []
    if hasattr(Learner, "_sync_update_plan"):  # The newest Ray has more.
        for name in ("self._agg_event.wait()", "self.learner._rank", "learner._model_io_lock"):
            assert name in inspect.getsource(impala_learner)
        assert "self._env_runner_state_server" in inspect.getsource(IMPALA)
        assert "self._make_batch_if_necessary(training_data=" in inspect.getsource(Learner)
        assert "self._epoch_iterator" in inspect.getsource(minibatch_utils)
        actor = importlib.import_module("ray.rllib.algorithms.dreamerv3.torch.models.actor_network")
        assert "self.ema_value_target_pct95 =" in inspect.getsource(actor)
    assert "if enable_auto_connect" in inspect.getsource(ray._private.auto_init_hook)
    assert hasattr(ray._private.worker, "_global_node")
    assert hasattr(ray._private.worker, "WORKER_MODE")
    assert callable(ray._private.state.state.get_cluster_config)
