"""Every patch that the core makes, and every private name that it relies on. It imports no torch.

The code that needs a section installs it. docs/architecture.md prints this table.
"""

from anyreduce._table import Name, Patch, Table

_C, _DIST = "torch._C", "torch.distributed"
_C10D, _BINDINGS = f"{_DIST}.distributed_c10d", f"{_C}._distributed_c10d"
_GROUP, _SAVER = f"{_DIST}:ProcessGroup", f"{_DIST}.checkpoint"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_FSDP2 = f"{_DIST}.fsdp._fully_shard._fsdp_collectives:DefaultAllGather"
_SAVES = "To finish an async_save() before a close, and keep its thread on the rank's GPU"
_SYNC = "A synchronize() covers NCCL's calls, so it must cover those in our queues"
_KERNEL = "A kernel of ours, since torch's C++ does not forward this one to a Python group"
_CHECK = "To check NCCL on the GPUs that the script has chosen since it opened the group"
_REDUCER = "In manual optimization, Lightning would drive that reducer itself"
_NO_TIMEOUT = Patch(_C10D, "default_pg_nccl_timeout", "Without NCCL there is none, and stock warns")

ALWAYS = [
    Name(_C, "_current_graph_task_id _current_autograd_node", "Where a backward pass is"),
    Name("torch.autograd", "_is_checkpoint_valid", "Tells backward() from autograd.grad()"),
    Name("torch.autograd:Variable", "_execution_engine", "Calls back at the end of a pass"),
    Name("torch:Tensor", "_version", "Shows that a parameter has been stepped"),
    Name(_DDP, "_ddp_params_and_buffers_to_ignore", "What a model keeps to each rank"),
    Name("torch.utils._pytree", "tree_leaves", "The tensors in a model's output"),
    Name(_C, "_dispatch_keyset_full_after", "Lets a kernel of ours pass a call on"),
    Name(_C, "_InferenceMode", "Lets a collective write to any tensor"),
    Name(f"{_C}._autograd", "_profiler_enabled", "Whether to show calls in a trace"),
    Name("torch.profiler:record_function", "_call_end_callbacks_on_future", "Ends a call's span"),
    Name("torch.cuda", "_is_in_bad_fork", "A forked child cannot ask for a card's UUID"),
]
FOR_GPUS = [Name(_C, "_cuda_getDeviceCount _cuda_hasPrimaryContext", "The GPUs that CUDA has")]
ANY_GROUP = [
    Name(_C10D, "_abort_process_group", "Leaves NCCL without waiting for peers", since="2.6"),
    Patch(f"{_SAVER}.state_dict_saver", "ThreadPoolExecutor", _SAVES, before="2.7"),
    Patch(f"{_SAVER}._async_thread_executor", "ThreadPoolExecutor", _SAVES, since="2.7"),
    Patch(f"{_SAVER}._async_process_executor", "ThreadPoolExecutor", _SAVES, since="2.7"),
]
_FSDP1, _FSDP2_STATE = f"{_DIST}.fsdp._runtime_utils", f"{_DIST}.fsdp._fully_shard._fsdp_state"
_ONE_UNIT = "To warn if FSDP has the whole model as one unit"
FSDP_START = [
    Patch(_FSDP1, "_share_state_and_init_handle_attrs", _ONE_UNIT, takes="root_state root_module"),
    Name(f"{_DIST}.fsdp._common_utils:_FSDPState", "_all_fsdp_states", "A model's units"),
    Patch(f"{_FSDP2_STATE}:FSDPState", "_init_shared_state", _ONE_UNIT, since="2.6"),
    Name(f"{_FSDP2_STATE}:FSDPState", "_state_ctx _modules", "A model's units", since="2.6"),
]
OUR_GROUP = [
    Patch(_C10D, "_new_process_group_helper", "To serve a subgroup whose library cannot start"),
    _NO_TIMEOUT,
    Patch(_C10D, "_shutdown_backend", "It does not close a Python group", before="2.7"),
    Patch(_DDP, "_check_comm_hook", "It allows the bfloat16 hooks only with NCCL"),
    Patch(_DDP, "_register_builtin_comm_hook", "Its C++ float16 hook cannot read our Futures"),
    Patch(
        f"{_DIST}:Work",
        "wait result get_future is_completed is_success",
        "Ours are made from Futures. Those refuse a timeout, swallow an error and miss Ctrl-C.",
    ),
    Patch(f"{_DIST}:Reducer", "_set_forward_pass_work_handle", "In join(), C++ waits for a Work"),
    Patch(f"{_C}:Future", "then add_done_callback", "To order callbacks alike on every rank"),
    Patch(_C, "_collect_all", "The same, for a Future of several"),
    Patch(_C, "_accelerator_synchronizeDevice", _SYNC, since="2.6"),
    Patch(_FSDP2, "__call__", "To prefetch in the background in the backward pass", since="2.9"),
    Patch("torch:ops.c10d", "_allgather_base_ alltoall_", _KERNEL),
    Patch("torch:ops._c10d_functional", "batch_p2p_ops", _KERNEL, since="2.12"),
    Name(_C10D, "_world _resolve_process_group", "torch's record of its groups"),
    Name(f"{_C10D}:_World", "pg_map pg_backend_config", "The name that a group answers to"),
    Name(_BINDINGS, "_create_work_from_future", "A Work that C++ can hold"),
    Name(_BINDINGS, "_allow_inflight_collective_as_graph_input", "C++ will wait", since="2.6"),
    Name(f"{_DIST}:Logger", "_set_comm_hook_name", "Logs a comm hook by the name asked for"),
    Name(f"{_DIST}:Work", "_source_rank", "Who sent to a recv() from any rank"),
    Name(f"{_SAVER}.utils", "_DistWrapper", "Its calls on another thread get a group of their own"),
    Name(
        _GROUP,
        "_device_types _get_backend _get_backend_name _has_hooks _start_coalescing "
        "_end_coalescing _set_group_name _set_group_desc",
        "Stock asks a C++ backend, and our group answers itself",
    ),
]
OUR_GROUP_ON_GPUS = [Patch(_C, "_cuda_synchronize", _SYNC)]
OUR_GLOO = [Name(f"{_DIST}:ProcessGroupGloo", "_Options", "Chooses where Gloo listens")]
DEEPSPEEDS_COPIES = Patch(
    "deepspeed.comm.torch",
    "_needs_cpu_staging",
    "DeepSpeed's path for Gloo is wrong",
    since="0.19.6",
)
BORROWED_NAME = [
    Patch(
        _C, "_nccl_version _nccl_version_suffix", "Its profiler asks a group named nccl", adds=True
    ),
    DEEPSPEEDS_COPIES,
]
SERVED = [
    Patch(_C10D, "_new_process_group_helper", "To serve a library that is missing or broken"),
    _NO_TIMEOUT,
    Patch(f"{_DIST}:TCPStore", "__init__", "To cure a start that cannot work, or explain it"),
    Patch(f"{_DIST}:FileStore", "__init__", "On Windows, to open a path that is not ASCII"),
    Patch(f"{_DIST}.rendezvous", "_rendezvous_error", "To say that a launcher is missing"),
    Patch(_DIST, "is_nccl_available is_backend_available", "To pass a library's check for NCCL"),
]
SERVED_LAUNCHER = [
    Patch(
        f"{_DIST}.launcher.api",
        "launch_agent",
        "To start a notebook's ranks where there is no fork",
        takes="config entrypoint args",
    )
]
_DP = "torch.nn.parallel.data_parallel:DataParallel"
DATA_PARALLEL = [Patch(_DP, "__init__", "To say what would help")]
_TRY_COPIES = "To try direct copies before the first of them"
BETWEEN_GPUS = [
    Patch("torch.nn.parallel.comm", "scatter broadcast_coalesced", _TRY_COPIES),
    Patch("accelerate.big_modeling", "dispatch_model", _TRY_COPIES, takes="model device_map"),
]
PAST_NCCL = [Patch("torch.cuda.nccl", "is_available", "NCCL would take the same broken path")]
SERVED_GROUP = [
    Patch(_DDP, "__init__", "Lightning builds DDP on a stream that it never waits for"),
    Name(_C10D, "_update_default_pg", "Our check, and a Group, need the default group early"),
    Name(f"{_C10D}:_World", "pg_group_ranks pg_coalesce_state", "When NCCL can be checked"),
    Name("torch.utils._python_dispatch", "_disable_current_modes", "Fake tensors have no values"),
]
# Each takes the group first, and all of its ranks call it. DDP's go through C++.
UNCHECKED_NCCL = [
    Patch(_GROUP, "allreduce reduce broadcast gather scatter allgather reduce_scatter", _CHECK),
    Patch(_GROUP, "alltoall alltoall_base _allgather_base _reduce_scatter_base", _CHECK),
    Patch(
        _GROUP, "all_gather_single reduce_scatter_single all_to_all_single", _CHECK, since="2.13"
    ),
    Patch(_DIST, "_verify_params_across_processes _broadcast_coalesced", _CHECK),
]
SERVED_ALONE = [
    Patch(_DIST, "is_available ProcessGroup", "To stand in for torch.distributed, in one process"),
    Patch(_DIST, "__path__", "To stand in for torchrun"),
    Patch(_DIST, "__getattr__", "For the rest of its names, and its operators", adds=True),
    Patch(
        _DDP,
        "__init__ forward to_kwargs join register_comm_hook __getstate__ __setstate__ "
        "_set_static_graph _sync_buffers _get_ddp_logging_data",
        "It has no reducer there, and nothing to average",
    ),
    Patch("lightning.pytorch.overrides.distributed", "prepare_for_backward", _REDUCER),
    Patch("pytorch_lightning.overrides.distributed", "prepare_for_backward", _REDUCER),
    Name(f"{_DIST}.utils", "_to_kwargs", "Moves inputs to the GPU, as stock does"),
]
OUR_AVERAGING = [Patch("torchmetrics:Metric", "sync", "torchmetrics would not sum the ranks")]
_CHECKPOINT, _RECOMPUTE = "torch.utils.checkpoint", "To recompute with every card's random state"
_NON_REENTRANT = "_checkpoint_without_reentrant_generator"
SPLIT = [
    Patch("torch.autograd:Function", "apply", "To bring its operands to one card"),
    Patch(f"{_CHECKPOINT}:CheckpointFunction", "forward", _RECOMPUTE, takes="ctx run_function"),
    Patch(_CHECKPOINT, _NON_REENTRANT, _RECOMPUTE, takes="fn preserve_rng_state", before="2.14"),
    Patch(
        _CHECKPOINT,
        f"{_NON_REENTRANT}_impl",
        _RECOMPUTE,
        takes="fn preserve_rng_state",
        since="2.14",
    ),
    Patch(f"{_CHECKPOINT}:_checkpoint_hook", "__init__", "Two cards' threads would both recompute"),
    Name("torch.overrides", "_get_current_function_mode", "Whether our mode can step aside"),
    Name(
        "torch.nn:Module", "_apply", "Set on a split model's modules, so that to() keeps the split"
    ),
    Name("torch:Tensor", "_base _is_view", "Tells weights and views from activations"),
    Name("torch.nn.modules.batchnorm", "_BatchNorm", "To say what chunks would change"),
]
BROKEN_COPIES = [Patch("torch:ops.aten", "copy_", "A kernel of ours goes through the host")]

