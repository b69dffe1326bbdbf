"""`nox` runs the tests, and `nox -s example` trains PPO. `nox --list` shows the other lanes."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nox
import platformdirs
from nox.command import CommandFailed

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from tools.torch_build import TORCH, NoBuildError, find_build, pip_arguments

PYTHONS = (3, 10), (3, 14)  # The oldest and the newest that both RAY and TORCH have wheels for.
RAY, LIGHTNING = "ray[rllib]==2.61.0", "lightning==2.6.6"
# On Windows, 2.4.0 needs a DLL that it does not ship.
OLDEST_TORCH = "torch==2.4.1" if sys.platform == "win32" else "torch==2.4.0"
OLDEST_FRAMEWORKS = ("ray[rllib]==2.41.0", "lightning==2.4.0", "pytorch-lightning==2.4.0")
NEWEST_TORCH = "torch==2.16.0"
DEAD_GLOO_TORCH = "torch==2.9.1"  # On Windows.
SILENT_CPU_RAY = "ray[rllib]==2.42.1"  # The last to ignore a local learner's GPU.
MIDDLE_RAY = "ray[rllib]==2.58.2"  # Unlike either end, its APPO calls barrier() on a thread.
EVERY_RAY = [f"2.{minor}" for minor in range(41, 62)]
TEST_TOOLS = ("hypothesis", "numpy", "pytest", "pytest-timeout", "pytest-xdist", "torchmetrics")
LINTERS = ("import-linter==2.18", "mypy==2.5.0", "nox", "ruff==0.17.8", "types-tabulate")
DREAMER_NEEDS = "pillow"
JUPYTER_AND_CLI = ("ipykernel", "jsonargparse[signatures]>=4.39,<5")
ACCELERATE, TRANSFORMERS = "accelerate==1.16.0", "transformers==5.27.1"
PROJECTS = ("ultralytics-opencv-headless==8.4.190", "pytorch-ignite==0.5.5")
TORCHVISION = "torchvision=0.28"  # The one for TORCH.
VARY_WITH_TORCH = ["conformance", "like_gloo", "probe", "torch_distributed", "waits", "wrap"]
VARY_WITH_TORCH += ["background", "overlap", "shards"]
TRAINING_ON_WINDOWS = (
    "tests/commands/test_serving.py::test_on_the_windows_builds[-n2-nccl]",
    "tests/commands/test_serving.py::test_every_store_of_torchrun_starts_on_the_windows_builds",
    "tests/commands/test_run_commands.py::test_a_batch_file",
    "tests/sharding/test_pytorch.py::test_unedited_on_the_windows_builds",
    "tests/lightning/test_training.py::test_where_gloo_is_dead_stock_fails_and_ours_trains",
)
ON_TWO_CORES = ("--numprocesses=2", "--dist=loadgroup")

RIGS = Path(__file__).resolve().parent / "tests" / "rigs"
SOURCE_ROOTS = ("plugins", "rllib_ext", "lightning_ext")

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite. Arguments after -- go to pytest."""
    install(session, RAY, LIGHTNING, DREAMER_NEEDS, *JUPYTER_AND_CLI, *TEST_TOOLS)
    run_pytest(session, *ON_TWO_CORES, *session.posargs)


