"""Serves a script's own calls to torch.distributed, under `anyreduce run`."""
