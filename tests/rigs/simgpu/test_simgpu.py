"""What only the simulator has: counters, and copies that are always late.

It runs inside the simulator: tests/rigs/test_rigs.py starts it.
"""

import pytest
import torch

import simgpu


def test_non_blocking_copy_needs_its_own_device_synchronized():
    host = torch.ones(3, device="cuda:1").to("cpu", non_blocking=True)
    assert host.is_pinned()
    assert host.isnan().all()
    torch.cuda.synchronize(0)
    assert host.isnan().all()
    torch.cuda.synchronize(1)
    assert host.tolist() == [1, 1, 1]


def test_a_storage_that_is_resized_away_cannot_be_used_and_comes_back_as_garbage():
    tensor = torch.ones(4, device="cuda")
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0 bytes"):
        tensor.sum()
    tensor.untyped_storage().resize_(16)
    assert tensor.isnan().all()


def test_to_resize_a_storage_away_under_another_stream_is_a_race():
    tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.add_(1)
    with pytest.raises(RuntimeError, match="simgpu: race"):
        tensor.untyped_storage().resize_(0).resize_(16)
    torch.cuda.synchronize()


def test_counters():
    before = simgpu.counters()
    x = torch.ones(4).to("cuda:1")
    x.neg().cpu()
    after = simgpu.counters()
    change = [
        after[1][k] - before[1][k] for k in ("ops", "host_to_device", "device_to_host", "syncs")
    ]
    assert change == [1, 1, 1, 2]
    assert after[0]["ops"] == before[0]["ops"]


def test_a_mask_and_a_tensor_of_deviations_are_waits():
    def waits(work):
        before = simgpu.counters()[0]["syncs"]
        work()
        return simgpu.counters()[0]["syncs"] - before

    x = torch.ones(4, device="cuda")
    mask, rows = x > 0, x.long()
    assert waits(lambda: x[mask]) == waits(lambda: x.index_put_((mask,), x + 1)) == 1
    assert waits(lambda: torch.normal(x, x)) == 1
    assert waits(lambda: (x[rows], x.where(mask, 0), x.__setitem__(mask, 0))) == 0


@pytest.mark.parametrize("apart", [False, True])
def test_copies_in_both_directions_count_as_duplex_only_on_two_streams(apart):
    host, runtime = torch.zeros(2, 4), torch.cuda.cudart()
    runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    before = simgpu.counters()[0]["duplex_copies"]
    host[0].copy_(torch.ones(4, device="cuda"), non_blocking=True)
    with torch.cuda.stream(torch.cuda.Stream() if apart else None):
        host[1].to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    runtime.cudaHostUnregister(host.data_ptr())
    assert simgpu.counters()[0]["duplex_copies"] - before == apart


def test_registered_host_memory_is_pinned():
    host, runtime = torch.zeros(4), torch.cuda.cudart()
    assert runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0) == 0
    host[2:].copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert host[2:].isnan().all()
    torch.cuda.synchronize()
    assert host.tolist() == [0, 0, 1, 1]
    assert runtime.cudaHostUnregister(host.data_ptr()) == 0
    assert not host.is_pinned()


def test_an_event_covers_only_the_copies_before_it():
    first = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
    event.synchronize()
    assert first.item() == 1
    assert second.isnan()
    torch.cuda.synchronize()


def test_registered_memory_must_not_change_under_a_copy_out_of_it():
    host, runtime = torch.zeros(4), torch.cuda.cudart()
    runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    host[:2].to("cuda", non_blocking=True)
    host[2:] = 1
    torch.cuda.synchronize()
    host[:2].to("cuda", non_blocking=True)
    host[1] = 1
    with pytest.raises(RuntimeError, match="overwritten"):
        torch.cuda.synchronize()
    runtime.cudaHostUnregister(host.data_ptr())
