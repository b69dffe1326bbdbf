"""Told that there is NCCL, it would crash."""

import torch


def nccl_version():
    if torch.distributed.is_nccl_available():
        from torch.cuda.nccl import version

        return version()
    return False
