"""Named flags for the releases of Ray that differ, in the order of those releases."""

from ray.rllib.utils.metrics import stats

from anyreduce._adapter import RAY

# Data workers get a copy of a local learner. They have no GPU, and Ray hangs if it had one.
COPIES_THE_LOCAL_LEARNER = not RAY.is_at_least("2.43")
# A LearnerGroup counts the answers to each asynchronous update.
COUNTS_ANSWERS = not RAY.is_at_least("2.43")
# One update() takes every kind of data, and the Learner makes its batch in a method of its own.
HAS_TRAINING_DATA = RAY.is_at_least("2.44")
# An Algorithm may have no local env runner, and then holds the connectors itself.
MAY_LACK_A_LOCAL_RUNNER = RAY.is_at_least("2.45")
# Metrics take tensors at any time, and not only during a minibatch.
CAN_LOG_LATER = RAY.is_at_least("2.45")
# A Learner keeps its iterator over offline data between updates.
KEEPS_ITS_ITERATOR = RAY.is_at_least("2.45")
# A remote Learner is told its index and its placement group.
KNOWS_ITS_INDEX = RAY.is_at_least("2.47")
# A config says whether its Algorithm has env runners for training.
HAS_IS_ONLINE = RAY.is_at_least("2.47")
# The attribute in which a RunningStat sums the squares of its deviations.
SQUARES = "sum_sq_diff_array" if RAY.is_at_least("2.48") else "std_array"
# The driver remembers each lifetime sum that it has merged, by an id that set_state() changes.
MERGES_SUMS_BY_ID = RAY.is_at_least("2.50") and not RAY.is_at_least("2.53")
# `learner_class` is an option of config.learners(), and not of config.training().
LEARNERS_TAKE_THE_CLASS = RAY.is_at_least("2.53")
# The attribute in which a metric has the name of its reduction, such as "sum".
REDUCTION = "stats_cls_identifier" if RAY.is_at_least("2.53") else "_reduce_method"
# The class of every metric.
STATS = getattr(stats, "StatsBase" if RAY.is_at_least("2.53") else "Stats")
# IMPALA's thread reads the weights and metrics after its updates, and update() waits for that.
THREAD_REPORTS = RAY.is_at_least("2.54")
# IMPALA starts an actor, from which env runners fetch their state.
HAS_STATE_SERVER = RAY.is_at_least("2.57")
# Learners agree on the number of minibatches before an update.
AGREES_ON_UPDATES = RAY.is_at_least("2.61")

# A Learner's methods that make an update, and those of IMPALA's that only queue it for a thread.
UPDATE_METHODS = QUEUEING_METHODS = ["update"]
if not HAS_TRAINING_DATA:
    UPDATE_METHODS = ["update_from_batch", "update_from_episodes", "update_from_iterator"]
    QUEUEING_METHODS = UPDATE_METHODS[: 2 if RAY.is_at_least("2.43") else 1]
