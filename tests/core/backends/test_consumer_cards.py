"""Training is right where direct copies between cards corrupt, and where little can be pinned."""

import pytest

import anyreduce
from tests.core.intercept.scripts import regression
from tests.core.intercept.test_serving import assert_as_one_process
from tests.support.machines import Host, weights
from tests.support.processes import Job

pytestmark = pytest.mark.exhaustive


def train(reduction):
    with anyreduce.init(device="cuda", reduction=reduction) as group:
        model = group.wrap(regression.make_model(group.rank).to(group.device))
        regression.train(model, regression.samples()[group.rank :: 2].to(group.device))
        return {"device": str(group.device), "weights": weights(model)}


@pytest.mark.parametrize(("reduction", "pins"), [("cpu", True), ("first_gpu", False)])
def test_shm_needs_neither(reduction, pins):
    faults = {"peer_copies": "corrupt", "pinned_limit": "16MiB", "memory": "256MiB,512MiB"}
    with Job(train, reduction, host=Host(2, nccl="absent", cards="unlike", **faults)) as job:
        job.start_ranks(2)
        assert_as_one_process(job.results(2))
        assert ("cannot pin shared memory" not in job.output()) == pins
