"""Works out from bench's results whether more devices help, and which setting is fastest."""

from dataclasses import dataclass

from anyreduce._cli.bench.results import Results, Setting, SplitSteps

# Closer than this, two times differ by noise.
MARGIN = 1.1


@dataclass(frozen=True)
class Gain:
    speed_up: float
    helps: bool


@dataclass(frozen=True)
class SplitGain:
    chunks: int
    speed_up: float
    helps: bool
    beats_ranks: bool


@dataclass(frozen=True)
class Recommendation:
    backend: str
    reduction: str
    auto_is_as_fast: bool
    gains: dict[str, Gain]  # By the model's name, with that backend and reduction.
    # What a step on one device must take, for each million parameters, for all devices to pay.
    break_even_seconds: float
    split: SplitGain | None = None


def recommend(results: Results) -> Recommendation | None:
    """Return the fastest setting and its gains, or None if none gave right answers."""
    if not (sound := results.sound):
        return None

    def step(setting: Setting) -> float:
        return setting.steps[results.models[-1].name].seconds

    def all_reduce(setting: Setting) -> float:
        return setting.all_reduces[-1].seconds

    # Steps come first, since NCCL overlaps with them. Being mostly arithmetic, they often tie.
    tied = [each for each in sound if step(each) <= MARGIN * min(map(step, sound))]
    best = min(tied, key=all_reduce)
    auto_is_as_fast = any(
        each.is_auto and all_reduce(each) <= MARGIN * all_reduce(best) for each in tied
    )
    gains = {}
    for model in results.models:
        speed_up = model.seconds_on_one_device / best.steps[model.name].seconds
        gains[model.name] = Gain(speed_up, speed_up > MARGIN)
    ranks = len(results.devices)
    for_a_million = all_reduce(best) / best.all_reduces[-1].bytes * 4e6
    break_even = for_a_million * ranks / (ranks - 1)
    split = _gain_of_split(results.split, step(best))
    return Recommendation(best.backend, best.reduction, auto_is_as_fast, gains, break_even, split)


def _gain_of_split(split: SplitSteps | None, seconds_of_ranks: float) -> SplitGain | None:
    if not split or split.wrong_values:
        return None
    chunks, step = min(split.steps.items(), key=lambda each: each[1].seconds)
    speed_up = split.seconds_on_the_fastest_gpu / step.seconds
    helps = speed_up > MARGIN
    beats_ranks = helps and MARGIN * step.seconds < seconds_of_ranks
    return SplitGain(int(chunks), speed_up, helps, beats_ranks)
