"""`anyreduce run --stats`: where each rank's time went."""

import re

import pytest
import torch
import torch.distributed as dist

from anyreduce._cli.run import render_stats
from anyreduce._process.job import RankStats
from tests.support.machines import Host
from tests.support.processes import Job, run_command


def train_with_one_slow_gpu():
    """Both hosts run ahead. It is the GPU of rank 1 that is late."""
    dist.init_process_group("nccl")
    gpu = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(600, 600).to(gpu))
    for _ in range(10):
        if dist.get_rank() == 1:
            torch.cuda._sleep(200_000_000)
        model(torch.ones(600, device=gpu)).sum().backward()
    dist.barrier(dist.new_group())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("host", "backend"),
    [
        (Host(1), "shm"),
        pytest.param(Host(2, gloo="working"), "gloo", marks=pytest.mark.exhaustive),
    ],
    ids=["one_card", "two_cards"],
)
def test_the_gpu_that_holds_the_others_back_is_named(host, backend):
    with Job(train_with_one_slow_gpu, host=host, env={"ANYREDUCE_BACKEND": backend}) as job:
        job.start(launcher=["-m", "anyreduce", "run", "--stats", "-n2"])
        job.results(2)
        *ranks, verdict = job.output().splitlines()[-3:]
    shares = r"anyreduce: rank \d \(GPU \d, .+\): \d+% on transfers and (\d+)% waiting for others"
    fast, slow = (int(re.match(shares, line)[1]) for line in ranks)
    assert fast > slow
    assert re.match(
        rf"anyreduce: rank 1 \(GPU {host.gpus - 1}, .+\) holds the others back", verdict
    )


def test_a_job_that_made_no_collective_says_so():
    code, _, output = run_command("run", "--stats", "-m", "this")
    assert code == 0
    assert output.startswith("anyreduce: no stats, since no collective went over shm")


def waiting(*seconds, ranks=range(9)):
    return render_stats(
        [RankStats(r, "cpu", 1200, 10, 0.5, s) for r, s in zip(ranks, seconds, strict=False)]
    )


def test_a_rank_is_named_only_if_all_others_wait_clearly_longer():
    assert waiting(3, 0.1, 4).splitlines()[1::2] == [
        "anyreduce: rank 1 (cpu): 5% on transfers and 1% waiting for others, in 10.0 s and "
        "1,200 calls.",
        "anyreduce: rank 1 (cpu) holds the others back, for 29% of the time.",
    ]
    unclear = [waiting(0.5, 0.1), waiting(3, 0.1, 0.2), waiting(3), waiting(3, 0, ranks=[0, 0])]
    assert [text for text in unclear if "holds" in text] == []
