"""`anyreduce test`. Only its child processes import torch.

`runner` starts a `child` for each check, which trains `_ddp.parity`'s model through one framework.
"""
