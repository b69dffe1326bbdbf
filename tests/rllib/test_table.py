"""The adapter's table of patches and private names fits the installed Ray."""

import importlib
import inspect

import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.impala import impala_learner
from ray.rllib.algorithms.ppo.ppo_learner import PPOLearner
from ray.rllib.algorithms.sac.sac_learner import SACLearner
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.env import multi_agent_env_runner, single_agent_env_runner
from ray.rllib.utils import checkpoints
from ray.rllib.utils.actor_manager import FaultTolerantActorManager

from anyreduce._versions import RAY
from tests.support.processes import caught, run

pytestmark = [pytest.mark.old_releases, pytest.mark.every_ray]


def rows():
    table = importlib.import_module("anyreduce_rllib._install").TABLE
    return [row for section in table.values() for row in section if row.applies]


@pytest.mark.quick
def test_every_row_resolves():
    assert [error for row in rows() if (error := error_of(row))] == []


def error_of(row):
    try:
        row.check()
    except (AttributeError, ImportError) as error:
        return error


def test_no_attribute_is_patched_twice_on_import():
    made = [row for row in rows() if vars(row).get("handler") or vars(row).get("value")]
    targets = [(row.path, name) for row in made for name in row.names.split()]
    assert len(set(targets)) == len(targets) > 0


@pytest.mark.exhaustive
def test_each_flag_begins_at_the_release_that_it_describes():
    def says(module, text):
        return text in inspect.getsource(importlib.import_module(f"ray.rllib.{module}"))

    learners = inspect.signature(AlgorithmConfig.learners).parameters
    found = {
        "COPIES_THE_LOCAL_LEARNER": says("offline.offline_data", '"learner": self.learner_hand'),
        "COUNTS_ANSWERS": says("core.learner.learner_group", "_update_request_tags"),
        "HAS_TRAINING_DATA": hasattr(Learner, "_make_batch_if_necessary"),
        "MAY_LACK_A_LOCAL_RUNNER": says("algorithms.algorithm", "self.env_to_module_connector"),
        "CAN_LOG_LATER": not says("utils.metrics.metrics_logger", "def tensors_to_numpy"),
        "KEEPS_ITS_ITERATOR": says("utils.minibatch_utils", "_epoch_iterator"),
        "KNOWS_ITS_INDEX": hasattr(Learner, "_set_learner_index_and_placement_group"),
        "HAS_IS_ONLINE": hasattr(AlgorithmConfig(), "is_online"),
        "MERGES_SUMS_BY_ID": says("utils.metrics.stats", "_prev_merge_values["),
        "LEARNERS_TAKE_THE_CLASS": "learner_class" in learners,
        "THREAD_REPORTS": says("algorithms.impala.impala_learner", "_agg_event"),
        "HAS_STATE_SERVER": says("algorithms.impala.impala", "_env_runner_state_server"),
        "AGREES_ON_UPDATES": hasattr(Learner, "_sync_update_plan"),
    }
    flags = vars(importlib.import_module("anyreduce_rllib._compat"))
    assert {name: flag for name, flag in flags.items() if isinstance(flag, bool)} == found


def rename(code, old):
    constants = [rename(each, old) if inspect.iscode(each) else each for each in code.co_consts]
    names = ["renamed" if name == old else name for name in code.co_names]
    return code.replace(co_consts=tuple(constants), co_names=tuple(names))


def import_after_renaming(owner, name):
    """As a release of Ray would: where the name is defined, and in the methods that use it."""
    for kind in owner.__mro__[:-1]:
        if name in vars(kind):
            delattr(kind, name)
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(kind).values())):
            method.__code__ = rename(method.__code__, name)
    error = caught(importlib.import_module, "anyreduce_rllib")
    return type(error).__name__, str(error)


@pytest.mark.parametrize(
    ("owner", "name"), [(SACLearner, "curr_log_alpha"), (TorchLearner, "_get_clip_function")]
)
@pytest.mark.exhaustive
def test_a_ray_that_lacks_a_name_is_refused_on_import(owner, name):
    kind, message = run(import_after_renaming, owner, name)
    assert kind == "DependencyError"
    assert f"{owner.__name__} has no {name!r}" in message
    assert 'pip install "ray[rllib]==' in message


@pytest.mark.skipif(not RAY.is_at_least("2.49"), reason="DreamerV3 is for TensorFlow there")
@pytest.mark.exhaustive
def test_dreamers_rows_are_checked_too_once_it_is_imported():
    dreamer = importlib.import_module("ray.rllib.algorithms.dreamerv3").DreamerV3
    kind, message = run(import_after_renaming, dreamer, "replay_buffer")
    assert (kind, "DreamerV3 has no 'replay_buffer'" in message) == ("DependencyError", True)


def test_ray_uses_the_names_as_we_expect():
    """A row says that a name exists, and not where or how Ray uses it."""
    uses = {
        LearnerGroup.__init__: "_get_backend_config(",
        FaultTolerantActorManager: "self._fetch_result( _in_flight_req_to_actor_id[call]",
        impala_learner.IMPALALearner.build: (
            "self._learner_thread_in_queue self._learner_thread metrics._threading_lock"
        ),
        impala_learner: "self._update_method( timesteps=",
        single_agent_env_runner: "get_device(",
        multi_agent_env_runner: "self._device = get_device(",
        Algorithm: "_should_create_evaluation_env_runners( self.config.get_state() make_callback(",
        PPOLearner: "LEARNER_RESULTS_KL_KEY",
        TorchLearner.build: "self._device _make_modules_ddp_if_necessary()",
        TorchLearner.apply_gradients: (
            "self._grad_scalers self.config.torch_skip_nan_gradients self._params[ "
            "self._module_optimizers.items() self._lr_scheduler_classes"
        ),
        Learner.postprocess_gradients_for_module: "self._get_clip_function()(",
        TorchLearner.add_module: "self.distributed",
        Learner: "self._set_optimizer_state( self._update(",
        checkpoints: "ray.cloudpickle pickle.dump(",
        ray.actor._modify_class: "__ray_actor_class__",
    }
    if hasattr(Learner, "_sync_update_plan"):  # The newest Ray has more.
        uses[impala_learner] += " self._agg_event.wait() self.learner._rank learner._model_io_lock"
        uses[Learner] += " self._make_batch_if_necessary(training_data="
    for owner, names in uses.items():
        source = inspect.getsource(owner)
        assert [name for name in names.split() if name not in source] == []
    assert "if enable_auto_connect" in inspect.getsource(ray._private.auto_init_hook)
