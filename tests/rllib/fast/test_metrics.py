"""Whatever is logged, and whenever it is read, the fast logger shows what stock's does."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray import cloudpickle
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from anyreduce._versions import RAY
from anyreduce_rllib._fast.metrics import log_later, speed_up
from anyreduce_rllib._fast.paths import paths_of

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.old_releases,
    pytest.mark.skipif(not RAY.is_at_least("2.45"), reason="older Rays keep stock's logger"),
]

KINDS = {
    "mean": {},
    ("a", "sum"): {"reduce": "sum"},
    ("a", "recent sum"): {"reduce": "sum", "window": 2},
    ("a", "max"): {"reduce": "max"},
    ("b", "last"): {"window": 1},
    ("b", "recent"): {"window": 3},
}
VALUES = st.integers(-9, 9) | st.sampled_from([0.5, math.nan, np.float32(2)])
CALLS = st.tuples(
    st.sampled_from(["log"] * 4 + ["later"] * 2 + ["peek", "reduce", "reset"]),
    st.sampled_from(list(KINDS)),
    VALUES,
)


def fast():
    speed_up(paths_of(fast), metrics := MetricsLogger())
    assert type(metrics) is not MetricsLogger
    return metrics


def readings(metrics, calls):
    for call, key, value in calls:
        log = functools.partial(metrics.log_value, key, value, **KINDS[key])
        if call == "later":
            log_later(metrics, (key,), log)
        elif call == "peek":
            yield metrics.peek(key, default=0)
        else:
            {"log": log, "reduce": metrics.reduce, "reset": metrics.reset}[call]()
    yield from (metrics.peek(key, default=0) for key in KINDS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(st.lists(CALLS, max_size=40))
def test_every_reading_is_stocks(calls):
    found, expected = (list(readings(each, calls)) for each in (fast(), MetricsLogger()))
    np.testing.assert_equal(found, expected)


def test_a_metric_that_is_overwritten_unread_is_not_computed():
    metrics, computed = fast(), []

    def log(value):
        computed.append(value)
        metrics.log_value("loss", torch.tensor(value), window=1)

    for value in (1.0, 2.0, 3.0, 4.0):
        log_later(metrics, ("loss",), functools.partial(log, value))
    assert (float(metrics.peek("loss")), computed) == (4, [1, 4])


def test_its_pickle_is_whole_and_opens_without_us():
    metrics = fast()
    for _ in range(3):
        metrics.log_value("steps", 2, reduce="sum")
    assert b"anyreduce" not in (stored := cloudpickle.dumps(metrics))
    assert pickle.loads(stored).peek("steps") == 6
