"""Formats bench's results as JSON, and as ASCII text."""

from collections.abc import Sequence

import msgspec
from tabulate import tabulate

from anyreduce._cli.bench.recommendation import Recommendation, SplitGain
from anyreduce._cli.bench.results import FORMAT, Results, Setting, has_reductions
from anyreduce._cli.output import fill, to_json
from anyreduce._log import count
from anyreduce._options import VARIABLES


def dump(results: Results, best: Recommendation | None) -> str:
    return to_json({"format": FORMAT, **msgspec.to_builtins(results), "verdict": best})


def render(results: Results, best: Recommendation | None) -> str:
    ranks = zip(results.devices, results.gpu_names, strict=True)
    lines = (f"rank {i}: {d}{f' ({name})' if name else ''}" for i, (d, name) in enumerate(ranks))
    sections = ["\n".join(lines)]
    if working := [setting for setting in results.settings if not setting.failure]:
        sections += [_all_reduces(working), _steps(results, working), *_overlap(results, working)]
    notes = [f"Not {each.name}: {each.failure}" for each in results.settings if each.failure]
    notes += (
        f"WRONG VALUES: {each.name} gave {each.wrong_values:,}. Do not train with it."
        for each in results.settings
        if each.wrong_values
    )
    if (split := results.split) and split.direct_copies_failure:
        notes.append(f"Not direct copies between GPUs: {split.direct_copies_failure}")
    if split and split.wrong_values:
        notes.append(f"WRONG VALUES: split() gave {split.wrong_values:,}. Do not train with it.")
    advice = _advice(results, best) if best else ["Nothing worked. Run `anyreduce doctor`."]
    sections += ("\n".join(map(fill, part)) for part in (notes, advice) if part)
    return "\n\n".join(sections)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.{0 if seconds >= 1e-5 else 1}f} us"
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"


def size(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"


def _all_reduces(settings: list[Setting]) -> str:
    rows = [
        (
            size(each.bytes),
            setting.name,
            duration(each.seconds),
            f"{each.bus_bytes_per_second / 1e9:.3f}",
            each.wrong_values,
        )
        for alike in zip(*(setting.all_reduces for setting in settings), strict=True)
        for setting, each in zip(settings, alike, strict=True)
    ]
    return _table(rows, "All-reduce", "Bus GB/s")


def _steps(results: Results, settings: list[Setting]) -> str:
    rows: list[tuple[object, ...]] = []
    for model in results.models:
        alone = model.seconds_on_one_device
        rows.append((model.name, "one device", duration(alone), "1.00", ""))
        for setting in settings:
            step = setting.steps[model.name]
            speed_up = f"{alone / step.seconds:.2f}"
            rows.append(
                (model.name, setting.name, duration(step.seconds), speed_up, step.wrong_values)
            )
    if split := results.split:
        alone = split.seconds_on_the_fastest_gpu
        rows.append(("deep", "fastest GPU", duration(alone), "1.00", ""))
        for chunks, step in split.steps.items():
            times = duration(step.seconds), f"{alone / step.seconds:.2f}"
            rows.append(("deep", f"split, chunks={chunks}", *times, step.wrong_values))
    legend = [
        f"{model.name}: an MLP of {model.parameters:,} parameters, on {model.batch:,} samples"
        for model in results.models
    ]
    legend += ["deep: the large model's size and batch, in 8 layers"] if split else []
    return "\n".join([_table(rows, "Training step", "Speed-up"), *legend])


def _overlap(results: Results, settings: list[Setting]) -> list[str]:
    model = results.models[-1]
    limit = model.seconds_without_communication
    rows = [
        (each.name, duration(step), duration(serial.seconds), f"{step / limit:.2f}")
        for each in settings
        if limit and (serial := each.step_without_overlap)
        for step in [each.steps[model.name].seconds]
    ]
    if not (rows and limit):
        return []
    headers = [f"Step of the {model.name} model", "With overlap", "Without", "Over the limit"]
    table = tabulate(rows, headers, disable_numparse=True, colalign=["left"] + ["right"] * 3)
    return [f"{table}\nlimit: {duration(limit)}, the same step with no communication"]


def _nccl_beside_shm(results: Results) -> list[str]:
    name, sound = results.models[-1].name, results.sound
    nccl, shm = (
        min((each.steps[name].seconds for each in sound if each.backend == backend), default=None)
        for backend in ("nccl", "shm")
    )
    if not (nccl and shm):
        return []
    return [f"The {name} model's step takes {duration(nccl)} over NCCL, {duration(shm)} over shm."]


def _table(rows: Sequence[Sequence[object]], work: str, rate: str) -> str:
    headers = [work, "Setting", "Time", rate, "Wrong values"]
    return tabulate(rows, headers, disable_numparse=True, colalign=["left"] * 2 + ["right"] * 3)


def _advice(results: Results, best: Recommendation) -> list[str]:
    ranks, devices = len(results.devices), len(set(results.devices))
    more = "A second GPU" if ranks == 2 else f"Using {ranks} GPUs"
    if devices < ranks:
        where = "the CPU" if results.devices[0] == "cpu" else count(devices, "GPU")
        more = f"Using {ranks} ranks on {where}"
    lines = [
        f"{more} {'helps' if gain.helps else 'does not help'} the {name} model: "
        f"{gain.speed_up:.2f} times the speed."
        for name, gain in best.gains.items()
    ]
    if devices == ranks:
        lines.append(
            f"For your own model, expect a gain only if a step on one GPU takes well over "
            f"{duration(best.break_even_seconds)} for each million parameters."
        )
    lines += _advice_on_split(best.split) if best.split else []
    return [*lines, *_nccl_beside_shm(results), _advice_on_options(best)]


def _advice_on_options(best: Recommendation) -> str:
    chosen = {"backend": best.backend}
    chosen |= {"reduction": best.reduction} if has_reductions(best.backend) else {}
    options = ", ".join(f'{name}="{value}"' for name, value in chosen.items())
    if best.auto_is_as_fast:
        return f"Fastest: {options}. The default is as fast, so set nothing."
    variables = (f"{name}={value}" for name, value in zip(VARIABLES, chosen.values(), strict=False))
    return f"Fastest: {options}. Set that. Under `anyreduce run`, set {' and '.join(variables)}."


def _advice_on_split(gain: SplitGain) -> list[str]:
    if not gain.helps:
        return ["split() adds the GPUs' memory here, but no speed."]
    against_ranks = "That beats" if gain.beats_ranks else "Use it if a model is too large for"
    return [
        f"split(model, chunks={gain.chunks}) has {gain.speed_up:.2f} times the speed of the "
        f"fastest GPU. {against_ranks} DDP."
    ]
