"""The main module of a process that a test starts: calls a function, and stores the outcome."""

import os
import pickle
import sys
import traceback
from pathlib import Path


def call(folder):
    """Returns whether the function did."""
    function, args, kwargs = pickle.loads((folder / "call").read_bytes())
    try:
        outcome = function(*args, **kwargs)
    except BaseException as error:
        traceback.print_exc()
        outcome = Raised(error)
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    (folder / f"outcome-{rank}").write_bytes(pickle.dumps(outcome))
    return not isinstance(outcome, Raised)


def read_outcome(path):
    assert path.exists(), f"there is no {path.name}"
    outcome = pickle.loads(path.read_bytes())
    if isinstance(outcome, Raised):
        raise outcome.error
    return outcome


class Raised:
    def __init__(self, error):
        self.error = error


if __name__ == "__main__":
    from tests.support import worker  # So that Raised is pickled under its importable name.

    sys.exit(not worker.call(Path(sys.argv[1])))
