"""The launcher. Most of these scripts import no torch, and neither does it."""

import contextlib
import json
import os
import signal
import sys
import textwrap
import time

import psutil
import pytest

from tests.support.machines import Host
from tests.support.processes import Job, wait_until

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")

PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
RANK = int(os.environ.get("RANK", 0))
def note(name, value=""):
    (draft := pathlib.Path(f"draft-{RANK}")).write_text(json.dumps(value))
    draft.replace(f"{name}-{RANK}")
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""
REPORTS = "note('seen', [sys.argv[1:], dict(os.environ), 'torch' in sys.modules])"
# The helper is in a session of its own, and its parent has exited.
LEAVES_A_DAEMON = """
    sleep = [sys.executable, "-uc", "import os, time; print(os.getpid()); time.sleep(600)"]
    popen = f"s.Popen({sleep}, stdout=s.PIPE, start_new_session=True)"
    start = f"import subprocess as s; print(int({popen}.stdout.readline()))"
    daemon = int(subprocess.check_output([sys.executable, "-c", start]))
    note("pids", [os.getpid(), daemon])
"""


class Run:
    def __init__(self, job, code, arguments):
        self.job = job
        (job.folder / "script.py").write_text(PRELUDE + textwrap.dedent(code))
        self.launcher = job.start("-m", "anyreduce", "run", *arguments)

    def finish(self):
        self.job.wait()
        return self.launcher.returncode

    def notes(self, name):
        return [json.loads(path.read_text()) for path in sorted(self.job.folder.glob(f"{name}-*"))]

    def wait_for_both_ranks(self):
        wait_until(lambda: len(self.notes("pids")) == 2)

    def left_behind(self):
        found = []
        for pid in (pid for pids in self.notes("pids") for pid in pids):
            with contextlib.suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


@contextlib.contextmanager
def running(code, *arguments, **options):
    with Job(**options) as job:
        run = Run(job, code, arguments or ("-n", "2", "script.py"))
        try:
            yield run
        finally:
            for process in run.left_behind():
                process.kill()


@pytest.mark.wine
@pytest.mark.parametrize("script", [["script.py"], ["-m", "script"]], ids=" ".join)
def test_ranks_get_torchruns_variables_and_their_arguments_untouched(script):
    arguments = ["-n", "5", "--", "--help", "-m", "", "a b", "*", "%PATH%", "~", '"', "Zoë 长"]
    with running(REPORTS, "-n", "3", *script, *arguments) as run:
        assert run.finish() == 0
        seen = run.notes("seen")
        assert run.job.output() == ""
    assert [(passed, has_torch) for passed, _, has_torch in seen] == [(arguments, False)] * 3
    for rank, (_, variables, _) in enumerate(seen):
        assert variables["RANK"] == variables["LOCAL_RANK"] == str(rank)
        assert variables["WORLD_SIZE"] == variables["LOCAL_WORLD_SIZE"] == "3"
        assert (variables["GROUP_RANK"], variables["MASTER_ADDR"]) == ("0", "127.0.0.1")
        assert variables["MASTER_PORT"] == seen[0][1]["MASTER_PORT"]


def test_without_n_the_script_runs_once_as_no_rank():
    with running(REPORTS + "; sys.exit(7)", "script.py") as run:
        assert run.finish() == 7
        ((_, variables, _),) = run.notes("seen")
    assert not {"RANK", "WORLD_SIZE", "MASTER_PORT"} & variables.keys()


def test_auto_starts_a_rank_on_each_gpu_and_needs_no_torch_distributed():
    code = """
        import anyreduce, torch
        with anyreduce.init() as group:
            note("sum", [str(group.device), group.all_reduce(torch.tensor(RANK)).item()])
    """
    host = Host(4, distributed=False, mask="3,0,1")
    with running(code, "-n", "auto", "script.py", host=host) as run:
        assert run.finish() == 0
        assert run.notes("sum") == [["cuda:0", 3], ["cuda:1", 3], ["cuda:2", 3]]


@pytest.mark.wine
def test_the_first_failure_stops_the_rest_and_gives_the_exit_code():
    code = """
    if RANK == 1:
        wait_for("pids-0")
        sys.exit(42)
    time.sleep(600)
    """
    with running(LEAVES_A_DAEMON + code) as run:
        assert run.finish() == 42
        assert "rank 1 failed first, with exit code 42" in run.job.output()
        assert len(run.notes("pids")) == 2
        assert run.left_behind() == []


@posix_only
def test_with_stats_run_dies_of_the_commands_signal():
    with running("signal.raise_signal(signal.SIGTERM)", "--stats", "script.py") as run:
        assert run.finish() == -signal.SIGTERM


@posix_only
def test_a_crash_is_reported_by_its_signal():
    with running("RANK and signal.raise_signal(signal.SIGKILL)") as run:
        assert run.finish() == 128 + signal.SIGKILL
        assert "rank 1 failed first, with SIGKILL" in run.job.output()


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_rank_that_only_lost_its_peer_is_not_blamed_though_it_exits_first(backend):
    code = f"""
        import torch, torch.distributed as dist
        dist.init_process_group("{backend}")
        dist.all_reduce(torch.ones(1))
        if RANK == 1:
            dist.destroy_process_group()
            wait_for("pids-0")
            while __import__("psutil").pid_exists(json.load(open("pids-0"))[0]):
                time.sleep(0.02)
            sys.exit(5)
        note("pids", [os.getpid()])
        dist.all_reduce(torch.ones(1))
    """
    with running(code) as run:
        assert run.finish() == 5
        assert "rank 1 failed first" in run.job.output()


