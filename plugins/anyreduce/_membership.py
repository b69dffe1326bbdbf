"""Only for pickles from release 0.1.0, where a Group of one held an instance of this class."""


class Membership:
    """Discarded by Group.__setstate__."""
