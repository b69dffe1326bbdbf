"""The folder that `anyreduce run` puts on PYTHONPATH."""