@posix_only
def test_ctrl_c_reaches_each_rank_once_and_lets_it_save():
    code = """
    try:
        note("waiting")
        time.sleep(600)
    except KeyboardInterrupt:
        time.sleep(0.5)
        note("saved")
    """
    with running(LEAVES_A_DAEMON + code) as run:
        wait_until(lambda: len(run.notes("waiting")) == 2)
        os.killpg(run.launcher.pid, signal.SIGINT)  # As a terminal does.
        assert run.finish() == 130
        assert len(run.notes("saved")) == 2
        assert run.left_behind() == []


@posix_only
@pytest.mark.parametrize("options", [[], ["--stats"]], ids=str)
def test_a_script_that_runs_once_handles_signals_as_under_plain_python(options):
    code = """
        signal.signal(signal.SIGUSR1, lambda *_: note("checkpoint"))
        try:
            note("waiting")
            time.sleep(600)
        except KeyboardInterrupt:
            note("evaluated")
    """
    with running(code, *options, "script.py") as run:
        wait_until(lambda: run.notes("waiting"))
        run.launcher.send_signal(signal.SIGUSR1)
        wait_until(lambda: run.notes("checkpoint"))
        run.launcher.send_signal(signal.SIGINT)
        assert run.finish() == 0
        assert run.notes("evaluated")


SAVES_SLOWLY = """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: note("signalled"))
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    note("pids", [os.getpid(), worker.pid])
    wait_for("may-save")
    print("saving", flush=True)
    note("saved", worker.poll())
    worker.kill()
"""
# The limit that holds after a failure, made so short that a signal would meet it too.
IMPATIENT = "from anyreduce._launch import script; script.STOP_TIMEOUT = script.GRACE = 0"


@posix_only
@pytest.mark.parametrize(
    "command", [["script.py"], ["sh", "-c", "python script.py | cat"]], ids=str
)
def test_whoever_sends_sigterm_sets_the_deadline_and_a_ranks_workers_live_on(command, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(IMPATIENT)
    with running(SAVES_SLOWLY, "-n2", *command, env={"PYTHONPATH": tmp_path}) as run:
        run.wait_for_both_ranks()
        run.launcher.terminate()
        wait_until(lambda: len(run.notes("signalled")) == 2 and "waiting for" in run.job.output())
        for number in (signal.SIGTERM, signal.SIGHUP):
            run.launcher.send_signal(number)
        time.sleep(0.3)
        (run.job.folder / "may-save").touch()
        assert run.finish() == 128 + signal.SIGTERM
        assert run.notes("saved") == [None, None]


@pytest.mark.wine
@pytest.mark.parametrize("options", [["-n2"], ["--stats"], []], ids=str)
def test_a_job_that_ends_well_may_leave_a_process_running(options):
    with running(LEAVES_A_DAEMON, *options, "script.py") as run:
        assert run.finish() == 0
        assert len(run.left_behind()) == len(run.notes("pids")) > 0


IGNORES_SIGNALS = """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
"""


@posix_only
def test_a_second_ctrl_c_kills_ranks_that_do_not_stop():
    with running(IGNORES_SIGNALS + LEAVES_A_DAEMON + "    time.sleep(600)") as run:
        run.wait_for_both_ranks()
        run.launcher.send_signal(signal.SIGINT)
        wait_until(lambda: "Ctrl-C kills it now" in run.job.output())
        run.launcher.send_signal(signal.SIGINT)
        assert run.finish() == 130
        assert run.left_behind() == []


@pytest.mark.wine
def test_nothing_outlives_a_launcher_that_is_killed():
    with running(IGNORES_SIGNALS + LEAVES_A_DAEMON + "    time.sleep(600)") as run:
        run.wait_for_both_ranks()
        assert len(run.left_behind()) == 4
        helpers = psutil.Process(run.launcher.pid).children()
        run.launcher.kill()
        wait_until(lambda: not run.left_behind())
        for helper in helpers:
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_until(lambda helper=helper: helper.status() == psutil.STATUS_ZOMBIE)


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with running("note('seen', sys.customized)", env={"PYTHONPATH": path}) as run:
        assert run.finish() == 0
        assert run.notes("seen") == [True, True]


@pytest.mark.parametrize(
    ("arguments", "env", "complaint"),
    [
        ("-n 0 script.py", {}, "-n="),
        ("-n two script.py", {}, "auto"),
        ("-n 2 missing.py", {}, "There is no file missing.py"),
        ("-n 2 script.py", {"RANK": 0, "WORLD_SIZE": 4}, "already one of 4 ranks"),
    ],
)
def test_bad_input_starts_nothing(arguments, env, complaint):
    with running(REPORTS, *arguments.split(), env=env) as run:
        assert run.finish() == 2
        assert complaint in run.job.output()
        assert "Traceback" not in run.job.output()
        assert run.notes("seen") == []
