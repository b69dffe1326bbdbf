"""Starts the ranks of a job: `function` for launch(), and `script` for `anyreduce run`."""
