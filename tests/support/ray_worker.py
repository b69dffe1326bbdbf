"""Stands in for Ray's setup_worker.py, and has the fork server start the worker."""

import argparse
import json
import os
import sys

from tests.support import forkserver

_VARIABLE = "TESTS_RAY_WORKERS"


def fork_workers():
    """Call before ray.init(). In a process that was not forked itself, it does nothing."""
    import ray
    from ray._private import ray_constants, workers

    if origin := forkserver.origin:
        if ray.__version__ < "2.61":  # Older ones read a worker's job as they are imported.
            origin = "torch", forkserver.server_environment("torch", origin[1])
        stock = os.path.join(workers.__path__[0], "setup_worker.py")
        os.environ[_VARIABLE] = json.dumps([stock, origin, os.path.abspath("workers")])
        ray_constants.SETUP_WORKER_FILENAME = __file__


def main():
    stock, origin, counter = json.loads(os.environ[_VARIABLE])
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    known, arguments = parser.parse_known_args()
    if json.loads(known.context or "{}").get("env_vars"):  # An import might read them.
        os.execv(sys.executable, [sys.executable, stock, *sys.argv[1:]])
    with open(counter, "ab", buffering=0) as file:
        file.write(b".")
        server = (*origin, file.tell())
    worker = forkserver.ForkedProcess(server, arguments, dict(os.environ), os.getcwd(), [0, 1, 2])
    sys.exit(worker.wait())


if __name__ == "__main__":
    main()
