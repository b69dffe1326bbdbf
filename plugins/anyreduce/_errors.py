"""The exceptions. Each takes only its message, so that it survives pickling."""


class AnyReduceError(RuntimeError):
    """The base of every error that anyreduce raises."""


class OptionError(AnyReduceError):
    """An argument or environment variable is unknown, or has a value that cannot be used."""


class PlacementError(AnyReduceError):
    """The device that was asked for cannot be used."""


class BackendError(AnyReduceError):
    """The backend that was asked for does not work here, or none does."""

    _cause = _fix = _reason = ""  # Set by `refusal`.


class CollectiveError(AnyReduceError):
    """A rank is gone, late, or doing something other than the rest. The group is unusable."""

    _timed_out = False


class DependencyError(AnyReduceError, ImportError):
    """An adapter's framework is missing, too old, or has changed in a way that breaks it."""


def timeout_error(message: str) -> CollectiveError:
    error = CollectiveError(message)
    error._timed_out = True
    return error


def is_timeout(error: BaseException) -> bool:
    """Whether a rank has given up waiting: this one, or the one whose error this repeats."""
    return isinstance(error, CollectiveError) and error._timed_out


def restated(error: BaseException, message: str) -> CollectiveError:
    """Return `error` in other words, and without its traceback. A timeout stays one."""
    return timeout_error(message) if is_timeout(error) else CollectiveError(message)


def error_named(name: str) -> type[AnyReduceError]:
    """Return the class of an error that another rank has reported by name."""
    kinds = (OptionError, PlacementError, BackendError, CollectiveError)
    return next((kind for kind in kinds if kind.__name__ == name), AnyReduceError)


def refusal(cause: str, fix: str, *, reason: str = "") -> BackendError:
    """Return an error whose parts the commands can show. `reason` is that against one backend."""
    error = BackendError(f"{cause}\n{fix}")
    error._cause, error._fix, error._reason = cause, fix, reason
    return error