TABLE: Table = {
    "Always": ALWAYS,
    "On a build for GPUs": FOR_GPUS,
    "Once anyreduce has opened torch.distributed's default group": ANY_GROUP,
    "Once any default group is opened or served": FSDP_START,
    "Once a ProcessGroup of ours is open, over shm or our Gloo": OUR_GROUP,
    "The same, on a build for GPUs": OUR_GROUP_ON_GPUS,
    "For our Gloo": OUR_GLOO,
    "Once a group of ours has a library's name": BORROWED_NAME,
    "While a group is open, on a build without torch.distributed": OUR_AVERAGING,
    "Once a model has been split": SPLIT,
    "For a split or a served program, if direct copies are broken": BROKEN_COPIES,
    "The same, for a served program alone": PAST_NCCL,
    "Under `anyreduce run`, `enable` or `launch()`": [
        *SERVED,
        *SERVED_LAUNCHER,
        *DATA_PARALLEL,
        *BETWEEN_GPUS,
    ],
    "When served, once the script opens a group": SERVED_GROUP,
    "The same, until an NCCL group's first collective": UNCHECKED_NCCL,
    "When served, on a build without torch.distributed": SERVED_ALONE,
    "In the processes that anyreduce starts": [
        Patch("subprocess:Popen", "__init__", "Under `run`, to keep the hook on PYTHONPATH"),
        Patch(
            "multiprocessing.reduction:ForkingPickler",
            "reducer_override",
            "Spawned DataLoader workers need a notebook's classes",
            adds=True,
        ),
    ],
}
