import os

import pytest
import torch

import anyreduce
from anyreduce._devices.discovery import Machine, this_machine
from anyreduce._devices.masks import Mask
from anyreduce._devices.placement import resolve
from tests.support.machines import Host, physical_gpu
from tests.support.processes import caught, run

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


def test_rocm_applies_one_mask_after_the_other():
    assert machine(1, "ROCR_VISIBLE_DEVICES=4,6", "HIP_VISIBLE_DEVICES=1").physical_gpu(0) == "6"
