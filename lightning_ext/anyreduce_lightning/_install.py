"""Every patch and private name that the adapter relies on. Other strategies get stock behaviour.

A path that starts with a dot is within each of Lightning's packages.
"""

import dataclasses
from collections.abc import Iterator

import torch.distributed as dist

from anyreduce._adapter import Name, Patch, Table, install
from anyreduce_lightning._devices import make_connector, start_scripts
from anyreduce_lightning._logging import compute_metrics, update_metrics
from anyreduce_lightning._packages import STRATEGY_NAMES, Package
from anyreduce_lightning._strategies.base import infinite_barrier
from anyreduce_lightning._strategies.ddp import run_collective
from anyreduce_lightning._strategies.fabric import validate_launched
from anyreduce_lightning._strategies.sigterm import broadcast_signal, note_signal
from anyreduce_lightning._strategies.split import call_hook
from anyreduce_lightning._strategies.trainer import is_distributed

_EVERY = "In every package"
_UTILITIES = "In Fabric's utilities, which the Trainer also uses"
_TRAINER = "In a package that has the Trainer"
_FABRIC = "In a package that has Fabric"
_NO_DISTRIBUTED = ", if torch has no torch.distributed"

_DDP, _FSDP = ".strategies:DDPStrategy", ".strategies:FSDPStrategy"
_PARALLEL = ".strategies:ModelParallelStrategy"
_SCRIPTS = ".strategies.launchers:_SubprocessScriptLauncher"
_SPAWNING = ".strategies.launchers.multiprocessing"
_LAUNCHER = f"{_SPAWNING}:_MultiProcessingLauncher"
_CONNECTORS = ".trainer.connectors"
_ACCELERATORS = f"{_CONNECTORS}.accelerator_connector"
_CONNECTOR = f"{_ACCELERATORS}:_AcceleratorConnector"
_SIGNALS = f"{_CONNECTORS}.signal_connector:_SignalConnector"
_RESULT = f"{_CONNECTORS}.logger_connector.result"
_EPOCH_LOOP = ".loops:_TrainingEpochLoop"

_SPAWN = "To spawn or fork ranks, and bring their results back"
_SHARD = "To check the devices, and shard over the group that we open"
_RANKS = "To number the ranks before we open their group"
_PROGRESS = "To say how far each rank has come, if ranks disagree"
_TUNER = "To bring back a learning rate that spawned ranks find"
_KEYS = "To combine each logged value with the same key's"
_SERVED_KEYS = f"{_KEYS}. Also for a stock strategy over a group of ours."
_SIGTERM = "To stop all ranks on the same batch after SIGTERM"
_DEVICES = "To explain a wrong device"
_MPS = "To allow MPS. Only while the connector is made."
_BARRIER = "Stock opens Gloo. Ours serves any strategy while our group is open."
_NO_GROUP = "The default group does not exist"

