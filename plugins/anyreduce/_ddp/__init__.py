"""Data parallelism that needs no torch.distributed."""
