"""CUDA's documented behaviour. tests/rigs runs this on the simulator, and tests/gpu on a card."""

import copy
import io
import pickle
import time

import pytest
import torch
from torch import nn

GPU = torch.device("cuda", torch.cuda.device_count() - 1)


def test_tensors_are_plain_cuda_tensors():
    x = torch.arange(4.0, device=GPU) * 2
    assert (type(x), x.is_cuda, x.device) == (torch.Tensor, True, GPU)
    assert repr(x) == f"tensor([0., 2., 4., 6.], device='{GPU}')"
    with torch.cuda.device(GPU):
        assert torch.ones(1).cuda().device == GPU
    assert torch.ones(1, device="cuda").device.index == 0


@pytest.mark.parametrize("other", ["cpu", *(f"cuda:{index}" for index in range(GPU.index))])
@pytest.mark.parametrize("op", [torch.add, torch.mm, lambda a, b: torch.cat([a, b])])
def test_mixed_devices_raise(op, other):
    with pytest.raises(RuntimeError, match="same device"):
        op(torch.ones(2, 2, device=GPU), torch.ones(2, 2, device=other))


def test_host_scalars_and_indices_may_join_in():
    x = torch.arange(3.0, device=GPU)
    assert (torch.tensor(2.0) * x)[torch.tensor([2])].item() == 4
    with pytest.raises(RuntimeError):
        torch.arange(3)[x.long()]
    with pytest.raises(RuntimeError):
        torch.tensor(0.0).add_(x[0])


def test_numpy_raises():
    with pytest.raises(TypeError, match=f"can't convert {GPU} device type tensor to numpy"):
        torch.ones(1, device=GPU).numpy()


@pytest.mark.parametrize("use", [torch.cuda.set_device, torch.ones(1).to, torch.ones(1).cuda])
def test_invalid_ordinal(use):
    with pytest.raises(torch.AcceleratorError, match="invalid device ordinal"):
        use(GPU.index + 1)


def test_views_out_arguments_and_resizing():
    x = torch.zeros(2, 3, device=GPU)
    x.t()[1].add_(1)
    out = torch.empty(0, device=GPU)
    assert torch.add(x, 1, out=out) is out
    assert out.tolist() == [[1, 2, 1]] * 2
    assert out.resize_(100).untyped_storage().device == x.device
    with pytest.raises(RuntimeError, match="single memory location"):
        x.view(-1)[1:].add_(x.view(-1)[:-1])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU()), (5, 4)),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2)),
            (2, 2, 6, 6),
        ),
        (lambda: nn.Conv2d(2, 2, 3, groups=2), (2, 2, 6, 6)),
        (lambda: nn.LSTM(4, 3, 2), (5, 2, 4)),
        (lambda: nn.GRU(4, 3, 2), (5, 2, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (5, 2, 4)),
    ],
)
def test_training_matches_cpu(make, shape):
    host, x = make().double(), torch.randn(shape).double()
    device = copy.deepcopy(host).to(GPU)
    for model, batch in [(host, x), (device, x.to(GPU))]:
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch)[0].sin().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    torch.testing.assert_close(device.state_dict(), host.state_dict(), check_device=False)


