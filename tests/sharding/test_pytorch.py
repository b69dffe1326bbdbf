"""FSDP and tensor parallelism fit, save, resume, and match one process."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import anyreduce
from tests.core.intercept.test_serving import WINDOWS_PC, train
from tests.sharding import plain
from tests.support.machines import CPU, Host
from tests.support.processes import Job, run_ranks, wait_until

FSDP2 = ["fsdp2-full", "fsdp2-sharded", "fsdp2-background"]
FSDP1 = ["fsdp1-full", "fsdp1-sharded", "fsdp1-background"]
# There, FSDP1's full state reads freed memory, also over stock Gloo.
ON_CPUS = ["tensor-parallel", *FSDP1[1:], *(FSDP2 if plain.FSDP2_RUNS_ON_CPUS else ())]


def assert_as_one_process(ranks, ways):
    expected = plain.one_process()
    for results in ranks:
        assert list(results) == list(ways)
        for way, (went_on, resumed) in results.items():
            close = {"rtol": 0, "atol": 0.05 if "bfloat16" in way else 1e-10, "msg": way}
            torch.testing.assert_close(went_on, expected, check_dtype=False, **close)
            torch.testing.assert_close(resumed, went_on, rtol=0, atol=0, msg=way)


def under_init(backend, ways):
    with anyreduce.init(backend, timeout=60) as group:
        return {way: plain.run(way, group.device) for way in ways}


@pytest.mark.parametrize(
    ("backend", "ranks", "host", "ways"),
    [
        pytest.param("shm", 2, Host(1), plain.WAYS, marks=pytest.mark.gpu, id="shm-one_card"),
        pytest.param("shm", 3, CPU, ON_CPUS, id="shm-cpu"),
        pytest.param("gloo", 2, Host(gloo="working"), ON_CPUS[-2:], id="gloo-cpu"),
        pytest.param(
            "gloo",
            2,
            Host(2, gloo="crashes-on-gpu"),
            plain.WAYS,
            marks=pytest.mark.exhaustive,
            id="gloo-gpus",
        ),
        pytest.param(
            "auto",
            2,
            Host(2),
            FSDP1[:2] + FSDP2[:2],  # NCCL's group has no Gloo for a save in the background.
            marks=[pytest.mark.gpu, pytest.mark.exhaustive],
            id="auto-two_cards",
        ),
    ],
)
def test_under_init(backend, ranks, host, ways):
    assert_as_one_process(run_ranks(under_init, ranks, backend, list(ways), host=host), ways)


def test_unedited():
    ranks, output = train("-n2", plain.__file__, *FSDP1, *FSDP2, host=WINDOWS_PC)
    assert len(ranks) == 2
    assert_as_one_process(ranks, FSDP1 + FSDP2)
    assert "is served by shm" in output


@pytest.mark.wine
@pytest.mark.skipif(sys.platform != "win32", reason="test_unedited covers other systems")
def test_unedited_on_the_windows_builds():
    ranks, output = train("-n2", plain.__file__, *FSDP2, host=CPU)
    assert len(ranks) == 2
    assert_as_one_process(ranks, FSDP2)
    assert "is served by shm" in output


def save_into(folder):
    os.chdir(folder)
    under_init("shm", ["fsdp1-sharded"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_sharded_checkpoint_opens_in_one_process_with_no_group(tmp_path):
    run_ranks(save_into, 2, tmp_path)
    model = plain.make_model(0)
    plain.train(model, plain.make_optimizer(model), plain.batches().chunk(2)[0])
    saved = {"model": plain.make_model(1).state_dict()}
    dcp.load(saved, checkpoint_id=tmp_path / "fsdp1-sharded")
    torch.testing.assert_close(saved["model"], model.state_dict(), rtol=0, atol=1e-10)


def lose_a_rank_during_a_save(backend):
    with anyreduce.init(backend, "cpu", timeout=300) as group:
        if group.rank == 1:
            group.barrier()
            os._exit(1)
        saving = dcp.async_save({"weights": torch.ones(2)}, checkpoint_id="saved")
        group.barrier()
        return str(saving.exception(timeout=30))


@pytest.mark.parametrize(("backend", "host"), [("shm", CPU), ("gloo", Host(gloo="working"))])
def test_a_save_in_the_background_ends_when_a_rank_is_lost(backend, host):
    with Job(lose_a_rank_during_a_save, backend, host=host) as job:
        job.start_ranks(2)
        job.wait()
        assert "Lost rank 1" in job.result(0)


def open_a_group_during_a_save():
    """Rank 0's save waits in the store for rank 1's, whose main thread waits there for rank 0's."""

    class Late(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            time.sleep(dist.get_rank())
            return super().create_local_plan()

    with anyreduce.init("gloo", "cpu", timeout=10) as group:
        saving = dcp.async_save({"weights": torch.ones(2)}, checkpoint_id="saved", planner=Late())
        time.sleep(0.5 * (1 - group.rank))
        dist.barrier(dist.new_group())
        return list(saving.result().state_dict_metadata)


def test_a_group_can_be_opened_during_a_save():
    found = run_ranks(open_a_group_during_a_save, 2, host=Host(gloo="working"))
    assert found == [["weights"]] * 2


class Busy(torch.nn.Linear):
    """Notes, as its forward pass begins, whether the GPU is still at the previous layer's."""

    def __init__(self, events, overlaps):
        super().__init__(4, 4)
        self.events, self.overlaps = events, overlaps

    def forward(self, x):
        self.overlaps.extend(not event.query() for event in self.events[-1:])
        torch.cuda._sleep(10**9)
        self.events.append(torch.cuda.current_stream().record_event())
        return super().forward(x)


def gather_during_the_forward_pass(shard):
    with anyreduce.init("shm", timeout=60) as group:
        events, overlaps = [], []
        layers = Busy(events, overlaps), torch.nn.Tanh(), Busy(events, overlaps)
        model = shard(torch.nn.Sequential(*layers), group.device)
        for _ in range(2):  # In its first pass, FSDP1 waits to compare the ranks' order of layers.
            events.clear()
            model(torch.ones(1, 4, device=group.device)).sum().backward()
        return overlaps[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("shard", [plain.fsdp1, plain.fsdp2])
def test_fsdp_gathers_a_layer_while_the_gpu_is_at_the_one_before(shard):
    assert run_ranks(gather_during_the_forward_pass, 2, shard, host=Host(1)) == [True] * 2


class Noting(torch.nn.Linear):
    """Leaves a file as its backward pass begins, which is after FSDP's prefetch for the next."""

    def forward(self, x):
        output = super().forward(x)
        output.register_hook(lambda _: Path(f"backward-{dist.get_rank()}").touch())
        return output + 0


def prefetch_while_the_other_rank_is_late():
    with anyreduce.init("shm", timeout=60) as group:
        layers = torch.nn.Linear(4, 4), torch.nn.Tanh(), Noting(4, 4)
        model = plain.fsdp2(torch.nn.Sequential(*layers), group.device)
        loss = model(torch.ones(1, 4, device=group.device)).sum()
        layers[2].unshard()  # So that the only all-gather before its backward pass is a prefetch.
        if group.rank == 1:
            wait_until(Path("backward-0").exists, 20)
        loss.backward()
        return layers[0].bias.grad.full_tensor().tolist()


@pytest.mark.gpu
def test_fsdp2s_backward_pass_goes_on_during_a_prefetch():
    first, second = run_ranks(prefetch_while_the_other_rank_is_late, 2, host=Host(1))
    assert first == second
