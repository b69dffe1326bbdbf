"""`anyreduce test`. Only its child processes import torch.

`runner` starts a `child` for each check, which trains the `task` through one framework.
"""
