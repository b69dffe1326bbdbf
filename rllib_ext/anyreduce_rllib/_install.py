"""All that the adapter patches in Ray, and every private name of Ray's that it relies on.

A config that has not opted in gets stock behaviour from each patch, unless its row says otherwise.
"""

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo.appo_learner import APPOLearner
from ray.rllib.algorithms.cql.torch.cql_torch_learner import CQLTorchLearner
from ray.rllib.algorithms.dqn.dqn_learner import DQNLearner
from ray.rllib.algorithms.impala import IMPALA
from ray.rllib.algorithms.impala.impala_learner import IMPALALearner, _LearnerThread
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.algorithms.marwil.marwil_learner import MARWILLearner
from ray.rllib.algorithms.marwil.torch import marwil_torch_learner
from ray.rllib.algorithms.ppo.ppo_learner import PPOLearner
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.sac_learner import SACLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.connectors.common import NumpyToTensor
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.learner import GeneralAdvantageEstimation
from ray.rllib.connectors.module_to_env import NormalizeAndClipActions
from ray.rllib.core.learner import learner_group as stock_group
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.core.rl_module.torch.torch_rl_module import TorchRLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import checkpoints
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.rllib.utils.filter import RunningStat
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator
from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedEpisodeReplayBuffer as Buffer
from ray.train._internal import backend_executor, worker_group

from anyreduce._adapter import Name, Patch, Table
from anyreduce_rllib import _compat, _runner
from anyreduce_rllib._checkpoints import from_checkpoint
from anyreduce_rllib._driver import algorithm, building, learner_group
from anyreduce_rllib._driver.replay import STORE_BUFFER, WARM_UP
from anyreduce_rllib._episodes import shard_batch, shard_episodes
from anyreduce_rllib._fast import minibatches, mlp, modes, pipelines, ppo_loss, value_pass
from anyreduce_rllib._fast.known import HOOKS
from anyreduce_rllib._learner import impala, mixin, uneven_shards
from anyreduce_rllib._learner.metrics import explained_variance
from anyreduce_rllib._stored_state import PICKLE, import_msgpack

_ONE_PASS = "To average once, since each learner makes its backward passes in another order"
_FINISH = "For any config: to finish an interrupted save, and to take a relative path"
_HOOKED = "To step aside for a hook"
_IN_A_PROOF = "On the instance, while a proof notes what stock does"
_IN_STEP = "To keep the learners' threads in step"
_PREPARE = "To serve `prepare_model()` in workers without `torch.distributed`"
_SHARDING = "ray.rllib.core.learner.training_data" if _compat.HAS_TRAINING_DATA else stock_group
_OF_A_RUNNER = "_device _weights_seq_no _env_to_module _module_to_env"
_OF_PPO = "curr_kl_coeffs_per_module entropy_coeff_schedulers_per_module _update_module_kl_coeff"

_PATCHES = [
    Patch(AlgorithmConfig, "learner_class", "To mix in our Learner", building.learner_class),
    Patch(AlgorithmConfig, "build_learner", "To opt in a lone Learner", building.build_learner),
    Patch(AlgorithmConfig, "validate", "To turn `device` into reserved GPUs", building.validate),
    Patch(
        Algorithm, "default_resource_request", "To refuse a trial that cannot fit", building.request
    ),
    Patch(Algorithm, "setup", "To check for room, and reserve the driver's GPU", building.setup),
    Patch(Algorithm, "__init__", "To end the actors of a failed build", building.init),
    Patch(Algorithm, "cleanup", "To end actors that stock leaves running", building.cleanup),
    Patch(Algorithm, "step", "To name a dead learner behind another error", algorithm.step),
    Patch(Algorithm, "restore_from_path", "Stock fails with no env runners", algorithm.restore),
    Patch(
        Algorithm.__module__,
        "make_callback",
        "To add our results, and to send filters before an evaluation, also in a Tune trial",
        algorithm.make_callback,
    ),
    Patch(Algorithm, "from_checkpoint", _FINISH, from_checkpoint),
    Patch(checkpoints.Checkpointable, "from_checkpoint", _FINISH, from_checkpoint),
    Patch(checkpoints, "try_import_msgpack", "It lacks our state's types", import_msgpack),
    Patch(
        checkpoints,
        "pickle",
        "For any config: to store an actor's own class. Ray's subclass would bring our bytecode.",
        value=PICKLE,
    ),
    Patch(LearnerGroup, "__init__", "To check the config and mix in our class", learner_group.init),
    Patch(stock_group, "_get_backend_config", "To open our group, not NCCL", learner_group.backend),
    Patch(_SHARDING, "ShardEpisodesIterator", "To keep episodes whole, in order", shard_episodes),
    Patch(_SHARDING, "ShardBatchIterator", "To keep sequences whole, in order", shard_batch),
    Patch(
        SingleAgentEnvRunner.__module__, "get_device", "To take the right GPU", _runner.get_device
    ),
    Patch(
        MultiAgentEnvRunner.__module__, "get_device", "To take the right GPU", _runner.get_device
    ),
    Patch(CQLTorchLearner, "compute_gradients", _ONE_PASS, mixin.compute_gradients),
    Patch(SACTorchLearner, "compute_gradients", _ONE_PASS, mixin.compute_gradients),
    Patch(
        marwil_torch_learner, "explained_variance", "Stock waits for the GPU", explained_variance
    ),
    Patch(
        MiniBatchCyclicIterator,
        "__init__",
        "To agree on the number of minibatches",
        uneven_shards.init_iterator,
        takes="num_epochs minibatch_size num_total_minibatches",
        before="2.61",
    ),
    Patch(
        IMPALATorchLearner,
        "_uncompiled_update",
        "It needs `torch.distributed`",
        mixin.uncompiled_update,
        since="2.54",
    ),
    Patch(
        IMPALALearner.__module__,
        "torch",
        "To hide the process group. It may be missing, and barriers would cross our collectives.",
        value=impala.TorchWithoutGroup(),
    ),
]

