"""What may follow `anyreduce run`: any command, and torchrun's options. None imports torch."""

import json
import sys

import pytest

from tests.core.launch.test_run import PRELUDE, REPORTS, posix_only, running
from tests.support.processes import Job, wait_until
from tests.support.pythons import embedded_python, site_packages, virtual_environment

HOOKED = "note('hooked', any('_anyreduce_hook' in str(finder) for finder in sys.meta_path))"
ARGUMENTS = ["--lr=0.1", "a b", "", "x&y", "Zoë 长"]
UNSERVED = "nothing was served, since the hook reached no Python"


def seen_by(*arguments, files=(), mode=0o755):
    """Each rank's arguments and variables, under a command that ends in script.py."""
    with Job() as job:
        (job.folder / "script.py").write_text(f"{PRELUDE}{REPORTS}\n{HOOKED}")
        for name, text in dict(files).items():
            (job.folder / name).parent.mkdir(exist_ok=True)
            (job.folder / name).write_text(text)
            (job.folder / name).chmod(mode)
        process = job.start("-m", "anyreduce", "run", *arguments)
        job.wait()
        assert (process.returncode, job.output()) == (0, "")
        assert {path.read_text() for path in job.folder.glob("hooked-*")} == {"true"}
        return [json.loads(path.read_text())[:2] for path in sorted(job.folder.glob("seen-*"))]


@pytest.mark.wine
@pytest.mark.parametrize(("options", "ranks"), [([], [None]), (["-n", "2"], ["0", "1"])])
def test_a_program_on_the_path(options, ranks):
    seen = seen_by(*options, "python", "script.py", *ARGUMENTS)
    assert [(passed, own.get("RANK")) for passed, own in seen] == [(ARGUMENTS, r) for r in ranks]


@posix_only
@pytest.mark.parametrize("name", ["./train.sh", "train.sh", "train"])
def test_a_shell_script(name):
    files = {name: f'#!/bin/sh\nexec "{sys.executable}" script.py "$@"\n'}
    assert seen_by(name, *ARGUMENTS, files=files)[0][0] == ARGUMENTS


@pytest.mark.wine
@pytest.mark.skipif(sys.platform != "win32", reason="needs cmd.exe")
@pytest.mark.parametrize("typed", ["train.bat", "train"])
def test_a_batch_file(typed):
    arguments = ARGUMENTS[:-1]  # Wine's cmd.exe garbles the last.
    files = {"train.bat": f'@echo off\n"{sys.executable}" script.py %*\n'}
    assert seen_by(typed, *arguments, files=files)[0][0] == arguments


@pytest.mark.parametrize(
    ("typed", "file", "head"),
    [
        ("train", "train", ""),
        ("train", "train", "#!/usr/bin/env python2\n"),
        ("app", "app/__main__.py", ""),
    ],
)
def test_any_file_or_folder_of_python_is_still_run_by_this_python(typed, file, head):
    files = {file: f"{head}exec(open('script.py').read())"}
    assert seen_by(typed, "x", files=files, mode=0o644)[0][0] == ["x"]


def test_a_folder_does_not_hide_a_program_of_its_name():
    assert seen_by("python", "script.py", "x", files={"python/notes": ""})[0][0] == ["x"]


