import os

import pytest
import torch

import anyreduce
from anyreduce._devices.discovery import Machine, this_machine
from anyreduce._devices.masks import Mask
from anyreduce._devices.placement import resolve
from tests.support.machines import Host, physical_gpu
from tests.support.processes import Job, caught, run, run_ranks

ACCIDENTS = {
    "'1'": "Set CUDA_VISIBLE_DEVICES=1",
    '"0,1"': "Set CUDA_VISIBLE_DEVICES=0,1",
    "all": "unset CUDA_VISIBLE_DEVICES",
    "0,0": "repeats GPU 0",
    "0,2,-1,1": "only up to '-1'",
    "0,,1": "only up to an empty entry",
    "0 1": "only the start of '0 1'",
    "0;1": "only the start of '0;1'",
    "0,GPU-ab12": "numbers alone, or UUIDs alone",
    "0,-,1": "only up to '-'",
    "7": "no GPU 7",
    "0,9,1": "no GPU 9",
}
HARMLESS = {"-0": "0", "0 ": "0", "0, 1": "0", "2,1,": "2", "0,-1": "0", "0,1,2,3,4,5": "0"}


def machine(gpus, *masks, cuda_build=True, **others):
    masks = tuple(Mask(*assignment.split("=")) for assignment in masks)
    return Machine("2.13.0", cuda_build, gpus, masks, **others)


def under_each_mask(masks, device):
    """Resolving starts no CUDA, so torch reads the mask afresh each time."""
    outcomes = {}
    for mask in masks:
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
        try:
            here = this_machine()
            found = resolve(device, here)
            outcomes[mask] = here.physical_gpu(found.index) if found.type == "cuda" else "cpu"
        except anyreduce.PlacementError as error:
            outcomes[mask] = f"refused: {error}"
    return outcomes


def under_all_masks():
    masks = [*ACCIDENTS, *HARMLESS, "", "-1"]
    return {device: under_each_mask(masks, device) for device in ("auto", "cuda", "cpu")}


def test_masks_as_torch_reads_them():
    outcomes = run(under_all_masks, host=Host(4, mask="0,1,2,3"))
    assert set(outcomes["cpu"].values()) == {"cpu"}
    for device in ("auto", "cuda"):
        for mask, words in ACCIDENTS.items():
            assert "hides GPUs by accident" in outcomes[device][mask]
            assert words in outcomes[device][mask]
        assert {mask: outcomes[device][mask] for mask in HARMLESS} == HARMLESS
    for deliberate in ("", "-1"):
        assert outcomes["auto"][deliberate] == "cpu"
        assert "hides every GPU" in outcomes["cuda"][deliberate]


def place_under_a_mask():
    assert not torch.cuda.is_initialized()
    error = caught(anyreduce.init, device="cuda:3")
    with anyreduce.init(device=2) as group:
        misplaced = caught(group.wrap, torch.nn.Linear(1, 1))
        current = physical_gpu(torch.ones(1, device="cuda").device)
        return error, misplaced, group.plan, current, os.environ["CUDA_VISIBLE_DEVICES"]


def test_a_mask_renumbers_the_gpus():
    host = Host(4, mask="0,2,3", distributed=False)
    error, misplaced, plan, current, mask = run(place_under_a_mask, host=host)
    assert str(error) == (
        'device="cuda:3" was asked for, but this process sees 3 GPUs.\n'
        'CUDA_VISIBLE_DEVICES=0,2,3 renumbers them: physical GPU 3 is cuda:2 here. Use "cuda:2".'
    )
    assert "parameter 'weight' is on cpu" in str(misplaced)
    assert (plan.ranks[0].device, plan.ranks[0].physical_gpu, current) == ("cuda:2", "3", "3")
    assert mask == "0,2,3"


@pytest.mark.parametrize("device", ["cuda", "gpu", "cuda:0"])
def test_a_gpu_on_a_cpu_only_torch(device):
    with pytest.raises(anyreduce.PlacementError, match=r"CPU-only build.\nInstall a CUDA build"):
        resolve(device, machine(0, cuda_build=False))


@pytest.mark.parametrize(
    ("device", "facts", "local_rank", "expected"),
    [
        ("cuda", machine(2), 1, "cuda:1"),
        ("auto", machine(2), 3, "cuda:1"),
        ("cuda:0", machine(2), 1, "cuda:0"),
        ("cuda", machine(1, "CUDA_VISIBLE_DEVICES=5"), 1, "cuda:0"),
        ("cuda", machine(1, "CUDA_VISIBLE_DEVICES=GPU-ab12"), 0, "cuda:0"),
        ("auto", machine(0, "CUDA_VISIBLE_DEVICES=0"), 0, "cpu"),
        ("auto", machine(0, "CUDA_VISIBLE_DEVICES=all", cuda_build=False), 0, "cpu"),
        ("gpu", machine(0, cuda_build=False, has_mps=True), 0, "mps:0"),
        ("auto", machine(0, cuda_build=False, xpu_count=2), 1, "xpu:1"),
    ],
)
def test_resolving(device, facts, local_rank, expected):
    assert str(resolve(device, facts, local_rank)) == expected


