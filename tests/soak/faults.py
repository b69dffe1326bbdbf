"""One rank is killed or frozen at a random moment, while all open, use and close groups."""

import contextlib
import dataclasses
import faulthandler
import itertools
import logging
import multiprocessing
import os
import pickle
import random
import tempfile
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

import anyreduce
from anyreduce._rendezvous.sockets import reserve_port
from tests.soak.traffic import mix
from tests.support.processes import file_barrier, wait_until

RANKS = 3
TIMEOUT = 3.0
# Some ranks wait three seconds more, to hear who is late. The rest is for a busy machine.
AT_ONCE, IN_TIME = 2.5, TIMEOUT + 6
# By the first of these paths that is in a survivor's traceback.
PHASES = {"/probe/": "probe", "/_init/": "start-up", "traffic.py": "collectives"}


@dataclasses.dataclass(frozen=True)
class Fault:
    backend: str
    probed: bool
    victim: int
    frozen: bool
    moment: float  # Seconds after the ranks begin.

    @classmethod
    def drawn(cls, seed):
        chance = random.Random(seed)
        backend, probed = chance.choice([("shm", False)] * 2 + [("gloo", False), ("gloo", True)])
        moment = chance.uniform(0, 5 if probed else 1)
        return cls(backend, probed, chance.randrange(RANKS), chance.random() < 0.5, moment)


@dataclasses.dataclass(frozen=True)
class Outcome:
    error: BaseException
    when: float
    traceback: str

    @property
    def phase(self):
        paths = self.traceback.replace("\\", "/")
        return next((name for path, name in PHASES.items() if path in paths), "new_group")


def inject(fault, device="cpu", prepare=None):
    """Each survivor's phase and its seconds to raise. Fails on anything amiss.

    `prepare(rank)` runs first in each rank. It may inject the fault sooner, by `kill_or_freeze()`.
    """
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
        folder, port = Path(scratch), reserve_port()
        (folder / "temporary").mkdir()
        ranks = []
        for rank in range(RANKS):
            arguments = (fault, rank, port, folder, device, prepare)
            ranks.append(_context().Process(target=_run_rank, args=arguments))
            ranks[-1].start()
            cleanup.callback(ranks[-1].kill)
        victim = ranks.pop(fault.victim)
        wait_until((folder / "begun").exists, timeout=120)
        with contextlib.suppress(AssertionError):
            wait_until((folder / "injected").exists, timeout=fault.moment)
        if not (folder / "injected").exists():
            kill_or_freeze(fault, victim.pid, folder)

        for survivor in ranks:
            survivor.join(2 * IN_TIME)
        stuck = "".join(path.read_text() for path in folder.glob("stack-*"))
        assert [rank.exitcode for rank in ranks] == [0] * len(ranks), f"{fault} hangs\n{stuck}"
        victim.kill()
        victim.join()
        outcomes = [pickle.loads(path.read_bytes()) for path in folder.glob("outcome-*")]
        injected = float((folder / "injected").read_text())
        _check_outcomes(fault, outcomes, injected)
        with contextlib.suppress(AssertionError):  # A probe ends once it has imported torch.
            wait_until(lambda: not _stray_processes(folder), timeout=30)
        assert not (strays := _stray_processes(folder)), f"left running: {strays}"
        files = [*(folder / "temporary").glob("anyreduce*"), *Path("/dev/shm").glob("anyreduce*")]
        assert not files, f"left behind: {files}"
        return [(outcome.phase, outcome.when - injected) for outcome in outcomes]


def kill_or_freeze(fault, pid, folder=Path()):
    (folder / "injecting").write_text(str(time.time()))
    (folder / "injecting").rename(folder / "injected")
    psutil.Process(pid).suspend() if fault.frozen else psutil.Process(pid).kill()


def _check_outcomes(fault, outcomes, injected):
    report = "\n".join(f"After {each.when - injected:.1f} s: {each.traceback}" for each in outcomes)
    assert len(outcomes) == RANKS - 1, report
    for outcome in outcomes:
        # No one can know of a death between two groups, and Gloo cannot while it makes a new one.
        unknowable = (fault.backend, outcome.phase) == ("gloo", "new_group")
        timed_out = fault.frozen or unknowable or "to join" in str(outcome.error)
        assert isinstance(outcome.error, anyreduce.CollectiveError), report
        assert 0 <= outcome.when - injected < (IN_TIME if timed_out else AT_ONCE), report
    if fault.backend == "shm":  # Gloo's own errors name addresses.
        assert any(f"rank {fault.victim}" in str(each.error) for each in outcomes), report


def _run_rank(fault, rank, port, folder, device, prepare):
    os.chdir(folder)
    os.dup2(os.open(f"stack-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    logging.getLogger("anyreduce").setLevel(logging.WARNING)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), SOAK_RUN=str(folder))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder / "temporary")
    if fault.probed:
        os.environ["ANYREDUCE_CACHE_DIR"] = str(folder)
    elif fault.backend == "gloo" or device != "cpu":  # The first probe, and CUDA, start slowly.
        anyreduce.init(fault.backend, device).close()
    if prepare:
        prepare(rank)
    file_barrier(RANKS)
    Path("begun").touch()
    threading.Thread(target=_show_stacks_if_stuck, daemon=True).start()
    try:
        for seed in itertools.count():
            with anyreduce.init(fault.backend, device, timeout=TIMEOUT) as group:
                mix(group, 30, seed)
                dist.barrier(dist.new_group(timeout=timedelta(seconds=TIMEOUT)))
    except Exception as error:
        outcome = Outcome(error, time.time(), traceback.format_exc())
        Path(f"outcome-{rank}").write_bytes(pickle.dumps(outcome))


def _show_stacks_if_stuck():
    wait_until(Path("injected").exists, timeout=120)
    faulthandler.dump_traceback_later(IN_TIME)


def _context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload([__name__, "anyreduce._init.api"])
    return multiprocessing.get_context("forkserver")


def _stray_processes(folder):
    everyone = psutil.process_iter(["environ", "cmdline"])
    return [
        process.info["cmdline"]
        for process in everyone
        if (process.info["environ"] or {}).get("SOAK_RUN") == str(folder)
    ]
