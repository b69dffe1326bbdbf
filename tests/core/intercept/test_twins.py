"""A program under `anyreduce run` against its twin: the bare command, or itself over NCCL."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

from anyreduce._rendezvous.sockets import reserve_port
from tests.core.intercept.test_serving import SCRIPTS, WINDOWS_PC, train
from tests.core.launch.test_run import posix_only
from tests.support.machines import Host
from tests.support.processes import Job, wait_until

RUN = ("-m", "anyreduce", "run")
PRELUDE = "import os, pathlib, signal, subprocess, sys, time\n"
WAITS = "pathlib.Path('ready').touch()\nwhile not os.path.exists('signalled'): time.sleep(0.01)\n"
CHILD = "child = subprocess.Popen(['sleep', '60'])\n"
SAVES = "pathlib.Path('saved').write_text(str(child.poll())); child.kill()"
# Each program, and the signals that the test sends to its process, or if negative to its group.
PROGRAMS = {
    "exits": ("print(sys.argv[1:], input()); print('two', file=sys.stderr); sys.exit(7)", []),
    "raises": ("print('before'); 1 / 0", []),
    "crashes": ("signal.raise_signal(signal.SIGKILL)", []),
    "is terminated": (WAITS, [15]),
    "saves on SIGTERM": (f"signal.signal(15, lambda *_: 0)\n{CHILD}{WAITS}{SAVES}", [15, 15]),
    "ignores SIGHUP": (f"signal.signal(1, signal.SIG_IGN)\n{CHILD}{WAITS}{SAVES}", [1]),
    "hears Ctrl-C once": (
        f"signal.signal(2, lambda *_: print('heard'))\n{WAITS}time.sleep(0.2)",
        [-2],
    ),
    "hears an alarm": (f"signal.signal(14, lambda *_: print('heard'))\n{WAITS}", [14]),
    "leaves a copy running": ("subprocess.Popen('sleep 0.3; echo whole > saved', shell=True)", []),
    "looks around": (
        "import psutil; print(os.getsid(0) == os.getpid(), psutil.Process().children())\n"
        "print(os.listdir('/dev/fd'), signal.pthread_sigmask(0, []), sys.stdout.write_through)",
        [],
    ),
}


def outcome_of(folder, command, signals=()):
    folder.mkdir()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **pipes) as job:
        try:
            for number in signals:
                wait_until((folder / "ready").exists)
                os.kill(job.pid if number > 0 else -job.pid, abs(number))
            (folder / "signalled").touch()
            output = job.communicate("typed\n", timeout=60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    return job.returncode, output, {path.name: path.read_text() for path in folder.iterdir()}


@posix_only
@pytest.mark.parametrize("name", PROGRAMS)
def test_signals_and_endings_are_those_of_the_bare_command(name, tmp_path):
    code, signals = PROGRAMS[name]
    (script := tmp_path / "script.py").write_text(PRELUDE + code)
    bare = outcome_of(tmp_path / "bare", [sys.executable, script, "a b"], signals)
    assert outcome_of(tmp_path / "run", [sys.executable, *RUN, script, "a b"], signals) == bare


@posix_only
def test_a_pipeline_ends_as_in_the_shell(tmp_path):
    command = ["sh", "-c", f"yes | head -1; '{sys.executable}' -c pass"]
    bare = outcome_of(tmp_path / "bare", command)
    assert outcome_of(tmp_path / "run", [sys.executable, *RUN, *command]) == bare


def outcomes_over_gloo(*under):
    with Job() as job:
        job.start(*under, SCRIPTS / "over_gloo.py", python=sys.executable)
        job.wait()
        outcomes = json.loads((job.folder / "outcomes.json").read_text())
    for outcome in outcomes.values():
        # Not C++'s log, the frames of a traceback, or the advice at its end.
        left_out = r"\[[WE]\d{3,4} | |frame #|Exception raised"
        if "Traceback" in outcome["stderr"]:  # Python 3.10 shows the advice as a cause.
            left_out += "|(RuntimeError: )?anyreduce: |The above exception"
        lines = outcome["stderr"].splitlines()
        outcome["stderr"] = [line for line in lines if line and not re.match(left_out, line)]
    return outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses a second loopback address")
def test_where_gloo_works_a_program_does_as_without_us():
    bare, ours = outcomes_over_gloo(), outcomes_over_gloo(*RUN)
    assert [name for name in bare if bare[name]["exit code"]] == ["fails_with_no_launcher"]
    for name in bare:
        assert ours[name] == bare[name], name


@pytest.mark.parametrize(
    ("host", "served"), [(WINDOWS_PC, 4), (Host(2, nccl="corrupts"), 3)], ids=str
)
def test_a_served_script_sees_what_it_would_over_nccl(host, served):
    def ports():
        return {"PORTS": " ".join(str(reserve_port()) for _ in range(4))}

    script = SCRIPTS / "observes_nccl.py"
    with Job(host=Host(2, nccl="working"), env=ports()) as job:
        for rank in range(2):
            job.start(script, env={"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"})
        job.wait()
        expected = [torch.load(job.folder / f"rank-{rank}.pt") for rank in range(2)]
    raising = {
        name
        for (asked, name), seen in expected[0].items()
        if asked == "nccl" and "raises" in str(seen)
    }
    assert raising == {
        *("bad hook", "monitored_barrier", "no such rank", "not a tensor", "twice"),
        "save_in_the_background",
    }
    found, output = train("-n2", script, host=host, env=ports())
    assert output.count("anyreduce: init_process_group") == served
    for ours, stock in zip(found, expected, strict=True):
        assert {key: seen for key, seen in ours.items() if seen != stock[key]} == {}
