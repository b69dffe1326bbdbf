"""group.wrap(), against one process that takes the mean of the ranks' losses."""

import contextlib
import copy
import io

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import anyreduce
from tests.support.machines import CPU, Host, weights
from tests.support.processes import caught, run, run_ranks

RANKS = 3


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.tied, self.branch, self.never = (
            nn.Linear(3, 3).double() for _ in range(4)
        )
        self.tied.weight = self.first.weight
        self.single = nn.Parameter(torch.randn(3, dtype=torch.float32))

    def forward(self, x, *, branch=True, checkpointed=False, idle=False):
        if idle:
            return x.clone().requires_grad_().sum()
        hidden = self.first(x).tanh()
        hidden = (
            checkpoint(self.tied, hidden, use_reentrant=True) if checkpointed else self.tied(hidden)
        )
        return (self.branch(hidden) if branch else hidden).mul(self.single).square().mean()


def data(step, rank, device):
    generator = torch.Generator().manual_seed(step * 10 + rank)
    return torch.randn(4, 3, dtype=torch.float64, generator=generator).to(device)


def compare(group, how=lambda rank: {}, *, accumulate=1, unfreeze_at=None):
    """Train on the ranks and in one process. `how` gives a rank's options for the model."""
    model, alone = Model(seed=group.rank).to(group.device), Model(seed=0).to(group.device)
    for each in (model, alone):
        each.branch.requires_grad_(unfreeze_at is None)
    wrapped = group.wrap(model, find_unused_parameters=True)
    assert wrapped.module is model
    optimizers = [
        torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        for each in (model, alone)
    ]
    for step in range(4):
        if step == unfreeze_at:
            model.requires_grad_(), alone.requires_grad_()
        last = (step + 1) % accumulate == 0
        with contextlib.nullcontext() if last else wrapped.no_sync():
            wrapped(data(step, group.rank, group.device), **how(group.rank)).backward()
        for rank in range(group.world_size):
            (alone(data(step, rank, group.device), **how(rank)) / group.world_size).backward()
        if not last:
            assert not torch.allclose(model.first.bias.grad, alone.first.bias.grad)
            continue
        assert model.never.weight.grad is None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights(model), weights(alone), rtol=0, atol=1e-6)
    return weights(model)


def buffers_follow_rank_0(group):
    norm = nn.BatchNorm1d(3).double().to(group.device)
    alone, wrapped = copy.deepcopy(norm), group.wrap(norm)
    for step in range(2):
        wrapped(data(step, group.rank, group.device)).sum().backward()
        alone(data(step, 0, group.device))
    with torch.no_grad():
        wrapped.eval()(data(0, 0, group.device))
        if group.rank == 0:
            wrapped(data(0, 0, group.device))  # Alone, so it must not communicate.
    torch.testing.assert_close(norm.running_mean, alone.running_mean)


def an_overflow_on_one_rank_skips_the_step_on_all(group):
    layer = nn.Linear(3, 1).to(group.device)
    wrapped, scaler = group.wrap(layer), torch.amp.GradScaler(group.device.type, init_scale=8)
    before, x = weights(layer), torch.full((1, 3), 1e38 if group.rank == 1 else 1.0)
    scaler.scale(wrapped(x.to(group.device)).sum()).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1))
    scaler.update()
    assert torch.equal(weights(layer), before)
    assert scaler.get_scale() == 4


def metrics_cover_all_ranks(group):
    metric = torchmetrics.CatMetric().to(group.device)
    metric.update(torch.full((group.rank + 1,), float(group.rank), device=group.device))
    assert metric.compute().tolist() == [0, 1, 1, 2, 2, 2][: sum(range(group.world_size + 1))]


def train_every_way(backend="auto"):
    with anyreduce.init(backend, timeout=60) as group:
        results = [
            compare(group),
            compare(group, accumulate=2),
            compare(group, lambda rank: {"branch": rank == 1}),
        ]
        if not torch.distributed.is_available():  # Stock DDP cannot do these.
            results += [
                compare(group, unfreeze_at=2),
                compare(group, lambda rank: {"checkpointed": rank == 1}),
                compare(group, lambda rank: {"idle": rank == 2}),
            ]
        buffers_follow_rank_0(group)
        an_overflow_on_one_rank_skips_the_step_on_all(group)
        metrics_cover_all_ranks(group)
    return torch.stack(results)


