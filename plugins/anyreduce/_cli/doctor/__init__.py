"""`anyreduce doctor`. Only its child processes import torch, or touch a driver.

`collect` makes Findings, `diagnosis` and `suitability` interpret them,
and `text` or `document` shows both.
"""
