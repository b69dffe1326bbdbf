"""The test of each feature that the quick tier runs however long it takes.

Each value is the start of a test's name, and after any `*` a later part of it.
"""

FEATURES = {
    # The core
    "shm": "core/test_conformance.py*[shm-2-gpus=1-",
    "gloo": "core/test_conformance.py*[gloo-3-",
    "nccl": "core/test_conformance.py*[nccl-2-",
    "reductions": "core/test_gpu_path.py",
    "the probe": "core/test_probe.py::test_what_auto_picks*corrupts",
    "wrap()": "core/test_wrap.py::test_training_matches_one_process",
    "background calls": "core/test_background.py::test_calls_return_at_once*[shm]",
    "overlap": "core/test_overlap.py::test_the_backward_pass_goes_on*[shm-gpus=1]",
    "streams": "core/test_streams.py::test_calls_are_ordered*[one_card]",
    "torch.distributed": "core/test_torch_distributed.py::test_every_call[shm-cpu]",
    "a lost rank": "core/test_shm_failures.py::test_every_survivor*[transfer_for_ever",
    "FSDP": "sharding/test_pytorch.py::test_under_init[shm-cpu]",
    "several hosts": "hosts/test_torchrun.py*[static]",
    "launch()": "commands/test_launch.py::test_a_script_needs_no_main_guard",
    "the PyTorch example": "examples/test_examples.py::test_with_no_arguments*[ppo_torch",
    # The commands
    "run": "commands/test_serving.py::test_plain_ddp",
    "run without torch.distributed": "commands/test_one_process.py::test_torchs_launchers[run]",
    "run's signals": "commands/test_twins.py::test_signals_and_endings",
    "run --stats": "commands/test_stats.py*[one_card]",
    "enable": "commands/test_enable.py::test_a_plain_python_is_served",
    "doctor": "commands/test_doctor.py::test_with_no_gpu",
    "test": "commands/test_verify.py::test_two_gpus_pass",
    "bench": "commands/test_bench.py::test_every_setting*[gpus=1,",
    # Lightning
    "Trainer": "lightning/test_trainer.py",
    "Trainer on one GPU": "lightning/test_training.py::test_one_gpu",
    "Lightning's launcher": "lightning/test_training.py::test_two_gpus[gpus=4,",
    "Fabric": "lightning/test_fabric.py::test_three_gpus[gpus=3,distributed=False]",
    "notebooks": "lightning/test_notebook.py::test_classes_from_cells*distributed=False",
    "sharded strategies": "lightning/test_sharding.py::test_each_kind_of_checkpoint[windows_pc]",
    "pytorch_lightning": "lightning/test_packages.py::test_pytorch_lightning*distributed=False",
    "SIGTERM": "lightning/test_failures.py::test_sigterm_on_any_rank*[2-",
    "unedited Lightning": "commands/test_serving.py::test_stock_lightning[{}]",
    # RLlib
    "a learner on one GPU": "rllib/test_training.py::test_one_gpu",
    "learners on two GPUs": "rllib/test_training.py::test_two_gpus[gpus=2,distributed=False",
    "learners on a thread": "rllib/test_algorithms.py*[APPO-two-agents-2-",
    "env runners on GPUs": "rllib/test_placing.py::test_env_runners",
    "uneven shares": "rllib/test_shares.py::test_every_sample*[SharesAParameter",
    "the optimizer's step": "rllib/test_stepping.py",
    "restore()": "rllib/test_resuming.py::test_updates_after_a_restore*[PPO DQN",
    "whole runs": "rllib/test_twins.py::test_twins_agree[DQN*learner=wraps",
    "whole checkpoints": "rllib/test_saving.py::test_an_incomplete_checkpoint",
    "state that is set": "rllib/test_copies.py::test_one_policy_copied",
    "replay buffers": "rllib/test_replay.py::test_a_stored_buffer*[prioritized",
    "max_restarts": "rllib/test_restarts.py::test_ppo_goes_on*[2-[0]-auto-gpus=1",
    "Tune": "rllib/test_stored_names.py::test_the_names_of_ours",
    "unedited RLlib": "rllib/test_unedited.py::test_one_gpu_is_used",
    "Ray Train": "rllib/test_ray_train.py::test_workers_on_gpus[gpus=1,",
    "released pickles": "released/test_rllib.py::test_every_",
}
