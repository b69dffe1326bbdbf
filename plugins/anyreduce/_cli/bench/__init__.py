"""`anyreduce bench`: ranks time each setting, and a pure function recommends one."""
