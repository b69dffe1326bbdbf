import contextlib
import ctypes
import logging
import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist

import anyreduce
from anyreduce._backends.interface import BackendContext
from anyreduce._backends.nccl import Nccl
from anyreduce._backends.registry import NCCL
from anyreduce._backends.shm.pinning import PinnedMemory
from anyreduce._devices.masks import Mask
from anyreduce._devices.placement import facts_of
from anyreduce._init.probe.runner import run_probe
from anyreduce._rendezvous.config import RendezvousConfig
from anyreduce._rendezvous.rendezvous import join_rendezvous
from tests.core.backends import test_conformance
from tests.core.ddp import test_wrap
from tests.core.intercept.scripts import regression
from tests.gpu.cards import each_backend, each_placement
from tests.soak.endurance import SETTINGS
from tests.support.machines import SIMGPU, Host, weights
from tests.support.processes import Job, run, run_ranks

pytestmark = pytest.mark.gpu

CARD, WITH_NCCL = Host(1), Host(1, nccl="working")
ELEMENTS = 10_000_001  # Three times through the buffer.
BUSY_CYCLES = 20_000_000  # About 10 ms.


def race_the_gpu(group):
    """The host runs ahead of a busy stream, and reads nothing back until the end."""
    ranks, checks = group.world_size, []
    for turn in range(12):
        with torch.cuda.stream(torch.cuda.Stream() if turn % 3 else None):
            tensor = torch.zeros(ELEMENTS if turn % 4 else 7, device=group.device)
            if turn % ranks == group.rank:
                torch.cuda._sleep(BUSY_CYCLES)
            tensor += turn + group.rank
            copy = tensor.clone()
            gathered = group.all_gather(tensor)
            group.all_reduce(tensor)
            torch.cuda._sleep(BUSY_CYCLES * group.rank)
            group.broadcast(copy, src=0)
            expected = torch.arange(ranks, device=group.device) + turn
            checks += [tensor == expected.sum(), copy == turn, gathered == expected[:, None]]
    torch.cuda.synchronize()
    return sum(int((~check).sum()) for check in checks)


def race_in_each_setting(settings):
    wrong = {}
    for backend, reduction in settings:
        with anyreduce.init(backend, "auto", reduction, timeout=60) as group:
            wrong[backend, reduction] = race_the_gpu(group)
    return wrong


@pytest.mark.parametrize(
    ("host", "ranks", "settings"),
    [
        pytest.param(CARD, 2, SETTINGS, id="one_card-2"),
        pytest.param(CARD, 3, SETTINGS, id="one_card-3"),
        pytest.param(Host(2), 2, SETTINGS, id="two_cards"),
        pytest.param(Host(2, nccl="working"), 2, [("nccl", "auto")], id="two_cards-nccl"),
    ],
)
def test_no_copy_overtakes_a_busy_stream(host, ranks, settings):
    wrong = run_ranks(race_in_each_setting, ranks, settings, host=host)
    assert wrong == [dict.fromkeys(settings, 0)] * ranks


@pytest.mark.parametrize(
    ("backend", "reductions"),
    [("shm", test_conformance.NAMED), ("gloo", ["auto"])],
    ids=["shm", "gloo"],
)
def test_two_cards_conform(backend, reductions):
    test_conformance.assert_conforms(backend, 2, Host(2), "cuda", reductions)


def pin_what_is_pinned_already():
    logging.basicConfig(stream=sys.stdout)
    memory, ones = torch.zeros(1 << 20, dtype=torch.uint8), torch.ones(2, device="cuda")
    first, second = PinnedMemory(memory), PinnedMemory(memory)
    return first.allows_async(ones), second.allows_async(ones), (ones + 1).tolist()


def test_a_refusal_to_pin_leaves_no_error_for_the_next_kernel():
    with Job(pin_what_is_pinned_already, host=CARD) as job:
        job.start()
        assert job.results(1) == [(True, False, [2, 2])]
        assert "cannot pin shared memory" in job.output()


def conform_over_nccl():
    facts = facts_of(device := torch.device("cuda:0"))
    with join_rendezvous(RendezvousConfig.listening(1, "127.0.0.1"), 60) as rendezvous:
        nccl = Nccl(BackendContext(rendezvous, device, "native", dist.HashStore()))
    plan = anyreduce.Plan("nccl", "native", (facts,))
    with anyreduce.Group(plan, nccl, contextlib.ExitStack()) as group:
        over_nccl = [check(group) for check in test_conformance.CHECKS]
    with anyreduce.init(device=device) as group:
        return over_nccl, [check(group) for check in test_conformance.CHECKS]


def test_nccl_takes_every_dtype_and_op_as_we_hand_it_over():
    over_nccl, with_no_backend = run(conform_over_nccl, host=WITH_NCCL)
    assert over_nccl == with_no_backend


def probe_nccl_on_one_card():
    return run_probe(NCCL, [facts_of(torch.device("cuda:0"))] * 2, 60)


def test_the_probe_reports_an_error_of_the_real_nccl():
    result = run(probe_nccl_on_one_card, host=WITH_NCCL)
    assert result.conclusive
    assert "Duplicate GPU detected" in result.failure


@each_backend
def test_ddp_matches_one_process(host, device, backend):
    ranks = 2 if backend == "nccl" else test_wrap.RANKS  # NCCL takes a card for each.
    results = run_ranks(test_wrap.train_every_way, ranks, backend, host=host)
    assert all(torch.equal(trained, results[0]) for trained in results)


def train_as_a_script_that_asks_for_nccl():
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(regression.make_model(rank).cuda())
    regression.train(model, regression.samples()[rank::2].cuda())
    return weights(model)


def test_run_serves_a_script_whose_ranks_share_the_card():
    regression.train(alone := regression.make_model(0), regression.samples())
    with Job(train_as_a_script_that_asks_for_nccl, host=WITH_NCCL) as job:
        job.start(launcher=["-m", "anyreduce", "run", "-n2"])
        torch.testing.assert_close(job.results(2), [weights(alone)] * 2, rtol=0, atol=1e-12)
        assert "is served by shm: rank 0 and rank 1 share a GPU" in job.output()


@each_placement
def test_the_card_behaves_as_simgpu_does(host, device):
    with Job(host=host) as job:
        job.start("-m", "pytest", "-p", "no:cacheprovider", SIMGPU.with_name("test_like_cuda.py"))
        job.wait()
        assert job.processes[0].returncode == 0


def count_as_the_driver_does(mask):
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
    driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def count_under_each(masks):
    with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=1) as pool:
        return pool.map(count_as_the_driver_does, masks, chunksize=1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.skipif("SIMGPU_LIBRARY" in os.environ, reason="needs a real driver")
def test_masks_as_the_driver_reads_them():
    masks = ["0", " 0", "0 ", "+0", "-0", "00", "0,", ",0", "0 ,1", "0,0", "0,00", "0,-1,0"]
    masks += ["99,0", "0 1", "0;1", "0x", "0x1", "0.5", '"0"', "'0'", "all", "", "-1", "none"]
    expected = {mask: Mask("", mask).ids[:1].count("0") for mask in masks}
    # The driver stops at the missing GPU. torch sees the repeat, counts none, and so do we.
    expected |= {"0,99,0": 1, "0,99,99": 1}
    counts = run(count_under_each, list(expected), host=CARD)
    assert dict(zip(expected, counts, strict=True)) == expected
