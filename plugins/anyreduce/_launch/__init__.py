"""Starts the ranks of a job: `api` for launch(), and `script` for `anyreduce run`."""
