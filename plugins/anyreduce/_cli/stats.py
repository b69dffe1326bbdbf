"""The last lines of `anyreduce run --stats`."""

from collections.abc import Sequence

from anyreduce._stats import RankStats

# How much more of its time every other rank must wait, for one to be named.
_CLEAR_LEAD = 0.1
_NOTHING = (
    "anyreduce: no stats, since no collective went over shm or our gloo backend. One rank makes "
    "none, and where NCCL or stock Gloo serves a job, torch.profiler shows its calls."
)


def render(ranks: Sequence[RankStats]) -> str:
    if not ranks:
        return _NOTHING
    lines = [
        f"{_name(each)}: {each.transferring / each.elapsed:.0%} on transfers and "
        f"{_waiting(each):.0%} waiting for others, in {each.elapsed:.1f} s and "
        f"{each.calls:,} call{'s' * (each.calls != 1)}"
        for each in ranks
    ]
    slowest, *others = sorted(ranks, key=_waiting)
    is_one_job = len({each.rank for each in ranks}) == len(ranks)
    if others and is_one_job and (lead := _waiting(others[0]) - _waiting(slowest)) >= _CLEAR_LEAD:
        lines.append(f"{_name(slowest)} holds the others back, for {lead:.0%} of the time")
    return "\n".join(f"anyreduce: {line}." for line in lines)


def _name(stats: RankStats) -> str:
    return f"rank {stats.rank} ({stats.device})"


def _waiting(stats: RankStats) -> float:
    return stats.waiting / stats.elapsed
