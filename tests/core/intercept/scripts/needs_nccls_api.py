"""As in many FSDP scripts. Told that there is NCCL, it would crash."""

import torch


def has_bfloat16():
    return torch.distributed.is_nccl_available() and torch.cuda.nccl.version() >= (2, 10)
