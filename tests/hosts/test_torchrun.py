"""`anyreduce run torchrun` on two hosts, with a script that asks for NCCL."""

import pytest
import torch

from tests.core.intercept.test_serving import NCCL, SCRIPTS, assert_as_one_process
from tests.support.hosts import NAMES
from tests.support.machines import Host

pytestmark = pytest.mark.xdist_group("hosts")

STATIC = "--node_rank={node} --master_addr={first} --master_port={port}"
C10D = "--rdzv-backend=c10d --rdzv-id=1 --rdzv-endpoint={first}:{port}"


@pytest.mark.parametrize(
    "options", [STATIC, pytest.param(C10D, marks=pytest.mark.exhaustive)], ids=["static", "c10d"]
)
def test_two_nodes_match_one_process(hosts, options):
    with hosts.jobs(host=Host(1, nccl="absent")) as jobs:
        for node, job in enumerate(jobs):
            line = options.format(node=node, first=NAMES[0], port=job.port).split()
            torchrun = "python", "-m", "torch.distributed.run", "--nnodes=2", *line
            job.start("-m", "anyreduce", "run", *torchrun, SCRIPTS / "plain_ddp.py", NCCL)
        for job in jobs:
            job.results(0)
        ranks = [torch.load(path) for job in jobs for path in job.folder.glob("rank-*.pt")]
        output = "".join(job.output() for job in jobs)
    assert_as_one_process(ranks, devices=("cuda:0", "cuda:0"))
    assert output.count('init_process_group("nccl") is served by gloo') == 1
