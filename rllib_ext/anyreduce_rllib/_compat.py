"""Named flags for the releases of Ray that differ."""

from anyreduce._adapter import RAY

# One update() takes every kind of data, and the Learner makes its batch in a method of its own.
HAS_TRAINING_DATA = RAY.is_at_least("2.44")
# An Algorithm may have no local env runner, and then holds the connectors itself.
MAY_LACK_A_LOCAL_RUNNER = RAY.is_at_least("2.45")
# The driver remembers each lifetime sum that it has merged, by an id that set_state() changes.
MERGES_SUMS_BY_ID = RAY.is_at_least("2.50") and not RAY.is_at_least("2.53")
