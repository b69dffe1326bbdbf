"""Trainer(num_nodes=2), proved against stock Lightning in one process."""

import os
import time

import lightning as L
import pytest

import anyreduce
from anyreduce_lightning import AnyReduceStrategy
from tests.lightning.models import QUIET, Classifier, Data, assert_matches_one_process, train
from tests.support.hosts import INTERFACE, NAMES, pause, results, resume, wait_for_pause
from tests.support.machines import Host
from tests.support.processes import caught

pytestmark = pytest.mark.xdist_group("hosts")

HOSTS = (0, 0, 1, 1)
TWO_BY_TWO = {"num_nodes": 2, "devices": 2}
TIMEOUT = 3


def start_nodes(jobs):
    for node, job in enumerate(jobs):
        job.start(env={"NODE_RANK": node, "MASTER_ADDR": NAMES[0], "MASTER_PORT": job.port})


def name_the_outcome():
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    os.environ["RANK"] = str(2 * int(os.environ["NODE_RANK"]) + local_rank)


class Downloading(Data):
    """Ranks wait for a download with no timeout."""

    def prepare_data(self):
        pause("cut")
        self.finished = time.monotonic()


def train_and_lose_the_link():
    trained = train(accelerator="cpu", strategy="anyreduce", **TWO_BY_TWO)
    strategy, data = AnyReduceStrategy(timeout=TIMEOUT), Downloading()
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, **TWO_BY_TWO, **QUIET)
    error = caught(trainer.fit, Classifier(0), datamodule=data)
    waited = trainer.local_rank == 0 and time.monotonic() - data.finished
    pause("failed")
    name_the_outcome()
    return trained, error, waited


@pytest.fixture(scope="module")
def found(hosts):
    with hosts.jobs(train_and_lose_the_link) as jobs:
        start_nodes(jobs)
        wait_for_pause(jobs, 2, "cut")
        with hosts.cut():
            resume(jobs, "cut")
            wait_for_pause(jobs, 4, "failed")
            resume(jobs, "failed")
            return results(jobs, HOSTS)


def test_two_nodes_of_two_ranks_match_one_process(found):
    trained = [trained for trained, _, _ in found]
    assert_matches_one_process(trained)
    plan = trained[0]["plan"]
    assert [rank.host for rank in plan.ranks] == [NAMES[host] for host in HOSTS]
    assert (plan.backend, plan.reduction) == ("gloo", "hierarchical")


def test_a_cut_link_ends_even_the_wait_for_a_download(found):
    assert all(isinstance(error, anyreduce.CollectiveError) for _, error, _ in found)
    assert all("its host has stopped answering" in str(error) for _, error, _ in found)
    assert all(TIMEOUT < waited < TIMEOUT + 8 for _, _, waited in found[::2])


def train_on_two_nodes(**options):
    trained = train(**TWO_BY_TWO, **options)
    name_the_outcome()
    return trained


@pytest.mark.exhaustive
def test_gpus_whose_nccl_is_broken(hosts):
    host = Host(2, nccl="broken", gloo="crashes-on-gpu")
    env = {"GLOO_SOCKET_IFNAME": INTERFACE}  # For simgpu's NCCL, which is stock Gloo.
    with hosts.jobs(train_on_two_nodes, strategy="anyreduce", host=host, env=env) as jobs:
        start_nodes(jobs)
        trained = results(jobs, HOSTS)
    assert [rank["seen_on"] for rank in trained] == [{"GPU 0"}, {"GPU 1"}] * 2
    assert_matches_one_process(trained)
    assert "unhandled system error" in trained[0]["plan"].passed_over["nccl"]
    assert trained[0]["plan"].reduction == "hierarchical"


@pytest.mark.exhaustive
def test_torchrun(hosts):
    with hosts.jobs(train_on_two_nodes, accelerator="cpu", strategy="anyreduce") as jobs:
        for node, job in enumerate(jobs):
            shape = ["--nnodes=2", "--nproc-per-node=2", f"--node-rank={node}"]
            address = [f"--master-addr={NAMES[0]}", f"--master-port={job.port}"]
            launcher = ["-m", "torch.distributed.run", *shape, *address]
            job.start(launcher=launcher, env={"NODE_RANK": node})
        assert_matches_one_process(results(jobs, HOSTS))
