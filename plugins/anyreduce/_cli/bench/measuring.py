"""Starts the ranks once, and has them open a group for each setting in turn."""

import contextlib
import dataclasses
import functools
import logging
import statistics
import sys
from collections.abc import Callable, Iterator
from time import perf_counter

import torch

from anyreduce._backends.registry import BACKENDS
from anyreduce._cli.bench.results import Model, Results, Setting, Timing, with_bandwidth
from anyreduce._cli.bench.splitting import measure_split
from anyreduce._cli.bench.workloads import (
    AllReduceWorkload,
    StepWorkload,
    Training,
    across_ranks,
    wrap_without_overlap,
)
from anyreduce._cli.output import show_progress
from anyreduce._devices.discovery import this_machine
from anyreduce._devices.placement import parse_device, resolve
from anyreduce._errors import AnyReduceError, BackendError, OptionError
from anyreduce._group import Group
from anyreduce._init.api import init
from anyreduce._launch.api import launch
from anyreduce._log import log
from anyreduce._plan import uses_torch_distributed
from anyreduce._rendezvous.environment import usable_cores

SIZES = (4 << 10, 64 << 10, 1 << 20, 25 << 20)
SMALL, SMALL_SHARE = (64, 256, 256, 8), 128
_LARGE, _LARGE_SHARES = (2048,) * 3, [32 << power for power in range(9)]
# The large model's batch grows until a rank's step takes this long, as a real job's would.
_LARGE_SECONDS = 0.04
# Enough rounds for a median, and more where they are cheap.
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_EACH = 3, 25, 0.25
_TIMEOUT = 120.0


def measure(ranks: int | None, device: str) -> Results:
    """Time every setting. By default there is a rank for each GPU, and at least two."""
    device, machine = parse_device(device), this_machine()
    if ranks == 1:
        raise OptionError("-n=1 leaves nothing to compare one device with. Use 2 or more.")
    kind = resolve(device, machine).type
    if ranks is None:
        gpus = {"cuda": machine.gpu_count, "xpu": machine.xpu_count}.get(kind, 0)
        ranks = 2 if ":" in device else max(gpus, 2)
    show_progress(f"Starting {ranks} ranks")
    with contextlib.redirect_stdout(sys.stderr):  # NCCL and Gloo print, and stdout may be JSON.
        results = launch(_measure_as_a_rank, ranks, args=(device,))[0]
    if kind != "cuda" or len(set(results.devices)) < ranks:
        return results
    show_progress("Timing split()")
    split = measure_split(results.devices, results.models[-1].batch)
    return dataclasses.replace(results, split=split)


def _measure_as_a_rank(device: str) -> Results:
    log.setLevel(logging.WARNING)  # Or each group would log its plan.
    with init(device=device, timeout=_TIMEOUT) as group:
        auto, say = group.plan, show_progress if group.rank == 0 else lambda _: None
        say("Timing one device")
        trainings = {
            "small": Training(SMALL, SMALL_SHARE * group.world_size, group.device),
            "large": Training(_LARGE, _large_share(group) * group.world_size, group.device),
        }
        models = [
            _without_collectives(name, training, group) for name, training in trainings.items()
        ]

    settings = []
    candidates = [(spec.name, each) for spec in BACKENDS.values() for each in spec.reductions]
    for number, (backend, reduction) in enumerate(candidates, start=1):
        is_auto = (backend, reduction) == (auto.backend, auto.reduction)
        setting = Setting(backend, reduction, is_auto)
        say(f"Timing {setting.name} ({number} of {len(candidates)})")
        try:
            with init(backend, device, reduction.replace("native", "auto"), _TIMEOUT) as group:
                settings.append(_measured(setting, trainings, group))
        except AnyReduceError as error:
            reason = error._reason if isinstance(error, BackendError) else ""
            cause = (reason or str(error)).splitlines()[0]
            settings.append(dataclasses.replace(setting, failure=cause))
    devices, names = [rank.device for rank in auto.ranks], [rank.gpu_name for rank in auto.ranks]
    return Results(devices, names, models, settings)


def _measured(setting: Setting, trainings: dict[str, Training], group: Group) -> Setting:
    all_reduces = [
        with_bandwidth(size, _time_sums(size, group), group.world_size) for size in SIZES
    ]
    steps = {
        name: _repeat(StepWorkload(training, group, group.wrap).time, group)
        for name, training in trainings.items()
    }
    serial = None
    if uses_torch_distributed(group.plan):
        wrap = functools.partial(wrap_without_overlap, group)
        serial = _repeat(StepWorkload(trainings["large"], group, wrap).time, group)
    return dataclasses.replace(
        setting, all_reduces=all_reduces, steps=steps, step_without_overlap=serial
    )


def _time_sums(size: int, group: Group) -> Timing:
    sums = AllReduceWorkload(size, group)
    return _repeat(lambda: sums.time(group.all_reduce), group)


def _without_collectives(name: str, training: Training, group: Group) -> Model:
    with _threads_of_all_ranks(group):
        time = StepWorkload(training).time if group.rank == 0 else lambda: Timing(0.0)
        alone = _repeat(time, group).seconds
    apart = _repeat(StepWorkload(training, group).time, group).seconds
    return Model(name, training.parameters, len(training.inputs), alone, apart)


@contextlib.contextmanager
def _threads_of_all_ranks(group: Group) -> Iterator[None]:
    """Use the threads of all ranks, as one process on its own would."""
    own = torch.get_num_threads()
    if group.device.type == "cpu":
        torch.set_num_threads(max(min(own * group.world_size, usable_cores()), own))
    try:
        yield
    finally:
        torch.set_num_threads(own)


def _large_share(group: Group) -> int:
    for share in _LARGE_SHARES:
        steps = StepWorkload(Training(_LARGE, share, group.device))
        if min(across_ranks(steps.time(), group).seconds for _ in range(2)) >= _LARGE_SECONDS:
            break
    return share


def _repeat(time: Callable[[], Timing], group: Group) -> Timing:
    """Time several rounds. All ranks stop together, since they go by the slowest one's clock."""
    timings = [across_ranks(time(), group)]
    started = perf_counter()
    while len(timings) <= _MOST_ROUNDS:
        timings.append(across_ranks(time(), group))
        elapsed = across_ranks(Timing(perf_counter() - started), group).seconds
        if len(timings) > _FEWEST_ROUNDS and elapsed > _SECONDS_EACH:
            break
    seconds = statistics.median(each.seconds for each in timings[1:])  # The first round warms up.
    return Timing(seconds, sum(each.wrong_values for each in timings))
