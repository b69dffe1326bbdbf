"""Three learners on a Ray cluster of two nodes, one on each host."""

import secrets
import tempfile

import pytest
import ray
import torch

from anyreduce_rllib import configure, plan_of
from tests.rllib.regression import Regression, batch, build
from tests.rllib.runs import assert_trained_as_one_model, look, on_each, small_ppo, train, update
from tests.support.hosts import ADDRESSES, NAMES
from tests.support.processes import wait_until

pytestmark = pytest.mark.exhaustive

CPUS = (2, 1)  # A learner takes one.
HEAD = f"{ADDRESSES[0]}:6379"


def start_node(job, host, folder):
    head = ["--head", "--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={folder}"]
    node = job.start(
        *("-m", "ray.scripts.scripts", "start", "--block", f"--num-cpus={CPUS[host]}"),
        *(f"--node-ip-address={ADDRESSES[host]}", f"--object-store-memory={100 << 20}"),
        *([f"--address={HEAD}"] if host else head),
        env={"PYTHONUNBUFFERED": 1},
    )
    wait_until(lambda: node.poll() is not None or "runtime started" in job.output(), timeout=120)
    assert node.poll() is None


def against_one_stock_learner():
    learners = build(configure(small_ppo(num_learners=3, learner_class=Regression)))
    stock = build(small_ppo(learner_class=Regression))
    stock.set_weights(learners.get_weights())
    for seed in range(3):
        update(learners, batch=batch(seed, rows=18))
        update(stock, batch=batch(seed, rows=18))
    found = plan_of(learners), on_each(learners, look), on_each(stock, look)[0]
    learners.shutdown()
    return found


def drive():
    ray.init(HEAD, _node_ip_address=ADDRESSES[0])
    try:
        return against_one_stock_learner(), train(configure(small_ppo(num_learners=3)))
    finally:
        ray.shutdown()


@pytest.fixture(scope="module")
def found(hosts):
    # Not tmp_path, which is too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory() as folder:
        env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 1, "RAY_TMPDIR": folder}
        env["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # `ray start` makes none of its own.
        with hosts.jobs(drive, env=env) as jobs:
            for host, job in enumerate(jobs):
                start_node(job, host, folder)
            jobs[0].wait([jobs[0].start()])
            return jobs[0].result()


def assert_spans_both_nodes(plan):
    assert sorted(rank.host for rank in plan.ranks) == [NAMES[0], NAMES[0], NAMES[1]]
    assert (plan.backend, plan.reduction) == ("gloo", "hierarchical")


def test_three_learners_match_one_stock_learner(found):
    plan, learners, stock = found[0]
    for learner in learners:
        torch.testing.assert_close(learner["weights"], stock["weights"], rtol=0, atol=1e-10)
    assert_spans_both_nodes(plan)


def test_ppo_trains_as_one_model(found):
    plan, before, after = found[1]
    assert_trained_as_one_model(before, after, ["cpu"] * 3)
    assert_spans_both_nodes(plan)