_FAST_PATHS = [
    Patch(EnvRunner, "__init__", "To sample with fast paths", _runner.init),
    Patch(SingleAgentEnvRunner, "sample", "On the instance: to switch them on for the call"),
    Patch(MultiAgentEnvRunner, "sample", "On the instance: to switch them on for the call"),
    Patch(ConnectorPipelineV2, "__call__", "To run fused pieces", pipelines.call),
    Patch(SingleAgentEnvRunner.__module__, "unbatch", "To split a step sooner", _runner.unbatch),
    Patch(TorchRLModule, "train", "To switch modes sooner", modes.train),
    Patch(DefaultPPOTorchRLModule, "forward_exploration", "To act sooner", mlp.forward_exploration),
    Patch(GeneralAdvantageEstimation, "__call__", "To save memory", value_pass.estimate_advantages),
    Patch(MiniBatchCyclicIterator, "__iter__", "To gather minibatches", minibatches.iterate),
    Patch(
        PPOTorchLearner,
        "compute_loss_for_module",
        "Stock waits for the GPU, and computes metrics that are overwritten unread",
        ppo_loss.compute_loss_for_module,
    ),
    Patch(DefaultPPOTorchRLModule, "compute_values", "On the instance, during the value pass"),
    Patch(Learner, "metrics compute_losses postprocess_gradients apply_gradients", _IN_A_PROOF),
    Patch(TorchLearner, "_compute_off_policyness", _IN_A_PROOF),
    Patch(SingleAgentEnvRunner, "set_state", _IN_A_PROOF),
    Name(EnvRunnerGroup, "_worker_manager", "To ask a runner which are in use"),
    Name(NumpyToTensor, "_device", "To do its work"),
    Name(NormalizeAndClipActions, "_action_space_struct", "To do its work"),
    Name(MiniBatchCyclicIterator, "_batch", "To give it row numbers"),
    Name(SampleBatch, "_slice_seq_lens_in_B", "Whether its rows are sequences"),
    Name(_compat.STATS, _compat.REDUCTION, "To add up counts"),
    Name("torch.nn:Module", "_modules _parameters", "To read its layers sooner"),
    Name("torch.nn:Module", " ".join(f"_{kind}" for kind in HOOKS), _HOOKED),
    Name("torch.nn.modules.module", " ".join(f"_global_{kind}" for kind in HOOKS), _HOOKED),
    Name("torch:Tensor", "_backward_hooks _post_accumulate_grad_hooks", _HOOKED),
]

_IN_THE_DRIVER = [
    Patch(Algorithm, "get_state set_state", "To save the replay buffer, and to set every copy"),
    Patch(Algorithm, "training_step", "To refill a buffer, and to repeat a step after a restart"),
    Patch(Algorithm, "set_weights", "To bring the weights to every copy"),
    Patch(Algorithm, "save_to_path restore_from_path", "To save whole, and to restore every copy"),
    Patch(Algorithm, "add_module", "To put the module on each env runner's GPU"),
    Patch(EnvRunnerGroup, "sync_weights sync_env_runner_states", "To set every runner's copy"),
    Patch(ConnectorPipelineV2, "merge_states", "Stock merges filters wrongly"),
    Patch(Buffer, "sample", "To keep its rows in the order of their priorities"),
    Patch(LearnerGroup, "_worker_manager", "To raise the first cause of a failure"),
]

