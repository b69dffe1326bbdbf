"""The main module of a process that a test starts: calls a function, and stores the outcome."""

import os
import pickle
import sys
import traceback
from pathlib import Path


def main():
    folder = Path(sys.argv[1])
    function, args, kwargs = pickle.loads((folder / "call").read_bytes())
    try:
        outcome = function(*args, **kwargs)
    except BaseException as error:
        traceback.print_exc()
        outcome = Raised(error)
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    (folder / f"outcome-{rank}").write_bytes(pickle.dumps(outcome))
    sys.exit(isinstance(outcome, Raised))


class Raised:
    def __init__(self, error):
        self.error = error


if __name__ == "__main__":
    from tests.support import worker  # So that Raised is pickled under its importable name.

    worker.main()
