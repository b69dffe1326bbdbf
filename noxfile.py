"""`nox` runs the tests, `nox -s example` trains PPO, and `nox -s lint` checks the code."""

import shutil
import subprocess
import sys
from pathlib import Path

import nox
from nox.command import CommandFailed

TORCH = "2.13.0"
RAY, OLDEST_RAY = "ray[rllib]==2.61.0", "ray[rllib]==2.42.1"
LIGHTNING = "lightning==2.6.6"
TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout")
TORCH_INDEX = "https://download.pytorch.org/whl"
LOOPBACK_ONLY = Path(__file__).parent / "tests" / "rigs" / "loopback-only"

nox.options.sessions = ["tests", "oldest_ray"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


@nox.session
def tests(session: nox.Session) -> None:
    """The whole suite, on the tested versions. Arguments after -- go to pytest."""
    install(session, RAY, LIGHTNING, *TEST_TOOLS)
    run_pytest(session, *session.posargs)


@nox.session
def oldest_ray(session: nox.Session) -> None:
    """The RLlib tests that depend on Ray's version, on the oldest one tested."""
    if sys.version_info >= (3, 13):
        session.skip(f"{OLDEST_RAY} has no wheel for this Python")
    install(session, OLDEST_RAY, *TEST_TOOLS)
    run_pytest(session, "-m", "oldest_ray", "tests/rllib")


@nox.session
def example(session: nox.Session) -> None:
    """PPO in RLlib. Arguments after -- go to the example."""
    install(session, RAY)
    session.run("python", "examples/ppo_rllib.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and strict mypy on the source."""
    install(session, RAY, LIGHTNING, "mypy==2.5.0", "nox", "ruff==0.17.8")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


def install(session: nox.Session, *requirements: str) -> None:
    if sys.platform == "darwin" or (has_nvidia_gpu() and sys.platform != "win32"):
        session.install(f"torch=={TORCH}")
    elif has_nvidia_gpu():  # For Windows, PyPI has only the CPU build.
        session.install(f"torch=={TORCH}", "--index-url", f"{TORCH_INDEX}/cu130")
    else:  # Small, and what simgpu needs.
        try:
            session.install(f"torch=={TORCH}+cpu")
        except CommandFailed:
            session.install(f"torch=={TORCH}+cpu", "--index-url", f"{TORCH_INDEX}/cpu")
    session.install("-e", ".", *requirements)


def run_pytest(session: nox.Session, *arguments: str) -> None:
    # Elsewhere, tests/conftest.py alone keeps the tests on loopback.
    isolated = sys.platform == "linux" and succeeds(str(LOOPBACK_ONLY), "true")
    prefix = [str(LOOPBACK_ONLY)] if isolated else []
    session.run(*prefix, "python", "-m", "pytest", *arguments, external=True)


def has_nvidia_gpu() -> bool:
    return succeeds("nvidia-smi", "-L")


def succeeds(program: str, *arguments: str) -> bool:
    found = shutil.which(program)
    return bool(found) and not subprocess.run([program, *arguments], capture_output=True).returncode
