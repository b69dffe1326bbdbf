"""Tries NCCL or Gloo in child processes, where a crash or a hang costs nothing."""
