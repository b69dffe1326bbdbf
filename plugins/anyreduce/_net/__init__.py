"""Sockets between ranks. Standard library only, so it works without torch.distributed."""
