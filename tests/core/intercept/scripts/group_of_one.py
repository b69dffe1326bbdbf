"""Makes each call of torch.distributed in a group of one, and saves what came of it."""

import copy
import io
import sys

import regression
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

seen = {}


def note(name, call, *args, **kwargs):
    try:
        result = call(*args, **kwargs)
    except (ValueError, RuntimeError):
        result = "refused"
    seen[name] = result, copy.deepcopy([each for each in args if not hasattr(each, "rank")])


def data(*shape):
    return torch.arange(1.0, 7.0, device="cuda").view(shape or -1)


def blank(*shape):
    return torch.zeros(shape or 6, device="cuda")


def queries(when):
    for name in ("is_initialized", "get_rank", "get_world_size", "barrier"):
        note(f"{name} {when}", lambda name=name: str(getattr(dist, name)()))
    note(f"get_backend {when}", lambda: {sys.argv[1]: "as asked"}[dist.get_backend()])
    note(f"sampler {when}", lambda: list(DistributedSampler(range(5), seed=3)))


def collectives(op: ReduceOp = ReduceOp.SUM):
    side = dist.new_group([0], backend="gloo")
    note("ranks", lambda: (dist.get_process_group_ranks(side), side.rank(), side.size()))
    note("world", lambda: isinstance(dist.group.WORLD, dist.ProcessGroup))
    note("global rank", dist.get_global_rank, side, 0)
    note("all_reduce", dist.all_reduce, data(), op=op, group=side)
    note("async", lambda: dist.all_reduce(data(), async_op=True).get_future().wait())
    note("wait", lambda: dist.broadcast(data(), 0, None, True).wait())
    note("reduce", dist.reduce, data(), dst=0, op=ReduceOp.MAX)
    note("all_gather", dist.all_gather, [blank()], data())
    note("into", dist.all_gather_into_tensor, blank(2, 3), data(2, 3))
    note("gather", dist.gather, data(), [blank()], dst=0)
    note("scatter", dist.scatter, blank(), [data()], src=0)
    note("reduce_scatter", dist.reduce_scatter_tensor, blank(), data())
    note("all_to_all", dist.all_to_all_single, blank(), data())
    note("objects", dist.all_gather_object, [None], {"a": 1})
    note("gather_object", dist.gather_object, "b", [None])
    note("scatter_objects", dist.scatter_object_list, [None], ["c"])
    note("broadcast_objects", dist.broadcast_object_list, ["d"], src=0)
    note("monitored", dist.monitored_barrier, side)
    note("no such rank", dist.broadcast, data(), 1)
    note("no such member", dist.new_group, [0, 1])
    note("too long", dist.all_gather, [blank(), blank()], data())
    note("twice", dist.init_process_group, "gloo")
    dist.destroy_process_group(side)


class Subclass(DistributedDataParallel):
    def __init__(self, module):
        super().__init__(module, device_ids=[0], find_unused_parameters=True)


queries("before")
note("too early", lambda: Subclass(regression.make_model(0).cuda()))
assert dist.is_available()
dist.init_process_group(sys.argv[1])
queries("during")
collectives()

model = Subclass(regression.make_model(0).cuda())
with model.no_sync():
    model(regression.samples()[:, :3]).sum().backward()  # DDP moves its inputs to the GPU.
with model.join():
    regression.train(model, regression.samples().cuda())
torch.save(model, file := io.BytesIO())
for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
    seen[f"copy {len(seen)}"] = twin.eval()(input=regression.samples()[:, :3]).tolist()
seen["ddp"] = list(model.state_dict()), model.device_ids, model.find_unused_parameters

dist.destroy_process_group()
queries("after")
regression.save(model, 0, seen={name: repr(value) for name, value in seen.items()})
