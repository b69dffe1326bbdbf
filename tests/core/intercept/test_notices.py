"""Where anyreduce cannot help a job as it was started, it says what will."""

import copy
import functools
import logging

import pytest
import torch
from torch import nn

import anyreduce
from anyreduce._intercept import hooks
from anyreduce._versions import TORCH
from tests.core.intercept.scripts import regression
from tests.core.intercept.test_serving import SCRIPTS, WINDOWS_PC, assert_as_one_process, train
from tests.support.machines import CPU, Host, weights
from tests.support.processes import Job, run, run_ranks, serve


def listen():
    heard = []
    handler = logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("anyreduce").addHandler(handler)
    return heard


def train_in_one_process(served=True):
    heard = listen()
    if served:
        hooks.install()
    nn.DataParallel(regression.make_model(0).cuda(), device_ids=[0])
    assert heard == []
    for _ in range(2):
        model = nn.DataParallel(regression.make_model(0).cuda())
        regression.train(model, regression.samples().cuda())
    return {"weights": weights(model), "device": "cuda:0"}, heard


@pytest.mark.parametrize(
    "host",
    [
        pytest.param(Host(2), marks=pytest.mark.gpu),
        pytest.param(Host(2, distributed=False), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_data_parallel_is_told_once_what_would_help(host):
    trained, (line,) = run(train_in_one_process, host=host, cards_each=2)
    assert_as_one_process([trained], devices=("cuda:0",))
    assert "nn.DataParallel" in line
    assert "anyreduce.split(model)" in line
    assert ("anyreduce run -n 2" in line) == host.distributed


@pytest.mark.exhaustive
@pytest.mark.parametrize("nccl", ["working", "absent"])
def test_data_parallel_is_right_where_direct_copies_are_broken(nccl):
    options = {"host": Host(2, nccl=nccl, peer_copies="corrupt"), "cards_each": 2}
    trained, heard = run(train_in_one_process, **options)
    assert_as_one_process([trained], devices=("cuda:0",))
    assert "copies between the GPUs go through the host" in heard[1]
    stock, _ = run(train_in_one_process, False, **options)
    assert (stock["weights"] - trained["weights"]).abs().max() > 0.01


def train_across_gpus(way, served):
    if served:
        hooks.install()
    model = regression.make_model(0)
    if way == "device_map":
        import accelerate

        call = accelerate.dispatch_model(model, {"0": 0, "1": 0, "2": "cuda:1"})
    else:
        call = functools.partial(nn.parallel.data_parallel, model.cuda())
        call.parameters = model.parameters
    regression.train(call, regression.samples().cuda())
    return {"weights": weights(model), "device": "cuda:0"}


@pytest.mark.parametrize(
    "way",
    [
        pytest.param("function", marks=pytest.mark.exhaustive),
        pytest.param("device_map", marks=pytest.mark.hugging_face),
    ],
)
def test_other_ways_across_gpus_are_right_where_direct_copies_are_broken(way):
    options = {"host": Host(2, peer_copies="corrupt"), "cards_each": 2}
    served, stock = (run(train_across_gpus, way, each, **options) for each in (True, False))
    assert_as_one_process([served], devices=("cuda:0",))
    assert (stock["weights"] - served["weights"]).abs().max() > 0.01


def use_one_card_of_two():
    import simgpu

    hooks.install()
    model = nn.DataParallel(nn.Linear(4, 1).cuda())
    untouched = simgpu.counters()[1]["contexts"] == 0
    filling = torch.empty(torch.cuda.mem_get_info(1)[0], dtype=torch.uint8, device=1)
    return untouched, model(torch.ones(1, 4)).shape, filling.device.index


def test_data_parallel_needs_no_gpu_that_the_program_does_not_use():
    host = Host(2, memory="64MiB,2MiB")
    assert run(use_one_card_of_two, host=host, cards_each=2) == (True, (1, 1), 1)


@pytest.mark.hugging_face
def test_the_trainer_under_plain_python_is_sent_to_n_2():
    with Job(host=WINDOWS_PC, env={"HF_HUB_OFFLINE": 1}, cards_each=2) as job:
        process = job.start("-m", "anyreduce", "run", SCRIPTS / "with_trainer.py")
        job.wait()
        (line,) = (line for line in job.output().splitlines() if "anyreduce:" in line)
    assert "nn.DataParallel" in line
    assert "start it with `anyreduce run -n 2 SCRIPT`" in line
    assert process.returncode == 0


def start_fsdp(opening):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    heard, found = listen(), {}
    if opening == "served":
        serve()
        torch.distributed.init_process_group("nccl")
    device = torch.device("cuda") if opening == "served" else anyreduce.init().device
    mesh = init_device_mesh(device.type, (2,))

    def fsdp1(model, **options):
        return fsdp.FullyShardedDataParallel(
            model, device_id=next(model.parameters()).device, **options
        )

    def fsdp2(model, layers=()):
        return [fsdp.fully_shard(each, mesh=mesh) for each in (*layers, model)][-1]

    ways = {
        "no policy": fsdp1,
        "no match": lambda model: fsdp1(model, auto_wrap_policy=ModuleWrapPolicy([nn.Conv1d])),
        "a match": lambda model: fsdp1(model, auto_wrap_policy=ModuleWrapPolicy([nn.Linear])),
        "no sharding": lambda model: fsdp1(model, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD),
    }
    if hasattr(fsdp, "fully_shard"):
        ways |= {"root only": fsdp2, "layers": lambda model: fsdp2(model, model[::2])}
    if TORCH.is_at_least("2.9"):
        from torch.distributed._composable.replicate_with_fsdp import replicate

        ways["replicated"] = lambda model: replicate(model, mesh=mesh)
    for name, wrap in ways.items():
        heard.clear()
        model = type(name, (nn.Sequential,), {})(*regression.make_model(0))
        regression.train(wrap(model.to(device)), regression.samples().to(device))
        found[name] = copy.copy(heard)
    return found


@pytest.mark.parametrize(
    ("opening", "host"), [("init", CPU), ("served", Host(2, nccl="working"))], ids=["cpu", "nccl"]
)
@pytest.mark.exhaustive
def test_fsdp_with_no_layers_named(opening, host):
    first, second = run_ranks(start_fsdp, 2, opening, host=host)
    assert not any(second.values())
    for name, lines in first.items():
        assert len(lines) == (name in ("no policy", "no match", "root only")), name
        for line in lines:
            assert f"FSDP gathers all of {name} on each GPU" in line
            assert ("fully_shard()" if name == "root only" else "auto_wrap_policy") in line


def fill_the_card(opt_in, width):
    heard = listen()
    {"init": anyreduce.init, "served": hooks.install, "imported": lambda: None}[opt_in]()
    model = nn.Linear(width, width).cuda()
    optimizer = torch.optim.RMSprop(model.parameters())
    for _ in range(4):
        model(torch.ones(1, width).cuda()).sum().backward()
        optimizer.step()
    return [line for line in heard if "is full" in line]


SPILLS = Host(2, memory="2MiB", when_full="spills")


@pytest.mark.parametrize(
    ("opt_in", "width", "notices"),
    [("init", 500, 1), ("served", 500, 1), ("served", 100, 0), ("imported", 500, 0)],
)
def test_a_card_that_spills_is_named_once(opt_in, width, notices):
    heard = run(fill_the_card, opt_in, width, host=SPILLS)
    assert ["cuda:0" in line and "Prefer No Sysmem Fallback" in line for line in heard] == [
        True
    ] * notices


def step_with_an_allocator_that_keeps_no_counts():
    def refuse(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    torch._C._cuda_memoryStats = refuse
    return fill_the_card("served", 100)


def test_the_check_for_a_spill_never_fails_a_step():
    assert run(step_with_an_allocator_that_keeps_no_counts, host=SPILLS) == []


def test_a_program_with_no_optimizer_hears_of_a_spill_as_it_ends():
    code = "import torch; torch.ones(1 << 20, device='cuda:1')"
    assert train("python", "-c", code, host=SPILLS)[1].count("cuda:1 is full") == 1