_IN_A_LEARNER = [
    Patch(TorchLearner, "_module_optimizers", "Grad scalers fail on optimizers with no gradients"),
    Patch(RLModule, "no_sync", "Learners call it on what they take for DDP", adds=True),
    Patch(IMPALALearner, "_agg_event _rank", _IN_STEP, since="2.54"),
    Patch(_LearnerThread, "_update_method", _IN_STEP),
    Patch("ray._private.auto_init_hook", "enable_auto_connect", "Stock starts a cluster at exit"),
]

_OVERRIDES = [
    Name(LearnerGroup, "update", "To share out whole episodes and sequences", since="2.44"),
    Name(LearnerGroup, "_update", "To share out whole episodes and sequences", before="2.44"),
    Name(LearnerGroup, "get_state save_to_path", "To save whole, and from a survivor"),
    Name(LearnerGroup, "set_state restore_from_path foreach_learner", "To replace a lost learner"),
    Name(LearnerGroup, "shutdown", "Stock would start a new cluster at exit", takes="self"),
    Name(
        FaultTolerantActorManager,
        "_fetch_result",
        "To raise the first cause of a failure",
        takes="remote_actor_ids remote_calls tags timeout_seconds return_obj_refs mark_healthy",
    ),
    Name(FaultTolerantActorManager, "healthy_actor_ids num_healthy_actors", "To keep survivors"),
    Name(Learner, "compute_losses should_module_be_updated", "To weigh each module's samples"),
    Name(TorchLearner, "_device", "Stock can choose the CPU when a GPU was asked for"),
    Name(TorchLearner, "distributed _make_modules_ddp_if_necessary", "To wrap nothing in DDP"),
    Name(Learner, " ".join(_compat.UPDATE_METHODS), "To keep the learners in step for an update"),
    Name(TorchLearner, "_update postprocess_gradients apply_gradients", "To average gradients"),
    Name(Learner, "after_gradient_based_update", "To share coefficients", takes="timesteps"),
    Name(Learner, "_set_slicing_by_batch_id", "To count a shard's samples", takes="batch value"),
    Name(Learner, "_update_from_batch_or_episodes", "To keep a learner's rows", before="2.44"),
    Name(Learner, "_make_batch_if_necessary", "To keep a learner's rows", since="2.44"),
    Name(Learner, "_create_iterator_if_necessary", "For a learner with no data", since="2.45"),
    Name(Learner, "_log_metrics", "For a learner with no data", since="2.51"),
    Name(Learner, "_sync_update_plan", "To agree on the minibatches", takes="plan", since="2.61"),
    Name(TorchLearner, "_get_clip_function _get_global_norm_function", "To clip with no wait"),
    Name(TorchLearner, "_set_optimizer_state", "Stock puts step counts on the GPU", takes="state"),
    Name(TorchLearner, "_compute_off_policyness", "To log only what is read"),
    Name(Learner, "_log_steps_trained_metrics", "To keep a learner's rows", before="2.44"),
]

