"""CUDA's documented behaviour. tests/rigs runs this on the simulator, and tests/gpu on a card."""

import copy
import io
import pickle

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
