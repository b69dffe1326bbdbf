"""The exceptions. Each holds only its message, so that it survives pickling."""


class AnyReduceError(RuntimeError):
    """The base of every error that anyreduce raises."""


class OptionError(AnyReduceError):
    """An argument or environment variable is unknown, or has a value that cannot be used."""


class PlacementError(AnyReduceError):
    """The device that was asked for cannot be used."""


class BackendError(AnyReduceError):
    """The backend that was asked for does not work here, or none does."""


class CollectiveError(AnyReduceError):
    """A rank is gone, late, or doing something other than the rest. The group is unusable."""


class DependencyError(AnyReduceError, ImportError):
    """An adapter's framework is missing, too old, or has changed in a way that breaks it."""


def error_named(name: str) -> type[AnyReduceError]:
    """Return the class of an error that another rank has reported by name."""
    kinds = (OptionError, PlacementError, BackendError, CollectiveError)
    return next((kind for kind in kinds if kind.__name__ == name), AnyReduceError)
