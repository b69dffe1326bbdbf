"""Serves programs that know nothing of us, under `anyreduce run` or `anyreduce enable`."""
