"""`nox` runs the tests, and `nox -s example` trains PPO. `nox --list` shows the other lanes."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import nox
import platformdirs
from nox.command import CommandFailed

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from tools.rotation import OLDER_RAYS, SLICES, next_slice
from tools.torch_build import TORCH, NoBuildError, find_build, pip_arguments

PYTHONS = (3, 10), (3, 14)  # The oldest and the newest that both RAY and TORCH have wheels for.
RAY, LIGHTNING = "ray[rllib]==2.61.0", "lightning==2.6.6"
# On Windows, 2.4.0 needs a DLL that it does not ship.
OLDEST_TORCH = "torch==2.4.1" if sys.platform == "win32" else "torch==2.4.0"
OLDEST_FRAMEWORKS = ("ray[rllib]==2.41.0", "lightning==2.4.0", "pytorch-lightning==2.4.0")
NEWEST_TORCH = "torch==2.16.0"
DEAD_GLOO_TORCH = "torch==2.9.1"  # On Windows.
MIDDLE_RAY = "ray[rllib]==2.58.2"  # Unlike either end, its APPO calls barrier() on a thread.
TEST_TOOLS = (
    "hypothesis",
    "msgpack-numpy",
    "numpy",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "torchmetrics",
)
LINTERS = ("import-linter==2.18", "mypy==2.5.0", "nox", "ruff==0.17.8", "types-tabulate")
DREAMER_NEEDS = "pillow"  # Tune imports DreamerV3 too, to find an algorithm by its name.
TORCH_SUITE_NEEDS = "expecttest"
BUILD_NEEDS = "hatchling"  # The README and the notebook install anyreduce, with no index in reach.
JUPYTER_AND_CLI = ("ipykernel", "jsonargparse[signatures]>=4.39,<5")
ACCELERATE, TRANSFORMERS = "accelerate==1.16.0", "transformers==5.27.1"
PROJECTS = ("ultralytics-opencv-headless==8.4.190", "pytorch-ignite==0.5.5")
PEFT = "peft==0.22.0"
FINE_TUNERS = "trl==1.21.0", PEFT, "diffusers==0.44.0", "torchao==0.18.0"
DEEPSPEED, LLAMA_FACTORY = "deepspeed==0.20.4", "llamafactory==0.9.5"
TORCHVISION = "torchvision=0.28"  # The one for TORCH.
VARY_WITH_TORCH = [
    f"tests/core/{name}.py"
    for name in (
        *("test_table", "backends/test_conformance", "backends/test_shards", "ddp/test_wrap"),
        *("c10d/test_cpp_callers", "c10d/test_like_gloo", "c10d/test_overlap"),
        *("c10d/test_torch_distributed", "init/test_probe", "queue/test_background"),
        *("rendezvous/test_waits", "split/test_patches"),
    )
]
TRAINING_ON_CPUS = (
    "tests/core/c10d/test_closing.py::test_a_save_that_nothing_waited_for_is_whole",
    "tests/core/intercept/test_entry_point.py::test_a_script_names_our_backend_with_no_import",
    "tests/core/intercept/test_notices.py::test_fsdp_with_no_layers_named[cpu]",
    "tests/core/intercept/test_starting.py::test_one_group_after_another_on_one_port",
    "tests/core/intercept/test_starting.py::test_ranks_of_which_only_one_is_served[gloo-0]",
    "tests/core/intercept/test_twins.py::test_where_gloo_works_a_program_does_as_without_us",
    "tests/sharding/test_pytorch.py::test_under_init",
    "tests/lightning/strategies/test_fabric.py::test_spawned_ranks_return_the_result_and_the_plan",
    "tests/rllib/test_training.py::test_two_cpu_learners_adapt_to_their_mean_kl_divergence",
)
TRAINING_ON_WINDOWS = (
    "tests/core/intercept/test_serving.py::test_on_the_windows_builds[-n2-nccl]",
    "tests/core/cli/test_run_commands.py::test_a_batch_file",
    "tests/sharding/test_pytorch.py::test_unedited_on_the_windows_builds",
    "tests/lightning/strategies/test_training.py::test_where_gloo_is_dead_stock_fails_and_ours_trains",
)
NOT_ASCII = "tests/core/intercept/test_starting.py::test_a_file_under_a_user_name_that_is_not_ascii"
ON_EVERY_RAY = "tests/rllib/test_table.py", "tests/rllib/test_releases.py", "tests/rllib/fast"
EVERY_TIER = ("-m", "")
ON_TWO_CORES = ("--numprocesses=2", "--dist=loadgroup")

RIGS = Path(__file__).resolve().parent / "tests" / "rigs"
SOURCE_ROOTS = ("plugins", "rllib_ext", "lightning_ext")

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


@nox.session
def tests(session: nox.Session) -> None:
    """The quick tier. Arguments after -- go to pytest."""
    needs = DREAMER_NEEDS, TORCH_SUITE_NEEDS, BUILD_NEEDS, *JUPYTER_AND_CLI
    install(session, RAY, LIGHTNING, *needs, *TEST_TOOLS)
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


@nox.session(python=False)
def rotation(session: nox.Session) -> None:
    """This commit's slice of the tests that CI takes in turn. After --: names, `all` or `list`."""
    if session.posargs == ["list"]:
        print(*(f"{name:20} nox -s {command}" for name, command in SLICES.items()), sep="\n")
        return
    names = list(SLICES) if session.posargs == ["all"] else session.posargs or [next_slice()]
    if unknown := [name for name in names if name not in SLICES]:
        session.error(f"There is no slice {unknown[0]!r}. See nox -s rotation -- list")
    outcomes = {name: run_slice(session, name) for name in names}
    print(*(f"Slice {name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    if failed := [name for name, outcome in outcomes.items() if outcome.startswith("failed")]:
        session.error(f"To run these again: nox -s rotation -- {' '.join(failed)}")


def run_slice(session: nox.Session, name: str) -> str:
    report, started = session.cache_dir / f"slice-{name}.json", time.monotonic()
    command = [sys.executable, "-m", "nox", f"--report={report}", "-s", *shlex.split(SLICES[name])]
    try:
        session.run(*command)
    except CommandFailed:
        outcome = "failed"
    else:
        (only,) = json.loads(report.read_text())["sessions"]
        outcome = "skipped" if only["result"] == "skipped" else "passed"
    return f"{outcome} after {time.monotonic() - started:.0f} s"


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
    install(session, *OLDEST_FRAMEWORKS, DREAMER_NEEDS, *JUPYTER_AND_CLI, *TEST_TOOLS)
    run_pytest(session, *ON_TWO_CORES, "-m", "old_releases", *session.posargs)


@nox.session
def middle_ray(session: nox.Session) -> None:
    """A Ray between the oldest and the newest. Arguments after -- go to pytest."""
    install(session, LIGHTNING, DREAMER_NEEDS, *TEST_TOOLS)
    install_or_skip(session, MIDDLE_RAY)
    run_pytest(session, *ON_TWO_CORES, "tests/rllib", "-m", "old_releases", *session.posargs)


@nox.session
def every_ray(session: nox.Session) -> None:
    """PPO and APPO on each minor release of Ray, or on those after --. Python 3.12 at most."""
    install(session, DREAMER_NEEDS, *TEST_TOOLS)
    failed = []
    for release in session.posargs or OLDER_RAYS:
        undeclared = ["pydantic"] if release == "2.51" else []  # Stock fails to import without it.
        install_or_skip(session, "--upgrade", f"ray[rllib]=={release}.*", *undeclared)
        try:
            run_pytest(session, *ON_EVERY_RAY, "-m", "every_ray")
        except CommandFailed:
            failed.append(release)
    if failed:
        session.error(f"Failed on Ray {', '.join(failed)}.")


@nox.session
def hugging_face(session: nox.Session) -> None:
    """Accelerate and the Trainer, unedited. Apart, since they slow Lightning's import."""
    install(session, ACCELERATE, TRANSFORMERS, PEFT, LIGHTNING, "ipykernel", *TEST_TOOLS)
    files = (
        "tests/core/intercept/test_notebooks.py",
        "tests/core/intercept/test_notices.py",
        "tests/core/intercept/test_serving.py",
        "tests/core/intercept/test_no_distributed.py",
        "tests/sharding",
    )
    run_pytest(session, *ON_TWO_CORES, "-m", "hugging_face", *files, *session.posargs)


@nox.session
def projects(session: nox.Session) -> None:
    """Ultralytics, Ignite and RLlib's own examples, unedited. Needs Linux and micromamba."""
    install_cpu_builds(session, TORCHVISION)
    install(session, RAY, *PROJECTS, *TEST_TOOLS)
    run_pytest(session, "-m", "projects", "tests/projects", *session.posargs)


@nox.session
def fine_tuning(session: nox.Session) -> None:
    """TRL with LoRA, DeepSpeed, and PEFT beside torchao, unedited."""
    install(session, ACCELERATE, TRANSFORMERS, *FINE_TUNERS, DEEPSPEED, *TEST_TOOLS)
    run_pytest(session, "-m", "fine_tuning", "tests/projects/test_fine_tuning.py", *session.posargs)


@nox.session
def llama_factory(session: nox.Session) -> None:
    """LLaMA-Factory, unedited. Apart, since it needs older libraries. Needs micromamba."""
    install_cpu_builds(session, TORCHVISION, "torchaudio=2.10")
    install(session, LLAMA_FACTORY, *TEST_TOOLS)
    tests = "tests/projects/test_fine_tuning.py"
    run_pytest(session, "-m", "llama_factory", tests, *session.posargs)


def install_cpu_builds(session: nox.Session, *packages: str) -> None:
    """Take them from conda-forge. PyPI's need a CUDA build of torch, and simgpu needs the CPU's."""
    tag, found = "".join(map(str, sys.version_info[:2])), list[Path]()
    create = "micromamba create --quiet --yes --no-deps --channel conda-forge"
    for package in packages:  # Apart, since they may have been built for unlike releases of torch.
        conda = Path(session.virtualenv.location, "conda", package.partition("=")[0])
        builds = f"{package}=cpu_py{tag}*", "libstdcxx"
        session.run_install(*create.split(), f"--prefix={conda}", *builds, external=True)
        found += conda.glob("lib/*/site-packages")
    (site_packages(session) / "conda.pth").write_text("\n".join(map(str, found)))
    session.env["LD_PRELOAD"] = str(conda / "lib" / "libstdc++.so.6")


@nox.session(python="3.10", venv_backend="micromamba")
def oldest(session: nox.Session) -> None:
    """The oldest of everything, on CPUs. On Linux, a download of several gigabytes."""
    run_on_another_torch(session, OLDEST_TORCH, *OLDEST_FRAMEWORKS)


@nox.session(python="3.13", venv_backend="micromamba")
def newest(session: nox.Session) -> None:
    """The newest of everything, on CPUs. On Linux, a download of several gigabytes."""
    run_on_another_torch(session, NEWEST_TORCH, RAY, LIGHTNING)


def run_on_another_torch(session: nox.Session, torch: str, *frameworks: str) -> None:
    install_or_skip(session, torch)
    session.install("-e", ".", *frameworks, *TEST_TOOLS)
    tests = *VARY_WITH_TORCH, *TRAINING_ON_CPUS, *session.posargs
    run_pytest(session, *ON_TWO_CORES, *EVERY_TIER, *tests, may_skip=True)  # simgpu needs TORCH.


@nox.session
def installed(session: nox.Session) -> None:
    """The examples, installed from a wheel, an sdist and the last commit, chosen by `-- -k`."""
    torch = install(session, "build", *TEST_TOOLS)
    variables = {"TORCH_REQUIREMENT": json.dumps(torch), "LOOPBACK_ONLY": json.dumps(isolation())}
    arguments = *EVERY_TIER, "tests/installed", *session.posargs
    session.run("python", "-m", "pytest", *arguments, env=variables)


@nox.session(python=False)
def wine(session: nox.Session) -> None:
    """Training, or the tests after --, on a Windows build whose Gloo cannot start.

    Needs Linux, micromamba, and Wine or apt-get. Under Wine, Ray starts only on an idle machine.
    """
    run_under_wine(session, DEAD_GLOO_TORCH, *session.posargs or TRAINING_ON_WINDOWS)


@nox.session(python=False)
def wine_newest(session: nox.Session) -> None:
    """What depends on torch's release, on its newest Windows build. After --: for pytest."""
    tests = *VARY_WITH_TORCH, "tests/core/intercept/test_serving.py", NOT_ASCII
    chosen = "-k", "not test_serving or on_the_windows_builds"
    run_under_wine(session, NEWEST_TORCH, *tests, *chosen, *session.posargs)


def run_under_wine(session: nox.Session, torch: str, *arguments: str) -> None:
    home = platformdirs.user_cache_path("windows-python") / torch.replace("==", "-")
    variables = {"WINDOWS_PYTHON_HOME": str(home), "PYTHONPATH": ":".join(SOURCE_ROOTS)}
    python = str(RIGS / "windows-python")
    frameworks = [RAY, LIGHTNING, "ipykernel"] if torch == DEAD_GLOO_TORCH else []
    own = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    packages = [torch, *frameworks, ACCELERATE, *own, *TEST_TOOLS]
    session.run_install(python, "--setup", *packages, env=variables)
    command = str(RIGS / "loopback-only"), python, "-m", "pytest", *EVERY_TIER, *arguments
    session.run(*command, env=variables)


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


def install_or_skip(session: nox.Session, *arguments: str) -> None:
    """Skip the session if pip cannot get these very packages. Any other failure is one."""
    try:
        session.install(*arguments)
    except CommandFailed:
        try:
            session.install("--dry-run", "--no-deps", *arguments)
        except CommandFailed:
            session.skip(f"pip cannot get {' '.join(arguments)} here")
        raise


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
