"""`anyreduce doctor`. Only its child processes import torch, or touch a driver.

`examination` makes Findings, `diagnosis` judges them, and `text` or `document` shows both.
"""
