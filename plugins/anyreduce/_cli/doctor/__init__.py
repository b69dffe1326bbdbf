"""`anyreduce doctor`. Only its child processes import torch, or touch a driver.

`collect` makes Findings, `diagnosis` interprets them, and `text` or `document` shows both.
"""
