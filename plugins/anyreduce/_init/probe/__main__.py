"""A probe's child process: opens the backend on the real device, and checks its values."""

import faulthandler
import json
import os
import pkgutil
import sys
import threading

import torch

from anyreduce._backends.interface import BackendContext
from anyreduce._backends.self_test import LIBRARY_ELEMENTS, check_values
from anyreduce._devices.placement import make_current
from anyreduce._errors import BackendError
from anyreduce._init.probe.runner import FAILED, PASSED, READY, ProbeJob
from anyreduce._log import summarize
from anyreduce._process.child import report_to_parent
from anyreduce._rendezvous.config import RendezvousConfig, new_token
from anyreduce._rendezvous.rendezvous import join_rendezvous
from anyreduce._rendezvous.sockets import listen
from anyreduce._rendezvous.store import shared_store


def main() -> None:
    job = ProbeJob(*json.loads(sys.argv[1]))
    device = torch.device(job.device)
    try:
        make_current(device)
        torch.ones(2 * LIBRARY_ELEMENTS, device=device).cpu()
        listener = listen(0, local=job.local) if job.rank == 0 else None
        report_to_parent([READY, f"{listener.getsockname()[1]} {new_token()}" if listener else ""])
        if not (line := sys.stdin.readline()):
            return
        _exit_with_parent(job.timeout)
        port, token = line.split()
        config = RendezvousConfig(job.rank, job.world_size, job.address, int(port), token, listener)
        # Longer than the parent waits, so that a hang is reported as one.
        with join_rendezvous(config, 2 * job.timeout) as rendezvous:
            store = shared_store(rendezvous, local=job.local) if job.with_store else None
            rendezvous.keep_open = True
        # Outside the block, so that each rank reports its own error and not another's.
        context = BackendContext(rendezvous, device, job.reduction, store)
        backend = pkgutil.resolve_name(job.implementation)(context)
        check_values(backend, device, LIBRARY_ELEMENTS)
    except BackendError as error:
        report_to_parent([FAILED, str(error)])
    except Exception as error:
        report_to_parent([FAILED, f"raised {summarize(error.__cause__ or error)}"])
    else:
        report_to_parent([PASSED, ""])
    sys.stdin.readline()  # The other children may still need this one's connections.


def _exit_with_parent(timeout: float) -> None:
    """Make sure that a hung child does not outlive its parent, and go on holding the GPU."""
    faulthandler.dump_traceback_later(2 * timeout, exit=True)  # Works while the GIL is held.

    def wait_for_eof() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    if sys.platform != "win32":  # There, a pending read of stdin stalls the loading of DLLs.
        threading.Thread(target=wait_for_eof, daemon=True).start()


if __name__ == "__main__":
    main()
    os._exit(0)  # Taking down a broken backend can hang.
