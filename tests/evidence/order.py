"""The order of the checks. Each entry holds words that are all in the name of a check."""

# These have never passed on a card, or have changed since. The most valuable are first.
FIRST = [
    "test_streams.py one_card",
    "core/split/",
    "test_split.py",
    "test_the_split_benchmark",
    "rllib/fast/",
    "test_overlap.py",
    "test_shards.py",
    "test_graphs.py",
    "test_cpp_callers.py",
    "test_order.py",
    "test_torch_distributed.py",
    "sharding/test_pytorch.py one_card",
    "test_the_overlap_benchmark",
    "test_the_sharding_benchmark",
    "test_the_all_reduce_benchmark",
    "gpu/test_rllib.py one_card",
    "test_resuming.py",
    "test_restarts.py test_ppo",
    "test_anyreduce_test_passes",
    "test_doctor_finds",
    "test_unedited.py",
    "test_starting.py",
    "two_cards nccl",
    "test_waits.py nccl",
    "test_placement.py test_the_plan",
    "test_conformance.py nccl",
    "test_bench_finds",
    "test_checkpoints.py",
    "two_cards",
]
# Then come those that no entry names, such as a new one. Last come these, which have passed.
PASSED = [
    "test_the_card_behaves_as_simgpu_does one_card",
    "test_stats.py one_card",
    "test_fabric.py test_one_gpu",
    "lightning/strategies/test_training.py test_one_gpu",
    "test_the_tuner_works",
    "test_masks_as_the_driver_reads_them",
    "test_gpus_are_counted_as_torch",
    "test_tensors_that_share_memory",
    "test_no_copy_overtakes one_card",
    "test_conformance.py gpus=1",
    "test_ddp_matches one_card",
    "gpu/test_lightning.py one_card",
    "test_run_serves_a_script_whose_ranks_share",
    "test_nccl_takes_every_dtype",
    "test_the_probe_reports_an_error_of_the_real_nccl",
    "test_a_refusal_to_pin_leaves",
    "test_shm_failures.py wait_in_backward",
    "test_with_no_arguments_it_takes_the_gpu",
]


def matches(entry, check):
    return all(word in check for word in entry.split())


def position(check):
    entries = [*FIRST, None, *PASSED]
    named = (entry for entry in entries if entry and matches(entry, check))
    return entries.index(next(named, None))