@pytest.mark.parametrize("host", [CPU, Host(3, distributed=False)], ids=str)
def test_training_matches_one_process(host):
    results = run_ranks(train_every_way, RANKS, host=host)
    assert all(torch.equal(trained, results[0]) for trained in results)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def gradient_of(model, rank):
    model.zero_grad()
    model(torch.full((1, 1), 1.0 + rank)).sum().backward()
    return next(model.parameters()).grad.item()


def train_copies(saved_alone):
    early = loaded(saved_alone)
    with anyreduce.init(device="cpu", timeout=60) as group:
        model = group.wrap(nn.Linear(1, 1, bias=False))
        found = [gradient_of(model, group.rank)]
        if group.rank == 0:  # As for an average of the weights that only one rank keeps.
            with torch.no_grad():
                copy.deepcopy(model)(torch.ones(1, 1))
        copies = [copy.deepcopy(model), loaded(data := saved(model)), AveragedModel(model), early]
        found += [gradient_of(each, group.rank) for each in (*copies, model)]
        bare = nn.Linear(1, 1, bias=False)
        group.wrap(bare)(
            torch.tensor([1.0 + group.rank])
        ).backward()  # The wrapper is gone by then.
        assert bare.weight.grad.item() == 1.5
        twins = [copy.deepcopy(model) for _ in range(2)]
        with torch.no_grad():
            twins[group.rank](torch.ones(1, 1))  # The order of first use says nothing.
        x = torch.full((1, 1), 1.0 + group.rank)
        (twins[0](x) + twins[1](100 * x)).sum().backward()
        assert [twin.module.weight.grad.item() for twin in twins] == [1.5, 150]
    return found, data


def test_copies_of_the_wrapper_average_too_and_open_with_no_group():
    with anyreduce.init(device="cpu") as group:
        saved_alone = saved(group.wrap(nn.Linear(1, 1, bias=False)))
    for found, data in run_ranks(train_copies, 2, saved_alone, host=Host(distributed=False)):
        assert found == [1.5] * 6
        assert gradient_of(loaded(data), rank=1) == 2


def backward_through_a_sparse_embedding():
    with anyreduce.init(device="cpu") as group:
        embedding = group.wrap(nn.Embedding(4, 2, sparse=True))
        return caught(embedding(torch.tensor([1])).sum().backward)


def test_without_torch_distributed_sparse_gradients_are_refused():
    for error in run_ranks(backward_through_a_sparse_embedding, 2, host=Host(distributed=False)):
        assert isinstance(error, anyreduce.OptionError)
        assert "sparse=False" in str(error)


def train_a_sparse_embedding():
    with anyreduce.init(device="cpu") as group:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1)).double()
        wrapped, optimizer = group.wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(torch.randint(9, (4, 6))):
            wrapped(batch[group.rank :: group.world_size]).square().mean().backward()
            if step % 2:  # The others add to a gradient that has been averaged.
                assert model[0].weight.grad.is_sparse
                optimizer.step()
                optimizer.zero_grad()
        return weights(model)


def test_sparse_gradients_match_one_process():
    expected = run(train_a_sparse_embedding)
    for found in run_ranks(train_a_sparse_embedding, 2):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def wrap_what_cannot_be_right():
    with anyreduce.init() as group:
        order = ["ab", "ba"][group.rank]
        return [
            caught(group.wrap, nn.SyncBatchNorm(3)),
            caught(group.wrap, nn.Linear(1, 1), process_group=object()),
            caught(group.wrap, nn.Linear(*[(2, 3), (3, 2)][group.rank], bias=False)),
            caught(group.wrap, nn.ParameterDict([(name, torch.ones(1)) for name in order])),
        ]


def test_refusals_without_torch_distributed():
    for norm, option, shapes, order in run_ranks(
        wrap_what_cannot_be_right, 2, host=Host(distributed=False)
    ):
        assert "SyncBatchNorm needs torch.distributed" in str(norm)
        assert "'process_group' needs torch.distributed" in str(option)
        assert "float32 [3, 2] on rank 0, and float32 [2, 3] on rank 1" in str(shapes)
        assert "tensor 0 is 'a' on rank 0, and 'b' on rank 1" in str(order)


def test_a_group_of_one_has_the_same_interface():
    with anyreduce.init(device="cpu") as group:
        wrapped = group.wrap(layer := nn.Linear(1, 1), find_unused_parameters=True)
        with wrapped.no_sync():
            wrapped(torch.tensor([3.0])).backward()
    assert wrapped.module is layer
    assert layer.weight.grad.item() == 3
    assert list(wrapped.state_dict()) == ["module.weight", "module.bias"]