def test_more_ranks_than_gpus():
    with pytest.raises(anyreduce.PlacementError, match="Start at most 2 ranks"):
        resolve("cuda", machine(2), local_rank=2)


def place_after_a_late_mask(device, mask):
    torch.cuda.is_available()  # As many libraries do on import.
    os.environ["CUDA_VISIBLE_DEVICES"] = mask.format(rank=os.environ.get("RANK"))
    try:
        with anyreduce.init(device=device, timeout=60) as group:
            return group.plan, physical_gpu(group.device)
    except anyreduce.PlacementError as error:
        return error


@pytest.mark.gpu
def test_the_plan_names_the_gpu_in_use_when_the_mask_came_too_late():
    plan, real = run(place_after_a_late_mask, "cuda", "1", host=Host(2))
    assert plan.ranks[0].physical_gpu == real
    assert "was changed after CUDA had read it" in str(plan)


def test_ranks_whose_masks_came_too_late_get_a_gpu_each_or_the_cause():
    results = run_ranks(place_after_a_late_mask, 2, "cuda", "{rank}", host=Host(2, nccl="working"))
    assert [real for _, real in results] == ["0", "1"]
    for plan, _ in results:  # The probe, too, has seen both GPUs.
        assert (plan.backend, [rank.physical_gpu for rank in plan.ranks]) == ("nccl", ["0", "1"])
    for error in run_ranks(place_after_a_late_mask, 2, "cuda", "{rank}", host=Host(2, mask="1")):
        assert "see only physical GPU 1. CUDA_VISIBLE_DEVICES was changed after" in str(error)
    error = run(place_after_a_late_mask, "cuda:1", "0,1", host=Host(2, mask="1"))
    assert "was changed after CUDA had read it" in str(error)


COUNT_THEN_MASK = """import os, simgpu, torch
from anyreduce._devices.discovery import this_machine
assert {count} == 2
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
print(simgpu.physical_id(0))"""


def test_counting_gpus_leaves_the_mask_free_where_torch_would_fix_it():
    with Job(host=Host(2, counting_starts_driver=True)) as job:
        for count in ("torch.cuda.device_count()", "this_machine().gpu_count"):
            (script := job.folder / f"{count}.py").write_text(COUNT_THEN_MASK.format(count=count))
            job.start(script, preload="torch")
        job.wait()
        assert job.output().split() == ["0", "1"]


@pytest.mark.gpu
def test_gpus_are_counted_as_torch_counts_them():
    for ours, torchs in run(count_under_each_mask, host=Host(1)).values():
        assert ours == torchs


def count_under_each_mask():
    counts = {}
    for mask in {*ACCIDENTS, *HARMLESS, "", "-1"} - {"0,-,1"}:  # On that one, torch raises.
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
        counts[mask] = this_machine().gpu_count, torch.cuda.device_count()
    return counts


def place_on_a_gpu_each():
    with anyreduce.init("shm", "cuda", timeout=60) as group:
        return group.plan, physical_gpu(group.device)


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        pytest.param(Host(2), None, marks=pytest.mark.gpu),
        (Host(3, cards="unlike"), ["2", "1"]),
        (Host(3, cards="unlike", mask="2,0"), ["0", "2"]),
        (Host(3, cards="unlike", mask="2,0", nvml="garbled-names"), ["0", "2"]),
        (Host(3, cards="unlike", mask="2,0", nvml="bytes"), ["0", "2"]),
        (Host(2, cards="no-uuid"), ["0", "1"]),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_the_plan_numbers_gpus_as_the_vendors_tool_does(host, expected):
    plans, real = zip(*run_ranks(place_on_a_gpu_each, 2, host=host), strict=True)
    assert [rank.physical_gpu for rank in plans[0].ranks] == list(real) == (expected or list(real))
    assert (plans[0].reduction, plans[0].ranks[0].note) == ("sharded", None)


@pytest.mark.parametrize(
    ("gpus", "masks", "words"),
    [
        (1, "ROCR=1 HIP=1", "HIP_VISIBLE_DEVICES=1 hides .* within ROCR_VISIBLE_DEVICES=1"),
        (0, "ROCR=1 HIP=0,1", "HIP_VISIBLE_DEVICES=0,1 hides .* within ROCR_VISIBLE_DEVICES=1"),
        (2, "ROCR=2,3 CUDA=2,3", "CUDA_VISIBLE_DEVICES=2,3 .* within ROCR_VISIBLE_DEVICES=2,3"),
        (0, "ROCR=0 HIP=0", "Unset ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES"),
        (0, "HIP=7", "no GPU 7"),
        (0, "", "/dev/kfd"),
    ],
)
def test_on_rocm_an_error_names_each_mask_and_amds_tool(gpus, masks, words):
    masks = masks.replace("=", "_VISIBLE_DEVICES=").split()
    with pytest.raises(anyreduce.PlacementError, match=words) as raised:
        resolve("cuda", machine(gpus, *masks, rocm=True))
    assert "rocm-smi" in str(raised.value)
    assert "nvidia" not in str(raised.value)


def test_rocm_applies_one_mask_after_the_other():
    assert machine(1, "ROCR_VISIBLE_DEVICES=4,6", "HIP_VISIBLE_DEVICES=1").physical_gpu(0) == "6"
