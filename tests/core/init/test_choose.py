import dataclasses
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyreduce
from anyreduce._backends.registry import BACKENDS
from anyreduce._facts import RankFacts
from anyreduce._init.api import init_single_rank
from anyreduce._init.choose import choose
from anyreduce._options import Options

PREFERENCE = tuple(BACKENDS)
FULL = ("distributed", "nccl", "gloo")


def rank(gpu=None, host="a", built_with=FULL):
    device = "cpu" if gpu is None else "cuda:0"
    physical = None if gpu is None else str(gpu)
    return RankFacts(host, device, physical, "card", host_id=host, built_with=built_with)


@pytest.mark.parametrize(
    ("ranks", "failures", "backend", "reasons"),
    [
        ([rank(0), rank(1)], {}, "nccl", []),
        ([rank(0), rank(0, "b")], {}, "nccl", []),
        ([rank(0), rank(1)], {"nccl": "it hung"}, "shm", ["it hung"]),
        ([rank(0), rank(1), rank(0)], {}, "shm", ["rank 0 and rank 2 share a GPU"]),
        ([rank(0), rank()], {}, "shm", ["rank 1 is on cpu"]),
        ([rank(0), rank(1, built_with=FULL[::2])], {}, "shm", ["without NCCL on rank 1"]),
        ([rank(), rank(host="b")], {}, "gloo", ["on cpu", "different hosts"]),
        ([rank()] * 17, {}, "gloo", ["on cpu", "at most 16 ranks"]),
    ],
)
def test_what_auto_picks(ranks, failures, backend, reasons):
    plan = choose(Options(), ranks, failures)
    assert plan.backend == backend
    for reason, said in zip(reasons, plan.passed_over.values(), strict=True):
        assert reason in said
        assert said in str(plan)


@pytest.mark.parametrize("options", [Options(), Options("nccl"), Options(reduction="first_gpu")])
def test_one_rank_gets_no_backend(options):
    plan = init_single_rank(options, rank(built_with=())).plan
    assert (plan.backend, plan.reduction, plan.passed_over) == ("none", "none", {})


def test_a_named_reduction_rules_out_nccl():
    plan = choose(Options(reduction="cpu"), [rank(0), rank(1)], {})
    assert (plan.backend, plan.reduction) == ("shm", "cpu")
    assert plan.passed_over == {"nccl": 'NCCL cannot do reduction="cpu"'}
    assert "is on cpu" in choose(Options(reduction="cpu"), [rank()] * 2, {}).passed_over["nccl"]


TWO_HOSTS = [rank(), rank(host="b"), rank()]


@pytest.mark.parametrize(
    ("asked", "ranks", "backend", "reduction"),
    [
        ("auto", [rank(0), rank(0)], "shm", "first_gpu"),
        ("auto", [rank(0), rank(1), rank(0)], "shm", "sharded"),
        ("auto", [rank(0), rank()], "shm", "cpu"),
        ("auto", TWO_HOSTS, "gloo", "hierarchical"),
        ("auto", TWO_HOSTS[:2], "gloo", "cpu"),
        ("auto", [*[rank()] * 17, rank(host="b")], "gloo", "cpu"),
        ("cpu", TWO_HOSTS, "gloo", "cpu"),
        ("hierarchical", [rank(0), rank(1)], "shm", "hierarchical"),
    ],
)
def test_which_reduction(asked, ranks, backend, reduction):
    plan = choose(Options(reduction=asked), ranks, {})
    assert (plan.backend, plan.reduction) == (backend, reduction)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        (Options(reduction="sharded"), TWO_HOSTS),
        (Options("gloo", "first_gpu"), [rank(0), rank(1)]),
        (Options("gloo", "hierarchical"), [rank(0), rank(1)]),
    ],
)
def test_a_reduction_that_cannot_be_made_is_refused(options, ranks):
    with pytest.raises(anyreduce.BackendError, match=f'cannot do reduction="{options.reduction}"'):
        choose(options, ranks, {})


def test_when_nothing_works_every_reason_is_given():
    with pytest.raises(anyreduce.BackendError, match=r"(?s)not nccl.*not shm.*not gloo: it broke"):
        choose(Options(), [rank(), rank(host="b")], {"gloo": "it broke"})


any_rank = st.builds(
    rank, st.none() | st.integers(0, 3), st.sampled_from("ab"), st.sampled_from([(), FULL])
)


@given(
    st.lists(any_rank, min_size=2, max_size=4),
    st.sampled_from(["auto", "none", *BACKENDS]),
    st.dictionaries(st.sampled_from(PREFERENCE), st.just("it failed")),
)
def test_only_auto_falls_back_and_facts_survive_json(ranks, asked, failures):
    def outcome(ranks):
        try:
            return choose(Options(asked), ranks, failures)
        except anyreduce.BackendError as error:
            return str(error)

    plan = outcome(ranks)
    as_json = json.dumps([dataclasses.asdict(facts) for facts in ranks])
    assert outcome(msgspec.json.decode(as_json, type=list[RankFacts])) == plan
    if isinstance(plan, anyreduce.Plan):
        assert plan.backend not in (*failures, "none")
        assert asked in ("auto", plan.backend)
        skipped = PREFERENCE[: PREFERENCE.index(plan.backend)] if asked == "auto" else ()
        assert tuple(plan.passed_over) == skipped
    one_host, gloo = len({each.host for each in ranks}) == 1, all(each.built_with for each in ranks)
    gpus = {(each.host, each.physical_gpu) for each in ranks if each.physical_gpu}
    possible = {"nccl": gloo and len(gpus) == len(ranks), "shm": one_host, "gloo": gloo}
    working = [name for name in possible if possible[name] and name not in failures]
    best = next((name for name in working if asked in ("auto", name)), None)
    assert getattr(plan, "backend", None) == best
