"""Only for pickles from release 0.1.0, where a Learner held instances of these classes."""

from anyreduce_rllib._uneven_shards import _Next

__all__ = ["Lockstep", "_Next"]


class Lockstep:
    """Discarded by LearnerSync.__setstate__."""
