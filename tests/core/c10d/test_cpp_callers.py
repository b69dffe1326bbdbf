"""Collectives that torch's C++ makes, some by methods that it does not forward to Python."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives

import anyreduce
from tests.support.machines import CPU, Host
from tests.support.processes import run_ranks

pytestmark = pytest.mark.exhaustive

# Operators that make no collective.
LOCAL = {"wait_tensor", "wait_tensors", "_wrap_tensor_autograd", "mesh_get_process_group"}


def every_operator(device, library):
    with anyreduce.init(device=device) as world:
        group = dist.new_group(backend=library) if library else dist.group.WORLD
        name, rank, peer = group.group_name, world.rank, 1 - world.rank
        whole = torch.arange(16.0, device=world.device).view(4, 4)
        rows, others = whole.chunk(2)[rank], whole.chunk(2)[peer]
        new = rows.clone
        swapped = whole[rank::2]
        # The arguments after which the group's name comes, and the result.
        cases = {
            "all_reduce": ([new(), "sum"], rows + others),
            "all_reduce_": ([new(), "sum"], rows + others),
            "all_reduce_coalesced": ([[new()], "sum"], rows + others),
            "all_reduce_coalesced_": ([[new()], "sum"], rows + others),
            "broadcast": ([new(), 1], whole[2:]),
            "broadcast_": ([new(), 1], whole[2:]),
            "all_gather_into_tensor": ([new(), 2], whole),
            "all_gather_into_tensor_out": ([new(), 2], whole),
            "all_gather_into_tensor_coalesced": ([[new()], 2], whole),
            "reduce_scatter_tensor": ([whole, "sum", 2], 2 * rows),
            "reduce_scatter_tensor_out": ([whole, "sum", 2], 2 * rows),
            "reduce_scatter_tensor_coalesced": ([[whole], "sum", 2], 2 * rows),
            "reduce": ([new(), 0, "sum"], None if rank else rows + others),
            "gather": ([new(), 0], None if rank else whole),
            "scatter": ([whole.view(2, 2, 4), 0], rows),
            "all_to_all_single": ([new(), [1, 1], [1, 1]], swapped),
            "shard_dim_alltoall": ([new(), 0, 1], whole.chunk(2, 1)[rank]),
        }
        ops = torch.ops._c10d_functional
        found = {
            schema.name.partition("::")[2]: schema.name.partition("::")[0]
            for schema in torch._C._jit_get_all_schemas()
            if schema.name.startswith(("_c10d_functional::", "_dtensor::"))
        }
        for operator in sorted(cases.keys() & found.keys()):
            if library and operator == "shard_dim_alltoall":
                continue  # Older Gloo has no such collective.
            arguments, expected = cases[operator]
            out = {"out": torch.empty_like(expected)} if operator.endswith("_out") else {}
            result = getattr(getattr(torch.ops, found[operator]), operator)(*arguments, name, **out)
            result = result[0] if isinstance(result, list) else result
            values = ops.wait_tensor(result).flatten()
            assert expected is None or values.equal(expected.flatten()), operator
        if "isend" in found and not library:
            sent, received = ops.isend(new(), peer, 0, name), ops.irecv(new(), peer, 0, name)
            assert ops.wait_tensor(received).equal(others)
            ops.wait_tensor(sent)
            both = ["isend", "irecv"], [peer] * 2, [0] * 2, [new(), new()]
            assert list(map(ops.wait_tensor, ops.batch_p2p_ops(*both, name)))[1].equal(others)
        return found.keys() - cases.keys() - LOCAL - {"isend", "irecv", "batch_p2p_ops"}


@pytest.mark.parametrize(
    ("device", "library", "host"),
    [
        ("cpu", None, CPU),
        ("cpu", "gloo", Host(gloo="working")),  # A stock group beside ours keeps its own path.
        pytest.param("cuda:0", None, Host(1), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_every_functional_collective(device, library, host):
    untested = run_ranks(every_operator, 2, device, library, host=host)
    assert untested == [set()] * 2


def train_with_builtin_hooks(device):
    gradients = []
    with anyreduce.init(device=device) as group:
        for kind in dist.BuiltinCommHookType.__members__.values():
            model = group.wrap(torch.nn.Linear(1, 1).to(group.device))
            model._register_builtin_comm_hook(kind)
            assert model._get_ddp_logging_data()["comm_hook"] == str(kind)
            model(torch.tensor([group.rank + 1 + 2**-14], device=group.device)).backward()
            gradients.append(model.module.weight.grad.item())
    return gradients


@pytest.mark.parametrize(
    ("device", "host"),
    [("cpu", CPU), pytest.param("cuda:0", Host(1), marks=pytest.mark.gpu)],
    ids=str,
)
def test_ddps_builtin_hooks(device, host):
    exact, in_float16 = 1.5 + 2**-14, 1.5
    assert run_ranks(train_with_builtin_hooks, 2, device, host=host) == [[exact, in_float16]] * 2