@nox.session
def example(session: nox.Session) -> None:
    """PPO in RLlib. Arguments after -- go to the example."""
    install(session, RAY)
    session.run("python", "examples/ppo_rllib.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code. On the source, strict mypy, and which module may import which."""
    install(session, RAY, LIGHTNING, *LINTERS)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-logo")


@nox.session
def soak(session: nox.Session) -> None:
    """Long use, and ranks that are killed or frozen. Arguments after -- go to the soak."""
    install(session, *TEST_TOOLS)
    session.run(*isolation(), "python", "-m", "tests.soak", *session.posargs, external=True)


@nox.session
def soak_rllib(session: nox.Session) -> None:
    """PPO, whose learners are killed again and again. Arguments after -- go to the soak."""
    install(session, RAY, *TEST_TOOLS)
    command = ["python", "-m", "tests.soak.learners", *session.posargs]
    session.run(*isolation(), *command, external=True)


@nox.session
def mutations(session: nox.Session) -> None:
    """Breaks the source on purpose, in one place at a time. A test must fail for each."""
    install(session, RAY, LIGHTNING, *TEST_TOOLS)
    session.run(*isolation(), "python", "-m", "tests.mutations", *session.posargs, external=True)


@nox.session
def rehearsal(session: nox.Session) -> None:
    """All the checks for real GPUs, on two simulated ones. Arguments after -- go to pytest."""
    install(session, RAY, LIGHTNING, DREAMER_NEEDS, *TEST_TOOLS)
    folder = os.path.join(session.virtualenv.location, "evidence")
    shutil.rmtree(folder, ignore_errors=True)  # Or it would go on from the last rehearsal.
    simulated = ["python", str(RIGS / "simgpu" / "simgpu"), "--gpus=2"]
    command = ["python", "-m", "tests.evidence", folder, "--seconds=inf", "--", *session.posargs]
    session.run(*isolation(), *simulated, *command, external=True)


@nox.session
def old_frameworks(session: nox.Session) -> None:
    """The oldest Ray and Lightning, on the torch that simgpu needs. Python 3.12 at most."""
    install(session, *OLDEST_FRAMEWORKS, *JUPYTER_AND_CLI, *TEST_TOOLS)
    run_pytest(session, *ON_TWO_CORES, "-m", "old_releases")
    session.install(SILENT_CPU_RAY)
    run_pytest(session, "tests/rllib", "-k", "one_gpu")


@nox.session
def middle_ray(session: nox.Session) -> None:
    """A Ray between the oldest and the newest. Arguments after -- go to pytest."""
    install(session, MIDDLE_RAY, LIGHTNING, *TEST_TOOLS)
    run_pytest(session, "tests/rllib", "-m", "every_ray or old_releases", *session.posargs)


@nox.session
def every_ray(session: nox.Session) -> None:
    """PPO and APPO on each minor release of Ray, or on those after --. Python 3.12 at most."""
    install(session, *TEST_TOOLS)
    failed = []
    for release in session.posargs or EVERY_RAY:
        undeclared = ["pydantic"] if release == "2.51" else []  # Stock fails to import without it.
        session.install("--upgrade", f"ray[rllib]=={release}.*", *undeclared)
        try:
            run_pytest(session, "tests/rllib/test_releases.py", "-m", "every_ray")
        except CommandFailed:
            failed.append(release)
    if failed:
        session.error(f"Failed on Ray {', '.join(failed)}.")


@nox.session
def hugging_face(session: nox.Session) -> None:
    """Accelerate and the Trainer, unedited. Apart, since they slow Lightning's import."""
    install(session, ACCELERATE, TRANSFORMERS, LIGHTNING, *TEST_TOOLS)
    files = "tests/commands/test_serving.py", "tests/commands/test_one_process.py", "tests/sharding"
    run_pytest(session, "-m", "hugging_face", *files, *session.posargs)


@nox.session
def torch_suite(session: nox.Session) -> None:
    """torch's own distributed tests, over shm, our Gloo and stock's, chosen by `-- -k`."""
    install(session, "expecttest", *TEST_TOOLS)
    run_pytest(session, "-m", "torch_suite", "tests/torch_suite", *session.posargs)


@nox.session
def projects(session: nox.Session) -> None:
    """Ultralytics, Ignite and RLlib's own examples, unedited. Needs Linux and micromamba."""
    # PyPI's torchvision needs a CUDA build of torch, and simgpu needs the CPU's.
    conda, tag = Path(session.virtualenv.location, "conda"), "".join(map(str, sys.version_info[:2]))
    create = f"micromamba create --quiet --yes --no-deps --channel conda-forge --prefix={conda}"
    session.run_install(*create.split(), f"{TORCHVISION}=cpu_py{tag}*", "libstdcxx", external=True)
    (site_packages(session) / "conda.pth").write_text(str(next(conda.glob("lib/*/site-packages"))))
    install(session, RAY, *PROJECTS, *TEST_TOOLS)
    session.env["LD_PRELOAD"] = str(conda / "lib" / "libstdc++.so.6")
    run_pytest(session, "-m", "projects", "tests/projects", *session.posargs)


@nox.session(python="3.10")
def oldest(session: nox.Session) -> None:
    """The oldest of everything. On Linux, a download of several gigabytes."""
    session.install("-e", ".", OLDEST_TORCH, *OLDEST_FRAMEWORKS, *JUPYTER_AND_CLI, *TEST_TOOLS)
    run_pytest(session, *session.posargs, may_skip=True)


@nox.session(python="3.13")
def newest(session: nox.Session) -> None:
    """The newest of everything. On Linux, a download of several gigabytes."""
    session.install("-e", ".", NEWEST_TORCH, RAY, LIGHTNING, DREAMER_NEEDS, *TEST_TOOLS)
    session.install(*JUPYTER_AND_CLI)
    run_pytest(session, *session.posargs, may_skip=True)


@nox.session
def installed(session: nox.Session) -> None:
    """The examples, installed from a wheel, an sdist and the last commit, chosen by `-- -k`."""
    torch = install(session, "build", *TEST_TOOLS)
    variables = {"TORCH_REQUIREMENT": json.dumps(torch), "LOOPBACK_ONLY": json.dumps(isolation())}
    session.run("python", "-m", "pytest", "tests/installed", *session.posargs, env=variables)


@nox.session(python=False)
@nox.parametrize("torch", [DEAD_GLOO_TORCH, NEWEST_TORCH], ids=["dead_gloo", "newest"])
def wine(session: nox.Session, torch: str) -> None:
    """The core on real Windows builds. Needs Linux, micromamba, and Wine or apt-get."""
    if session.posargs:
        run_under_wine(session, torch, *session.posargs)
    elif torch == DEAD_GLOO_TORCH:
        run_under_wine(session, torch, "tests/core", "tests/rigs/test_other_systems.py")
        run_under_wine(session, torch, "-m", "wine", "tests/commands", "-k", "not test_verify")
    else:
        run_under_wine(session, torch, *(f"tests/core/test_{name}.py" for name in VARY_WITH_TORCH))
        run_under_wine(session, torch, "-m", "wine", "tests/commands/test_serving.py")


@nox.session(python=False)
def wine_training(session: nox.Session) -> None:
    """The short form of the other two: training on a Windows build whose Gloo cannot start."""
    run_under_wine(session, DEAD_GLOO_TORCH, *TRAINING_ON_WINDOWS)


@nox.session(python=False)
def wine_frameworks(session: nox.Session) -> None:
    """Lightning and RLlib on the Windows builds. Under Wine, Ray starts only on an idle machine."""
    run_under_wine(session, DEAD_GLOO_TORCH, "-m", "wine", "tests/lightning", "tests/rllib")
    run_under_wine(session, DEAD_GLOO_TORCH, "-m", "wine", "tests/commands/test_verify.py")


def run_under_wine(session: nox.Session, torch: str, *arguments: str) -> None:
    home = platformdirs.user_cache_path("windows-python") / torch.replace("==", "-")
    variables = {"WINDOWS_PYTHON_HOME": str(home), "PYTHONPATH": ":".join(SOURCE_ROOTS)}
    python = str(RIGS / "windows-python")
    frameworks = [RAY, LIGHTNING, "ipykernel"] if torch == DEAD_GLOO_TORCH else []
    own = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    packages = [torch, *frameworks, ACCELERATE, *own, *TEST_TOOLS]
    session.run_install(python, "--setup", *packages, env=variables)
    session.run(str(RIGS / "loopback-only"), python, "-m", "pytest", *arguments, env=variables)


def install(session: nox.Session, *requirements: str) -> list[str]:
    """Returns the arguments that pip found torch with.

    The sessions share one torch: it is large, and simgpu is compiled for each copy.
    """
    require_supported_python(session)
    try:
        build = find_build()
    except NoBuildError as error:
        session.error(str(error).removesuffix("."))  # nox adds its own.
    version = f"{TORCH.replace('==', '-')}-{sys.implementation.cache_tag}"
    shared = session.cache_dir.resolve() / f"{version}-{build}"
    if not (note := shared / "requirement.json").exists():
        torch = install_torch(session, build, "--upgrade", f"--target={shared}")
        note.write_text(json.dumps(torch))
    packages = site_packages(session)
    (packages / "shared-torch.pth").write_text(os.path.relpath(shared, packages))
    session.install("-e", ".", *requirements)
    return list(json.loads(note.read_text()))


def site_packages(session: nox.Session) -> Path:
    scheme = "nt" if os.name == "nt" else "posix_prefix"
    return Path(sysconfig.get_path("purelib", scheme, {"base": session.virtualenv.location}))


def require_supported_python(session: nox.Session) -> None:
    if not PYTHONS[0] <= sys.version_info[:2] <= PYTHONS[1]:
        oldest, newest = (f"{major}.{minor}" for major, minor in PYTHONS)
        python = "py -3.13" if sys.platform == "win32" else "python3.13"
        session.error(
            f"{RAY} and {TORCH} have wheels for Python {oldest} to {newest}, and this is "
            f"{sys.version.split()[0]}.\nInstall one of those, and run nox with it, such as: "
            f"{python} -m pip install nox, then {python} -m nox --reuse-venv=no -s {session.name}"
        )


def install_torch(session: nox.Session, build: str, *options: str) -> list[str]:
    if build == "cpu" and sys.platform == "linux":  # pip's own index may mirror this build.
        with contextlib.suppress(CommandFailed):
            session.install(*options, *(torch := [f"{TORCH}+cpu"]))
            return torch
    session.install(*options, *(torch := pip_arguments(build)))
    return torch


def run_pytest(session: nox.Session, *arguments: str, may_skip: bool = False) -> None:
    # Without bytecode, each of several hundred processes would compile our source.
    variables = {"PYTHONDONTWRITEBYTECODE": "", **({"CI": ""} if may_skip else {})}
    session.run(*isolation(), "python", "-m", "pytest", *arguments, env=variables, external=True)


def isolation() -> list[str]:
    """Where this is empty, tests/conftest.py alone keeps the tests on loopback."""
    rig = str(RIGS / "loopback-only")
    return [rig] if sys.platform == "linux" and succeeds(rig, "true") else []


def succeeds(program: str, *arguments: str) -> bool:
    found = shutil.which(program)
    return bool(found) and not subprocess.run([program, *arguments], capture_output=True).returncode
