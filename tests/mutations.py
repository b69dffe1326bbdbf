"""Breaks a copy of the source on purpose, one place at a time. A test must fail for each.

Run `python -m tests.mutations`, with words of their names to choose some.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SOURCE_ROOTS = ("plugins", "rllib_ext", "lightning_ext")
CORE, RLLIB = "plugins/anyreduce/", "rllib_ext/anyreduce_rllib/"
LIGHTNING = "lightning_ext/anyreduce_lightning/"
TESTS_FAILED = 1  # pytest's exit code.


class Mutation(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str
    keywords: str = ""


WITHOUT_DDP = "core/test_wrap.py", "matches and distributed"
ON_A_GPU = "core/test_conformance.py", "shm-2-gpus"
STREAMS, PINNING = CORE + "_backends/streams.py", CORE + "_backends/shm/pinning.py"
ORDERED = "core/test_streams.py", "one_card"
PATTERNS = "core/test_wrap_patterns.py", "cpu"
TWO_LEARNERS = "rllib/test_training.py", "two_cpu_learners"
MUTATIONS = {
    "no averaging": Mutation(
        CORE + "_ddp/coalesced.py",
        'backend.all_reduce(flat, "mean", contents)',
        "pass",
        *WITHOUT_DDP,
    ),
    "no initial broadcast": Mutation(
        CORE + "_ddp/state.py", "broadcast_all(backend, list(state.values()))", "pass", *WITHOUT_DDP
    ),
    "learners sum, and do not average": Mutation(
        CORE + "_ddp/coalesced.py", '"mean",', '"sum",', "rllib/test_custom_classes.py", "match"
    ),
    "an uneven share counts as an even one": Mutation(
        RLLIB + "_shares.py",
        "1 if len(set(fractions)) == 1 else",
        "1 if fractions else",
        "rllib/test_shares.py",
        "every_sample",
    ),
    "a half-applied update is kept": Mutation(
        RLLIB + "_sync.py",
        "self._before_failed_update = copy.deepcopy(state)",
        "pass",
        "rllib/test_restarts.py",
        "cut_short",
    ),
    "learners start apart": Mutation(
        RLLIB + "_sync.py",
        "synchronize_state(module, self._backend)",
        "pass",
        *TWO_LEARNERS,
    ),
    "sync_dist stays on its rank": Mutation(
        LIGHTNING + "_strategy.py",
        'return group.all_reduce(tensor, "mean" if op == "avg" else op)',
        "return tensor",
        "lightning/test_training.py",
        "two_gpus and distributed",
    ),
    "a shard is summed without its owner's part": Mutation(
        CORE + "_backends/shm/shards.py",
        "parts.insert(rank, own[start : start + length])",
        "pass",
        "sharding/test_pytorch.py",
        "shm-cpu",
    ),
    "a sum overwrites a shard that it has yet to read": Mutation(
        CORE + "_backends/shm/shards.py",
        " and not overwrites",
        "",
        "core/test_shards.py",
        "sharded",
    ),
    "a save in the background shares the group with training": Mutation(
        CORE + "_c10d/process_group.py",
        "group = group.for_checkpoints()",
        "pass",
        "sharding/test_pytorch.py",
        "gloo-cpu",
    ),
    "FSDP2's prefetch blocks": Mutation(
        CORE + "_c10d/fsdp.py",
        "async_op or prefetches",
        "async_op",
        "sharding/test_pytorch.py",
        "prefetch",
    ),
    "no wait for the GPU before a signal": Mutation(
        CORE + "_backends/shm/buffer.py", "event.synchronize()", "pass", *ON_A_GPU
    ),
    "no wait for a copy out of the buffer": Mutation(
        PINNING,
        "write_chunk(tensor, start, slot, non_blocking=self._track(tensor))",
        "write_chunk(tensor, start, slot, non_blocking=True)",
        *ON_A_GPU,
    ),
    "no wait for the GPU before a send": Mutation(
        CORE + "_c10d/work.py",
        "torch.cuda.current_stream(gpu).synchronize()",
        "pass",
        "core/test_gpu_path.py",
        "another_thread",
    ),
    "no wait of a side stream for the caller's": Mutation(
        STREAMS, "stream.wait_event(ready)", "pass", *ORDERED
    ),
    "no wait of a waiter's stream for the call": Mutation(
        STREAMS, "torch.cuda.current_stream(stream.device).wait_event(done)", "pass", *ORDERED
    ),
    "no wait for the GPU before a call counts as completed": Mutation(
        STREAMS, "done.query()", "True", *ORDERED
    ),
    "no wait before a caller's freed tensor is used again": Mutation(
        STREAMS, "_unflagged(tensor).record_stream(side_streams[tensor.device])", "pass", *ORDERED
    ),
    "no wait of a callback for the call": Mutation(
        CORE + "_c10d/background.py",
        "on_streams(self.call.order.streams)",
        "on_streams([])",
        *ORDERED,
    ),
    "no wait of another stream for a finished Work": Mutation(
        CORE + "_c10d/work.py", "[] if same_stream else gpus_of(results)", "[]", *ORDERED
    ),
    "no wait of the copies to the host for the tensor": Mutation(
        PINNING, "self._catch_up(current)", "pass", *ORDERED
    ),
    "no wait of the copies to the host for a sum": Mutation(
        PINNING,
        "self._catch_up(duplex.current)",
        "pass",
        *ORDERED,
    ),
    "no wait before a freed sum is used again": Mutation(
        PINNING,
        "result.record_stream(duplex.to_host)",
        "pass",
        "core/test_streams.py",
        "partial_sum",
    ),
    "no wait of a signal for the copies from the host": Mutation(
        PINNING, "self._catch_up(stream)", "pass", *ORDERED
    ),
    "no wait for the copies of a blocking call": Mutation(
        PINNING, "own.wait_stream(stream)", "pass", *ORDERED
    ),
    "no wait of a blocking call's stream for the side streams": Mutation(
        STREAMS, "torch.cuda.current_stream(gpu).wait_stream(stream)", "pass", *ORDERED
    ),
    "no wait of the side streams for a callback's call": Mutation(
        STREAMS, "stream.wait_stream(torch.cuda.current_stream(gpu))", "pass", *ORDERED
    ),
    "no wait of synchronize() for the calls in flight": Mutation(
        CORE + "_c10d/background.py", "        finish_gpu_calls()", "        pass", *ORDERED
    ),
    "no wait of a queued callback for the call": Mutation(
        CORE + "_c10d/callbacks.py", "_Future.wait(future)", "pass", *ORDERED
    ),
    "no wait of a blocking call for those in flight": Mutation(
        CORE + "_backends/base.py",
        "span(description), self.queue.turn()",
        "span(description)",
        "core/test_background.py",
        "order and shm",
    ),
    "no wait of a close for the calls in flight": Mutation(
        CORE + "_backends/base.py",
        "backend.queue.finish_own_calls()",
        "pass",
        "core/test_background.py",
        "order and shm",
    ),
    "no wait of ours at the end of a backward pass": Mutation(
        CORE + "_c10d/background.py",
        "after_backward(next(positions), wait)",
        "pass",
        "core/test_overlap.py",
        "lost_rank and cpu",
    ),
    "DDP's buckets block": Mutation(
        CORE + "_c10d/background.py",
        "nbytes < _SMALL_BUCKET",
        "True",
        "core/test_overlap.py",
        "goes_on and cpu",
    ),
    "every rank on GPU 0": Mutation(
        CORE + "_devices/placement.py", "local_rank % present[kind]", "0", "core/test_placement.py"
    ),
    "the wrong GPU is current": Mutation(
        CORE + "_devices/placement.py",
        "torch.cuda.set_device(device)",
        "pass",
        "core/test_placement.py",
    ),
    "half precision sums in half precision": Mutation(
        CORE + "_backends/arithmetic.py", "return torch.float32", "return dtype", *ON_A_GPU
    ),
    "the probe ignores wrong values": Mutation(
        CORE + "_backends/self_test.py", "wrong.any()", "False", "core/test_probe.py", "one_alone"
    ),
    "shm is used though it failed its self-test": Mutation(
        CORE + "_init/opening.py",
        'return f"it failed its self-test ({error})"',
        "pass",
        "core/test_startup.py",
        "wrong_values",
    ),
    "the token is not checked": Mutation(
        CORE + "_rendezvous/listener.py",
        "hmac.compare_digest(shown, self._digest)",
        "True",
        "core/test_fuzzing.py",
        "listener",
    ),
    "a receive is complete before its message has come": Mutation(
        CORE + "_c10d/work.py",
        "return self._transfer.done()",
        "return True",
        "core/test_torch_distributed.py",
    ),
    "a GPU's number is lost": Mutation(
        CORE + "_devices/placement.py",
        'f"cuda:{int(match[1])}"',
        '"cuda:0"',
        "core/test_fuzzing.py",
    ),
    "the local rank is ignored": Mutation(
        CORE + "_rendezvous/environment.py",
        'read_integer("LOCAL_RANK", default=rank)',
        "rank",
        "core/test_fuzzing.py",
    ),
    "anyreduce test passes any weights": Mutation(
        CORE + "_ddp/parity.py",
        "error <= _TOLERANCE",
        "True",
        "commands/test_verify.py",
        "not_averaged",
    ),
    "a released argument is renamed": Mutation(
        CORE + "_group.py", "src: int = 0", "source: int = 0", "released/test_api.py"
    ),
    "a key of bench's JSON is renamed": Mutation(
        CORE + "_cli/bench/report.py",
        '"verdict": best',
        '"advice": best',
        "commands/test_bench.py",
    ),
    "a stored error loses a base class": Mutation(
        CORE + "_errors.py",
        "class DependencyError(AnyReduceError, ImportError):",
        "class DependencyError(AnyReduceError):",
        "released/test_files.py",
    ),
    "a rank that only lost its peer is blamed": Mutation(
        CORE + "_process/first_cause.py", "not failure.secondary", "True", "core/test_supervisor.py"
    ),
    "only an output's hook starts an average": Mutation(
        CORE + "_ddp/averager.py", "self._versions.get(id(parameter))", "None", *PATTERNS
    ),
    "autograd.grad() starts an average": Mutation(
        CORE + "_ddp/outputs.py", "if is_whole_pass()", "if True", *PATTERNS
    ),
    "ranks compare only the size of their gradients": Mutation(
        CORE + "_backends/base.py",
        "({op}) of {describe(tensor, contents)}",
        "({op}) of {describe(tensor)}",
        *PATTERNS,
    ),
    "a nested backward pass is averaged by itself": Mutation(
        CORE + "_autograd.py", "later and is_whole_pass()", "False", *PATTERNS
    ),
    "an input is overwritten before it is sent": Mutation(
        CORE + "_backends/aliasing.py",
        "tensor.detach().clone()",
        "tensor",
        "core/test_like_gloo.py",
        "share_memory",
    ),
    "NCCL is destroyed after a failure": Mutation(
        CORE + "_backends/nccl.py",
        "self._failure or self.monitor.cause_of_leaving",
        "False",
        "core/test_waits.py",
        "leaves_nccl",
    ),
    "NCCL guesses its GPU": Mutation(
        CORE + "_backends/nccl.py",
        'self._library == "nccl"',
        "False",
        "core/test_waits.py",
        "is_bound",
    ),
    "a pause counts towards the timeout": Mutation(
        CORE + "_rendezvous/deadline.py",
        "min(gap, _LONGEST_GAP + blocked)",
        "gap",
        "core/test_waits.py",
        "paused",
    ),
    "a socket is closed with unread data": Mutation(
        CORE + "_rendezvous/connections.py",
        "self.read(_LINGER / 4)",
        "break",
        "core/test_resets.py",
    ),
    "a rank speaks before it has read": Mutation(
        CORE + "_rendezvous/connections.py", "self.read(0)", "pass", "core/test_resets.py"
    ),
    "NCCL is reported to code that would use its API": Mutation(
        CORE + "_intercept/availability.py",
        "statement.chooses_gloo or statement.file_uses_nccl_api",
        "statement.chooses_gloo",
        "commands/test_serving.py",
        "nccl_is_reported",
    ),
    "several ranks each get a group of one": Mutation(
        CORE + "_intercept/one_process/groups.py",
        "world_size > 1",
        "False",
        "commands/test_one_process.py",
        "several_ranks",
    ),
    "an old-stack config is opted in": Mutation(
        RLLIB + "_settings.py",
        "is_serving() and config.enable_rl_module_and_learner",
        "is_serving()",
        "rllib/test_unedited.py",
        "only_new_stack",
    ),
    "a death goes unseen while Gloo starts": Mutation(
        CORE + "_rendezvous/monitor.py",
        "self.check()\n                # Later",
        "# Later",
        "soak",
    ),
}


def is_caught(mutation):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for folder in (*SOURCE_ROOTS, "tests"):
            shutil.copytree(ROOT / folder, copy / folder)
        shutil.copy(ROOT / "pyproject.toml", copy)
        path = copy / mutation.file
        path.write_text(path.read_text("utf-8").replace(mutation.right, mutation.wrong), "utf-8")
        roots = os.pathsep.join(str(copy / root) for root in SOURCE_ROOTS)
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-xq",
                f"tests/{mutation.tests}",
                "-k",
                mutation.keywords,
            ],
            cwd=copy,
            env={**os.environ, "PYTHONPATH": roots},
            capture_output=True,
            text=True,
        )
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    return done.returncode == TESTS_FAILED and failed and failed[0].split()[1]


if __name__ == "__main__":
    missed = 0
    for name, mutation in MUTATIONS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            missed += not (test := is_caught(mutation))
            print(f"{name}: {f'caught by {test}' if test else 'MISSED'}", flush=True)
    sys.exit(bool(missed))