_NAMES = [
    Name("ray._private.worker", "_global_node global_worker WORKER_MODE", "Which process this is"),
    Name("ray._private.state:GlobalState", "get_cluster_config", "Whether the cluster can grow"),
    Name("ray._private.state", "actors", "To find a lost learner's process"),
    Name("ray.actor:ActorHandle", "_actor_id", "To find a lost learner's process"),
    Name("ray.actor", "_modify_class", "It keeps an actor's own class as `__ray_actor_class__`"),
    Name(worker_group, "RayTrainWorker Worker construct_metadata", "A learner's actor"),
    Name(worker_group.WorkerGroup, "_remote_cls _placement_group workers", "To start a learner"),
    Name(backend_executor.BackendExecutor, "_placement_group worker_group", "To start a learner"),
    Name("torch", "_foreach_mul_ _foreach_norm", "To clip all gradients in a few kernels"),
    Name(AlgorithmConfig, "_is_frozen", "Whether we may still change a config"),
    Name(Algorithm, "_should_create_evaluation_env_runners", "To count the env runners"),
    Name(Algorithm, "_check_component _time_total local_replay_buffer", "The state that we add"),
    Name(Algorithm, "_aggregator_actor_manager _aggregator_actor_to_learner", "To share them out"),
    Name(Algorithm, "config learner_group offline_data", "To clean up after a failed build"),
    Name(IMPALA, "_env_runner_state_server", "To end that actor", since="2.57"),
    Name(OfflineData, "batch_iterators", "To end Ray Data's actors"),
    Name(
        "ray.rllib.utils.minibatch_utils:MiniBatchRayDataIterator",
        "_epoch_iterator",
        "To end Ray Data's actors",
        since="2.45",
    ),
    Name("ray.data._internal.block_batching.util", "iter_threaded", "To join it", since="2.56"),
    Name(LearnerGroup, "_backend_executor _workers _learner _is_shut_down", "To end learners"),
    Name(LearnerGroup, "_update_request_tags _update_request_results", "To restart", before="2.43"),
    Name(FaultTolerantActorManager, "_in_flight_req_to_actor_id", "To send to all or to none"),
    Name(Learner, "_set_learner_index_and_placement_group", "To start a learner", since="2.47"),
    Name(Learner, "_named_optimizers _optimizer_name_to_module _params", "To average and step"),
    Name(Learner, "_learner_connector _weights_seq_no", "To get and set a Learner's state"),
    Name(TorchLearner, "_lr_schedulers _lr_scheduler_classes _grad_scalers", "To save them"),
    Name(TorchLearner, "_uncompiled_update", "To tell whether a user's Learner has its own step"),
    Name(PPOLearner, _OF_PPO, "To share and save its coefficients"),
    Name(APPOLearner, _OF_PPO, "To share and save its coefficients"),
    Name(APPOLearner, "_last_update_ts_by_mid", "To save target updates", since="2.53"),
    Name(DQNLearner, "last_update_ts_by_mid", "To save target updates", since="2.53"),
    Name(SACLearner, "curr_log_alpha", "To save alpha"),
    Name(MARWILLearner, "moving_avg_sqd_adv_norms_per_module", "To average and save these norms"),
    Name(IMPALALearner, "_learner_thread _learner_thread_in_queue", _IN_STEP),
    Name(IMPALALearner, "_model_io_lock", "To pause the thread", since="2.54"),
    Name(MetricsLogger, "_threading_lock stats", "To pause the thread, and to drop metrics"),
    Name(
        _compat.STATS,
        "id_ _prev_merge_values _reduce_method _clear_on_reduce",
        "To count lifetime sums once",
        since="2.50",
        before="2.53",
    ),
    Name(RunningStat, f"num_pushes mean_array {_compat.SQUARES}", "To merge filters"),
    Name(SingleAgentEnvRunner, _OF_A_RUNNER, "To keep its copies up to date"),
    Name(MultiAgentEnvRunner, _OF_A_RUNNER, "To keep its copies up to date"),
    Name("ray.rllib.algorithms.dqn:DQNConfig", f"{STORE_BUFFER} {WARM_UP}", "To save or refill"),
    Name(Buffer, "_sample_idx_to_tree_idx _alpha sampled_timesteps_per_module", "To save it whole"),
    Name(Buffer, "capacity get_added_timesteps get_added_agent_timesteps", "To resize or refill"),
    Name(Buffer, "_module_to_last_sampled_indices", "To forget a batch that got no priorities"),
]

DREAMER = [
    Name("ray.rllib.algorithms.dreamerv3:DreamerV3", "replay_buffer", "To save it", since="2.49"),
    Name(
        "ray.rllib.algorithms.dreamerv3.torch.models.actor_network:ActorNetwork",
        "ema_value_target_pct5 ema_value_target_pct95",
        "To average these percentiles",
        since="2.49",
    ),
]

RAY_TRAIN = [
    Name("ray.train.torch.config", "_set_torch_distributed_env_vars", "To set `RANK` and the rest"),
    Patch("ray.train.torch.train_loop_utils", "DistributedDataParallel", _PREPARE),
    Patch("ray.train.v2.torch.train_loop_utils", "DistributedDataParallel", _PREPARE, since="2.51"),
]

TABLE: Table = {
    "On import": _PATCHES,
    "On import, for the fast paths": _FAST_PATHS,
    "On each Algorithm that has opted in, and on its parts": _IN_THE_DRIVER,
    "In each learner of a config that has opted in": _IN_A_LEARNER,
    "Overridden in our subclasses, for a config that has opted in": _OVERRIDES,
    "Read or called, for a config that has opted in": _NAMES,
    "Read only in DreamerV3": DREAMER,
    "With `AnyReduceConfig`, for Ray Train": RAY_TRAIN,
}

# Not every torch can import Ray Train's module for it. Importing DreamerV3 needs Pillow, and warns.
# So train.py installs the one section, and the other is checked if the program imports it.
ON_IMPORT = [rows for rows in TABLE.values() if rows not in (RAY_TRAIN, DREAMER)]
