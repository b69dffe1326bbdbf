"""All-reduce and a training step on CPU ranks, against stock Gloo, Open MPI and the limit.

mpirun -n 2 --bind-to none python -m benchmarks.collectives    # needs mpi4py
anyreduce run -n 2 -m benchmarks.collectives                   # without Open MPI
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import anyreduce
from anyreduce._cli.bench.measuring import SMALL, SMALL_SHARE
from anyreduce._cli.bench.report import size
from anyreduce._cli.bench.results import Timing
from anyreduce._cli.bench.workloads import AllReduceWorkload, StepWorkload, Training
from anyreduce._rendezvous.environment import variables_for_ranks
from benchmarks.comparison import checked, interleave, require, show

SIZES = (4 << 10, 1 << 20, 25 << 20)
# Widths, and how many times the usual number of rounds.
MODELS = {"2x256 MLP": (SMALL, 5), "25M parameters": ((2048,) * 7, 1)}
TUNED: dict[str, Any] = {"gradient_as_bucket_view": True, "static_graph": True}

AllReduce = Callable[[Tensor], object]


def join_open_mpi() -> dict[str, AllReduce]:
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        return {}
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    os.environ.update(world.bcast(variables_for_ranks(world.size))[world.rank])
    return {"Open MPI": lambda tensor: world.Allreduce(MPI.IN_PLACE, tensor.numpy())}


def bare_copy_and_add(nbytes: int, group: anyreduce.Group) -> Callable[[], Timing]:
    """Every rank at once, on tensors of its own, in pieces that stay in the cache."""
    scratch = torch.empty(min(nbytes, 256 << 10) // 4)

    def double(tensor: Tensor) -> None:
        for piece in (tensor,) if tensor.nbytes == scratch.nbytes else tensor.split(len(scratch)):
            piece.add_(scratch.copy_(piece))

    sums = AllReduceWorkload(nbytes, group)
    return functools.partial(sums.time, double, growth=2.0**sums.calls)


def start_and_wait(tensor: Tensor) -> None:
    dist.all_reduce(tensor, async_op=True).wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", choices=["all-reduce", "step"])
    arguments = parser.parse_args()
    others = join_open_mpi()
    torch.set_num_threads(1)
    with anyreduce.init(backend="shm", device="cpu") as group:
        gloo = dist.new_group(backend="gloo")
        require(gloo.name() == "gloo", "the group to compare with is not Gloo's")
        others["anyreduce, async_op"] = start_and_wait
        others["Gloo"] = functools.partial(dist.all_reduce, group=gloo)

        def compare(title: str, entries: dict[str, Callable[[], Timing]], rounds: int) -> None:
            times = interleave(
                {name: checked(each, group) for name, each in entries.items()}, rounds
            )
            if group.rank == 0:
                show(title, times, against="anyreduce")

        for nbytes in SIZES if arguments.only != "step" else ():
            sums, reducers = (
                AllReduceWorkload(nbytes, group),
                {"anyreduce": group.all_reduce, **others},
            )
            entries: dict[str, Callable[[], Timing]] = {
                name: functools.partial(sums.time, each) for name, each in reducers.items()
            }
            entries["limit"] = bare_copy_and_add(nbytes, group)
            compare(f"all-reduce, {size(nbytes)}", entries, arguments.rounds)

        stock = functools.partial(DistributedDataParallel, process_group=gloo)
        wraps: dict[str, Callable[[nn.Module], nn.Module] | None] = {
            "anyreduce": group.wrap,
            "anyreduce, tuned": lambda model: group.wrap(model, **TUNED),
            "Gloo": stock,
            "Gloo, tuned": lambda model: stock(model, **TUNED),
            "limit": None,
        }
        for model, (widths, repeats) in MODELS.items() if arguments.only != "all-reduce" else ():
            training = Training(widths, SMALL_SHARE * group.world_size, group.device)
            entries = {
                name: StepWorkload(training, group, wrap).time for name, wrap in wraps.items()
            }
            compare(f"step, {model}", entries, arguments.rounds * repeats)


if __name__ == "__main__":
    main()