TABLE: Table = {
    _EVERY: [
        Name(_DDP, "_configure_launcher _launcher _start_method", "To choose how ranks start"),
        Name(_DDP, "_ddp_kwargs", "To give DDP's options to our own wrapper"),
        Name(_FSDP, "_configure_launcher _get_process_group_backend", _SHARD, takes="self"),
        Name(_PARALLEL, "_configure_launcher _get_process_group_backend", _SHARD, takes="self"),
        Name(".strategies:Strategy", "_configure_launcher", "To check a split's devices"),
        Name(_SPAWNING, "_check_bad_cuda_fork _check_missing_main_guard", _SPAWN),
        Name(f"{_SPAWNING}:_GlobalStateSnapshot", "capture", _SPAWN),
        Name(_LAUNCHER, "_strategy _start_method", _SPAWN),
        Name("torch.cuda", "_is_in_bad_fork", "To find out whether a notebook can fork its ranks"),
        Name(_SCRIPTS, "procs", "To notice a rank that has ended early"),
        Patch(_SCRIPTS, "is_for_anyreduce", "To tell ours from stock's", value=False, adds=True),
        Patch(
            _SCRIPTS,
            "_call_children_scripts",
            "To give ranks this process's numbering of the GPUs. Also for a served stock strategy.",
            start_scripts,
        ),
    ],
    _UTILITIES: [
        Name(".utilities.imports", "_IS_INTERACTIVE", "To tell a notebook from a script"),
        Name(".utilities.init", "_EmptyInit", "To make a model that will be split on the host"),
        Name(".utilities.data", "_auto_add_worker_init_fn", "To seed workers as stock does"),
    ],
    _TRAINER: [
        Name(_DDP, "setup_distributed set_world_ranks", _RANKS, takes="self"),
        Name(_FSDP, "set_world_ranks", _RANKS, takes="self"),
        Name(_PARALLEL, "set_world_ranks", _RANKS, takes="self"),
        Name(_DDP, "_setup_model", "To wrap a model without DDP", takes="model"),
        Name(_DDP, "_layer_sync _ddp_comm_hook", "To refuse what needs torch.distributed"),
        Name(_LAUNCHER, "_wrapping_function", _SPAWN, takes="trainer function return_queue"),
        Name(_LAUNCHER, "_recover_results_in_main_process", _SPAWN, takes="worker_output trainer"),
        Name(f"{_SPAWNING}:_WorkerOutput", "trainer_results", _SPAWN),
        Name(".core:LightningModule", "_trainer", _PROGRESS),
        Name(".trainer:Trainer", "_active_loop", _PROGRESS),
        Name(".loops:_FitLoop", "epoch_loop", _PROGRESS),
        Name(_EPOCH_LOOP, "batch_progress", _PROGRESS),
        Name(".loops:_EvaluationLoop", "batch_progress", _PROGRESS),
        Name(".loops:_PredictionLoop", "batch_progress", _PROGRESS),
        Name(".loops.progress:_Progress", "current", _PROGRESS),
        Name(".loops.progress:_ReadyCompletedTracker", "completed", _PROGRESS),
        Name(".trainer:Trainer", "_teardown", _TUNER, takes="self"),
        Name(".trainer.call", "_TunerExitException _call_teardown_hook", _TUNER),
        Name(".callbacks:LearningRateFinder", "_update_attr _attr_name optimal_lr", _TUNER),
        Name(".tuner.lr_finder", "_determine_lr_attr_name", _TUNER, takes="model attr_name"),
        Name(f"{_RESULT}:_ResultCollection", "valid_items", _KEYS, takes="self"),
        Name(f"{_RESULT}:_ResultCollection", "_get_cache", _KEYS, takes="result_metric on_step"),
        Name(f"{_RESULT}:_ResultMetric", "meta is_tensor value _computed", _KEYS),
        Name(f"{_RESULT}:_Metadata", "name dataloader_idx on_step on_epoch sync", _KEYS),
        Name(f"{_RESULT}:_Sync", "fn should group rank_zero_only", _KEYS),
        Name("torchmetrics:Metric", "_defaults _to_sync _computed", _KEYS),
        Name(".trainer:Trainer", "_signal_connector", _SIGTERM),
        Name(_SIGNALS, "trainer received_sigterm", _SIGTERM),
        Patch(_SIGNALS, "_sigterm_notifier_fn", _SIGTERM, note_signal),
        Patch(_EPOCH_LOOP, "_broadcast_sigterm_tensor", _SIGTERM, broadcast_signal, since="2.5.2"),
        Patch(f"{_RESULT}:_ResultCollection", "update_metrics", _SERVED_KEYS, update_metrics),
        Patch(f"{_RESULT}:_ResultCollection", "metrics", _SERVED_KEYS, compute_metrics),
        Patch(f"{_CONNECTORS}.data_connector", "_InfiniteBarrier", _BARRIER, infinite_barrier),
        Patch(
            ".trainer.call",
            "_call_callback_hooks _call_lightning_module_hook",
            "So that hooks can combine a split model's weights",
            call_hook,
            takes="trainer hook_name",
        ),
        Patch(_ACCELERATORS, "ParallelStrategy", _MPS),
        Patch(
            _CONNECTOR, "__init__", _DEVICES, make_connector, takes="devices accelerator strategy"
        ),
        Patch(_CONNECTOR, "is_distributed", "One device needs no sampler", is_distributed),
    ],
    _TRAINER + _NO_DISTRIBUTED: [
        Patch(".core:LightningModule", "all_gather", _NO_GROUP, run_collective, takes="data group"),
    ],
    _FABRIC: [
        Name(_DDP, "_setup_distributed _set_world_ranks", _RANKS, takes="self"),
        Name(_FSDP, "_set_world_ranks", _RANKS, takes="self"),
        Name(_PARALLEL, "_set_world_ranks", _RANKS, takes="self"),
        Name(_DDP, "_backward_sync_control", "To serve no_backward_sync() without DDP"),
        Name(_LAUNCHER, "_wrapping_function", _SPAWN, takes="function return_queue"),
        Patch(".fabric", "_InfiniteBarrier", _BARRIER, infinite_barrier),
        Patch(".connector", "ParallelStrategy", _MPS),
        Patch(
            ".connector:_Connector",
            "__init__",
            _DEVICES,
            make_connector,
            takes="accelerator strategy devices",
        ),
        Patch(
            ".fabric:Fabric",
            "_validate_launched",
            "One device needs no launch()",
            validate_launched,
        ),
    ],
    _FABRIC + _NO_DISTRIBUTED: [
        Patch(
            ".fabric:Fabric", "all_gather all_reduce", _NO_GROUP, run_collective, takes="data group"
        ),
    ],
}


def adapt(package: Package, *strategies: type) -> None:
    """Check and patch the package, and register a strategy under each of STRATEGY_NAMES."""
    install(list(rows_for(package, has_distributed=dist.is_available())))
    for name, strategy in zip(STRATEGY_NAMES, strategies, strict=True):
        package.register(name, strategy)


def rows_for(package: Package, *, has_distributed: bool) -> Iterator[Name]:
    """Return the rows that are in force, with their whole paths."""
    own = _FABRIC if package.is_fabric else _TRAINER
    for heading in [_EVERY, _UTILITIES, own, *([] if has_distributed else [own + _NO_DISTRIBUTED])]:
        root = package.fabric_name if heading == _UTILITIES else package.name
        for row in TABLE[heading]:
            yield dataclasses.replace(row, owner=root + row.path) if row.path[0] == "." else row
