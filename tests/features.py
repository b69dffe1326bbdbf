"""The test of each feature that the quick tier runs however long it takes.

Each value is the start of a test's name, and after any `*` a later part of it.
"""

FEATURES = {
    # The core
    "shm": "core/backends/test_conformance.py*[shm-2-gpus=1-",
    "gloo": "core/backends/test_conformance.py*[gloo-3-",
    "nccl": "core/backends/test_conformance.py*[nccl-2-",
    "reductions": "core/backends/test_gpu_path.py",
    "the probe": "core/init/test_probe.py::test_what_auto_picks*corrupts",
    "wrap()": "core/ddp/test_wrap.py::test_training_matches_one_process",
    "background calls": "core/queue/test_background.py::test_calls_return_at_once*[shm]",
    "overlap": "core/c10d/test_overlap.py::test_the_backward_pass_goes_on*[shm-gpus=1]",
    "streams": "core/queue/test_streams.py::test_calls_are_ordered*[one_card]",
    "torch.distributed": "core/c10d/test_torch_distributed.py::test_every_call[shm-cpu]",
    "a lost rank": "core/backends/test_shm_failures.py::test_every_survivor*[transfer_for_ever",
    "FSDP": "sharding/test_pytorch.py::test_under_init[shm-cpu]",
    "several hosts": "hosts/test_torchrun.py*[static]",
    "launch()": "core/launch/test_launch.py::test_a_script_needs_no_main_guard",
    "the PyTorch example": "examples/test_examples.py::test_with_no_arguments*[ppo_torch",
    # The commands
    "run": "core/intercept/test_serving.py::test_plain_ddp",
    "run without torch.distributed": "core/intercept/test_no_distributed.py*launchers[run]",
    "run's signals": "core/intercept/test_twins.py::test_signals_and_endings",
    "run --stats": "core/cli/test_stats.py*[one_card]",
    "enable": "core/intercept/test_enable.py::test_a_plain_python_is_served",
    "doctor": "core/cli/test_doctor.py::test_with_no_gpu",
    "test": "core/cli/test_verify.py::test_two_gpus_pass",
    "bench": "core/cli/test_bench.py::test_every_setting*[gpus=1,",
    # Lightning
    "Trainer": "lightning/strategies/test_trainer.py",
    "Trainer on one GPU": "lightning/strategies/test_training.py::test_one_gpu",
    "Lightning's launcher": "lightning/strategies/test_training.py::test_two_gpus[gpus=4,",
    "Fabric": "lightning/strategies/test_fabric.py::test_three_gpus[gpus=3,distributed=False]",
    "notebooks": "lightning/test_notebook.py::test_classes_from_cells*distributed=False",
    "sharded strategies": "lightning/strategies/test_sharding.py*kind_of_checkpoint[windows_pc]",
    "pytorch_lightning": "lightning/test_packages.py::test_pytorch_lightning*distributed=False",
    "SIGTERM": "lightning/test_failures.py::test_sigterm_on_any_rank*[2-",
    "unedited Lightning": "core/intercept/test_serving.py::test_stock_lightning[{}]",
    # RLlib
    "a learner on one GPU": "rllib/test_training.py::test_one_gpu",
    "learners on two GPUs": "rllib/test_training.py::test_two_gpus[gpus=2,distributed=False",
    "learners on a thread": "rllib/test_algorithms.py*[APPO-two-agents-2-",
    "env runners on GPUs": "rllib/test_placing.py::test_env_runners",
    "uneven shares": "rllib/learner/test_shares.py::test_every_sample*[SharesAParameter",
    "the optimizer's step": "rllib/learner/test_stepping.py",
    "restore()": "rllib/driver/test_resuming.py::test_updates_after_a_restore*[PPO DQN",
    "whole runs": "rllib/test_twins.py::test_twins_agree[DQN*learner=wraps",
    "whole checkpoints": "rllib/test_saving.py::test_an_incomplete_checkpoint",
    "state that is set": "rllib/driver/test_copies.py::test_one_policy_copied",
    "replay buffers": "rllib/driver/test_replay.py::test_a_stored_buffer*[prioritized",
    "max_restarts": "rllib/driver/test_restarts.py::test_ppo_goes_on*[2-[0]-auto-gpus=1",
    "Tune": "rllib/test_stored_names.py::test_the_names_of_ours",
    "unedited RLlib": "rllib/driver/test_unedited.py::test_one_gpu_is_used",
    "Ray Train": "rllib/test_ray_train.py::test_workers_on_gpus[gpus=1,",
    "released pickles": "released/test_rllib.py::test_every_",
}
