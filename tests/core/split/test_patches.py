"""What a split patches in torch goes on working for other code. These run on every release."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from anyreduce._split import patches, peer_copies
from anyreduce._torch.autograd import can_hook_saved_tensors
from tests.support.processes import run


def gradients(reentrant):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8))
    rows = torch.ones(4, 8, requires_grad=True)
    output = model(rows) if reentrant is None else checkpoint(model, rows, use_reentrant=reentrant)
    (output / 3 * torch.rand(8)).sum().backward()
    return [rows.grad, torch.rand(1), *(each.grad for each in model.parameters())]


def patch_and_checkpoint():
    expected, recomputing = gradients(None), []
    patches.patch_autograd()
    peer_copies._copy_through_host()
    nn.modules.module.register_module_forward_hook(
        lambda *_: recomputing.append(patches.this_thread.is_recomputing)
    )
    for reentrant in True, False:
        recomputing.clear()
        torch.testing.assert_close(gradients(reentrant), expected, rtol=0, atol=0)
        assert set(recomputing) == {False, True}


def test_checkpointing_recomputes_through_us_with_stocks_result():
    run(patch_and_checkpoint)


class Doubling(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rows):
        return 2 * rows

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def patch_and_transform():
    def work(rows):
        return checkpoint(torch.sin, Doubling.apply(rows), use_reentrant=False).sum()

    patches.patch_autograd()
    rows = torch.zeros(2, requires_grad=True)
    torch.compile(work, backend="aot_eager", fullgraph=True)(rows).backward()
    return rows.grad.tolist(), torch.vmap(Doubling.apply)(torch.ones(2)).tolist()


@pytest.mark.exhaustive
def test_custom_functions_still_compile_and_transform():
    assert run(patch_and_transform) == ([2, 2], [2, 2])


def test_the_programs_own_hooks_for_saved_tensors_are_seen():
    graph = torch.autograd.graph
    for context in graph.save_on_cpu(), graph.disable_saved_tensors_hooks("no"):
        with context:
            assert not can_hook_saved_tensors()
        assert can_hook_saved_tensors()
