"""Imports parts of torch.distributed that one process never uses, as many libraries do."""

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch.distributed import Store, send
from torch.distributed.distributed_c10d import ReduceOp
from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.optim import ZeroRedundancyOptimizer

try:
    from torch.distributed.fsdp import MixedPrecision
except ModuleNotFoundError:
    MixedPrecision = None
try:
    from torch.distributed import tensor
except ImportError:
    tensor = None
try:
    from torch.distributed.checkpoint import load
except ImportError:
    load = None
try:
    from torch.distributed.tensor import DTensor
except ImportError:
    from torch.distributed._tensor import DTensor


@record
def main(store: Store | None = None, sharding=ShardingStrategy.FULL_SHARD):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters())  # For this, torch tries to import FSDP.
    print("wrapped:", isinstance(optimizer, ZeroRedundancyOptimizer | DTensor))
    print("seen:", dist.is_available(), hasattr(dist, "TCPStore"), MixedPrecision, tensor or load)
    print("served:", ReduceOp is dist.ReduceOp, callable(send))
    FullyShardedDataParallel(model, auto_wrap_policy=transformer_auto_wrap_policy)


main()