@pytest.mark.wine
@pytest.mark.parametrize("joint", ["-", "_"])
def test_a_pasted_torchrun_line(joint):
    line = "--nnodes=1 --node~rank 0 --nproc~per~node=2 --master~addr localhost --master~port=29731"
    seen = seen_by(*line.replace("~", joint).split(), "script.py", "--master_port=1")
    for rank, (passed, own) in enumerate(seen):
        assert passed == ["--master_port=1"]
        assert (own["RANK"], own["WORLD_SIZE"]) == (str(rank), "2")
        assert (own["MASTER_ADDR"], own["MASTER_PORT"]) == ("localhost", "29731")
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("--standalone", 1),
        ("--standalone --master_port 1 --nnodes 1:1 --nproc 2", 2),
        ("--master-port=0 --max_restarts=0", 1),
        ("--rdzv_backend=c10d --rdzv-endpoint=localhost:0 --rdzv_id=7 --nproc_per_node=2", 2),
        ("--nproc-per-node=2 --no-python python", 2),
    ],
)
def test_torchruns_other_options_for_one_host(line, ranks):
    seen = seen_by(*line.split(), "script.py")
    assert [own["WORLD_SIZE"] for _, own in seen] == [str(ranks)] * ranks
    assert all(int(own["MASTER_PORT"]) > 1023 for _, own in seen)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--nnodes=2 script.py", "anyreduce run torchrun"),
        ("--nnodes 1:4 script.py", "anyreduce run torchrun"),
        ("--node_rank=1 script.py", "anyreduce run torchrun"),
        ("--max-restarts=3 script.py", "anyreduce run torchrun"),
        ("-n 2 --tee=3 script.py", "No such option: --tee"),
        ("--master_port=70000 script.py", "65535"),
        ("no-such-program", "nor such a command on PATH"),
        ("-n 2 torchrun script.py", "torchrun starts the ranks itself"),
    ],
)
def test_bad_input_starts_nothing(arguments, complaint):
    with running(REPORTS, *arguments.split()) as run:
        assert run.finish() == 2
        assert complaint in run.job.output()
        assert "Traceback" not in run.job.output()
        assert run.notes("seen") == []


@posix_only
@pytest.mark.parametrize(
    ("mode", "complaint"), [(0o644, "anyreduce run bash train.sh"), (0o755, "its line endings")]
)
def test_a_shell_script_from_windows(mode, complaint):
    with Job() as job:
        (job.folder / "train.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
        (job.folder / "train.sh").chmod(mode)
        process = job.start("-m", "anyreduce", "run", "train.sh")
        job.wait()
        assert process.returncode == 2
        assert complaint in job.output()


@pytest.mark.wine
@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run(child, env={**os.environ, 'PYTHONPATH': os.environ['OTHER']})",
        "os.environ['PYTHONPATH'] = os.environ['OTHER']; subprocess.run(child)",
    ],
    ids=["env", "environ"],
)
def test_a_parent_that_overwrites_pythonpath(start):
    code = f"""
        if sys.argv[1:]:
            {HOOKED}
            note("path", os.environ["PYTHONPATH"].split(os.pathsep)[1:])
        else:
            child = [sys.executable, __file__, "child"]
            {start}
    """
    with running(code, "script.py", env={"OTHER": "elsewhere"}) as run:
        assert run.finish() == 0
        assert (run.notes("hooked"), run.notes("path")) == ([True], [["elsewhere"]])


@pytest.mark.wine
def test_it_says_so_where_the_hook_reaches_no_python():
    with running(HOOKED, sys.executable, "-I", "script.py") as run:
        assert run.finish() == 0
        assert run.notes("hooked") == [False]
        wait_until(lambda: UNSERVED in run.job.output())  # From a process that outlasts it.
        assert "anyreduce enable" in run.job.output()


def test_it_says_so_where_a_python_with_torch_lacks_anyreduce(tmp_path):
    python = virtual_environment(tmp_path, packages=False)
    (site_packages(tmp_path) / "torch.py").touch()
    with running("import torch", python, "script.py", env={"PYTHONPATH": None}) as run:
        assert run.finish() == 0
        assert f"{python} is not served, since it cannot import anyreduce" in run.job.output()


@pytest.mark.wine
@pytest.mark.parametrize("script", [["script.py"], ["-m", "script"]], ids=" ".join)
def test_an_embedded_python_is_served_and_told_of_its_children(tmp_path, script):
    with Job() as job:
        python = embedded_python(tmp_path, tmp_path)  # A ._pth file cannot name the job's folder.
        for folder in (job.folder, tmp_path):
            (folder / "script.py").write_text(f"{PRELUDE}{HOOKED}\nprint(__name__, sys.argv[1:])")
        process = job.start("-m", "anyreduce", "run", *script, "-m", "x", python=python)
        job.wait()
        assert process.returncode == 0
        assert (job.folder / "hooked-0").read_text() == "true"
        warning, printed = job.output().splitlines()
    assert "ignores PYTHONPATH" in warning
    assert printed == "__main__ ['-m', 'x']"