def test_serialization_keeps_the_device():
    x, file = torch.arange(3.0, device=GPU), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for again in (torch.load(file), pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        torch.testing.assert_close(again, x)


def test_each_device_has_its_own_generator():
    torch.manual_seed(1)
    host_state, first = torch.get_rng_state(), nn.functional.dropout(torch.rand(9, device=GPU))
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.manual_seed(1)
    assert torch.equal(first, nn.functional.dropout(torch.rand(9, device=GPU)))
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(1, device="cuda", generator=torch.Generator())


def test_streams_and_events():
    stream = torch.cuda.Stream(GPU)
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream(GPU) == stream
        host = torch.ones(1, device=GPU).to("cpu", non_blocking=True)
        event = stream.record_event()
    assert torch.cuda.current_stream(GPU) == torch.cuda.default_stream(GPU)
    event.synchronize()
    assert host.item() == 1


def keep_busy():
    """Hold up the current stream for about 50 ms."""
    torch.cuda._sleep(100_000_000)


def is_right(case, *arguments):
    """Where a card gives wrong values, the simulator raises."""
    try:
        with torch.cuda.device(GPU):
            tensor, side = torch.zeros(1024, device=GPU), torch.cuda.Stream()
            tensor.add_(1).fill_(0).clone()  # To load a kernel waits for the whole device.
            torch.cuda.synchronize()
            return case(tensor, side, *arguments)
    except RuntimeError as error:
        if "simgpu: race" not in str(error):
            raise
        return False
    finally:
        torch.cuda.synchronize(GPU)


def values(tensor):
    torch.cuda.synchronize()
    return set(tensor.tolist())


def read_after_write(tensor, side, wait):
    keep_busy()
    tensor.fill_(1)
    wait(side, torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return set(tensor.tolist()) == {1}


def write_after_read(tensor, side, wait):
    copy = torch.empty_like(tensor)
    keep_busy()
    copy.copy_(tensor)
    wait(side, torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.fill_(1)
    return values(copy) == {0}


def write_after_write(tensor, side, wait):
    keep_busy()
    tensor.fill_(1)
    wait(side, torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.fill_(2)
    return values(tensor) == {2}


def through_pinned_memory(tensor, side, wait):
    host, copy = torch.ones(len(tensor), pin_memory=True), torch.ones_like(tensor)
    torch.cuda.synchronize()
    keep_busy()
    host.copy_(tensor, non_blocking=True)
    wait(side, torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy.copy_(host, non_blocking=True)
    return values(copy) == {0}


def into_memory_that_was_just_freed(tensor, side, wait):
    freed = torch.empty_like(tensor)
    keep_busy()
    freed.fill_(1)
    del freed
    new = torch.empty_like(tensor)
    wait(side, torch.cuda.current_stream())
    with torch.cuda.stream(side):
        new.fill_(2)
    return values(new) == {2}


def by_a_third_stream(later, earlier):
    between = torch.cuda.Stream()
    between.wait_stream(earlier)
    later.wait_stream(between)


def poll(_, earlier):
    while not earlier.query():
        time.sleep(0.001)


WAITS = {
    "wait_stream": lambda later, earlier: later.wait_stream(earlier),
    "wait_event": lambda later, earlier: later.wait_event(earlier.record_event()),
    "a third stream": by_a_third_stream,
    "the host, for an event": lambda _, earlier: earlier.record_event().synchronize(),
    "the host, for the stream": lambda _, earlier: earlier.synchronize(),
    "the host, for the device": lambda *_: torch.cuda.synchronize(),
    "a query": poll,
}
NO_WAITS = {
    "none": lambda *_: None,
    "the wrong way round": lambda later, earlier: earlier.wait_stream(later),
    "an event that was never recorded": lambda later, _: later.wait_event(torch.cuda.Event()),
    "the host, for another stream": lambda later, _: later.synchronize(),
}
HAZARDS = [
    read_after_write,
    write_after_read,
    write_after_write,
    through_pinned_memory,
    into_memory_that_was_just_freed,
]


@pytest.mark.parametrize("hazard", HAZARDS)
def test_only_a_wait_orders_two_streams(hazard):
    right = {name for name, wait in (WAITS | NO_WAITS).items() if is_right(hazard, wait)}
    assert right == set(WAITS)


def test_an_event_covers_only_the_work_before_it():
    def read_too_early(tensor, side):
        early = torch.cuda.current_stream().record_event()
        return read_after_write(tensor, side, lambda *_: side.wait_event(early))

    assert not is_right(read_too_early)


@pytest.mark.parametrize("parts", [lambda x: x.chunk(2), lambda x: x.view(-1, 2).unbind(1)])
def test_streams_may_write_other_parts_of_one_tensor_at_once(parts):
    def write_both(tensor, side):
        first, second = parts(tensor)
        keep_busy()
        first.fill_(1)
        with torch.cuda.stream(side):
            second.fill_(2)
        return (values(first), values(second)) == ({1}, {2})

    assert is_right(write_both)


@pytest.mark.parametrize("recorded", [True, False])
def test_freed_memory_is_used_again_at_once_unless_its_other_stream_was_recorded(recorded):
    def free_in_use(tensor, side):
        freed = torch.empty_like(tensor).fill_(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            keep_busy()
            tensor.copy_(freed)
        if recorded:
            freed.record_stream(side)
        del freed
        torch.empty_like(tensor).fill_(2)
        return values(tensor) == {1}

    assert is_right(free_in_use) == recorded


def test_a_storage_can_be_resized_under_its_tensors():
    tensor = torch.arange(1024.0, device=GPU)
    storage, view = tensor.untyped_storage(), tensor[:2]
    storage.resize_(8192)
    assert (storage.nbytes(), storage.device, view.tolist()) == (8192, GPU, [0, 1])
    torch.cuda.reset_peak_memory_stats(GPU)
    storage.resize_(0)
    assert torch.cuda.max_memory_allocated(GPU) - torch.cuda.memory_allocated(GPU) == 8192
    assert (storage.nbytes(), storage.device, storage.data_ptr()) == (0, GPU, 0)
    storage.resize_(4096)
    tensor.fill_(7)
    assert view.tolist() == [7, 7]


def test_a_blocking_copy_waits_for_its_own_stream_alone():
    def copy_beside_a_busy_stream(tensor, side):
        with torch.cuda.stream(side):
            keep_busy()
        tensor.cpu()
        return not side.query()

    assert is_right(copy_beside_a_busy_stream)


@pytest.mark.parametrize("devices", [[GPU], []])
def test_a_future_orders_its_waiter_only_if_it_names_the_device(devices):
    def hand_over(tensor, side):
        future = torch.futures.Future(devices=devices)
        keep_busy()
        future.set_result([tensor.fill_(1)])
        with torch.cuda.stream(side):
            return set(future.wait()[0].tolist()) == {1}

    assert is_right(hand_over) == bool(devices)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    model, scaler = nn.Linear(2, 2).cuda(), torch.amp.GradScaler(init_scale=4)
    with torch.autocast("cuda", dtype):
        logits = model(torch.ones(1, 2, device="cuda"))
        loss = logits.softmax(1)[0, 0] + logits.log_softmax(1)[0, 0]
    assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()


def test_a_refusal_to_pin_is_raised_by_the_next_kernel():
    host, runtime = torch.zeros(4096), torch.cuda.cudart()
    ones = torch.ones(2, device="cuda")
    assert int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) == 0
    assert host.is_pinned()
    assert int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) == 712
    with pytest.raises(RuntimeError, match="CUDA error"):
        ones + 1
    assert (ones + 1).tolist() == [2, 2]
    assert int(runtime.cudaHostUnregister(host.data_ptr())) == 0
    assert not host.is_pinned()


def test_a_full_card_raises_and_works_afterwards():
    _, total = torch.cuda.mem_get_info(GPU)
    assert total == torch.cuda.get_device_properties(GPU).total_memory
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(total + 1, dtype=torch.uint8, device=GPU)
    assert torch.ones(2, device=GPU).sum() == 2


def test_freed_memory_stays_reserved_until_the_cache_is_emptied():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(GPU)
    torch.empty(256 << 20, dtype=torch.uint8, device=GPU)
    assert torch.cuda.memory_reserved(GPU) == before + (256 << 20)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(GPU) == before


def test_a_graph_captures_its_own_stream():
    tensor = torch.ones(2, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        assert torch.cuda.is_current_stream_capturing()
        with torch.cuda.stream(torch.cuda.default_stream()):
            assert not torch.cuda.is_current_stream_capturing()
    assert not torch.cuda.is_current_stream_capturing()
