"""The rotation: all that .ci/run leaves out, in slices of which each run of it takes one."""

import subprocess

EXHAUSTIVE_SLICES = 16
# Every minor release but the newest, which the tiers run on.
OLDER_RAYS = [f"2.{minor}" for minor in range(41, 61)]
# Of these, only the tests marked `wine` run there.
_COMMANDS = [f"tests/core/{name}" for name in ("cli", "intercept", "launch")]
_REST_OF_THE_CORE = " ".join(["tests/core", *(f"--ignore={folder}" for folder in _COMMANDS)])
_MARKED = " ".join([*_COMMANDS, "tests/rigs", "tests/sharding"])
_REHEARSE_COMMANDS = "rehearsal -- tests/gpu/test_commands.py"


def _in_parts(name: str, command: str, count: int) -> dict[str, str]:
    return {f"{name}-{part}": f"{command} --slice={part}/{count}" for part in range(1, count + 1)}


# Each slice's arguments to `nox -s`.
SLICES = {
    **_in_parts("exhaustive", "tests -- -m exhaustive", EXHAUSTIVE_SLICES),
    **{
        f"rays-from-{OLDER_RAYS[first]}": f"every_ray -- {' '.join(OLDER_RAYS[first : first + 2])}"
        for first in range(0, len(OLDER_RAYS), 2)
    },
    "old-frameworks": "old_frameworks -- -m 'old_releases and not quick'",
    "middle-ray": "middle_ray",
    **_in_parts("oldest", "oldest --", 2),
    **_in_parts("newest", "newest --", 2),
    "hugging-face": "hugging_face",
    "projects": "projects -- -k 'not ultralytics'",
    "fine-tuning": "fine_tuning",
    "llama-factory": "llama_factory",
    "installed": "installed -- -k 'not wheel'",
    **_in_parts("wine-core", f"wine -- {_REST_OF_THE_CORE}", 4),
    "wine-commands": f"wine -- -m wine {_MARKED} -k 'not verify'",
    "wine-frameworks": "wine -- -m wine tests/lightning tests/rllib",
    "wine-verify": "wine -- -m wine tests/core/cli/test_verify.py",
    **_in_parts("wine-newest", "wine_newest --", 6),
    "soak-shm": "soak -- --only cpu first_gpu sharded hierarchical",
    "soak-gloo-and-cycles": "soak -- --only gloo cycles",
    "soak-faults": "soak -- --only faults",
    "soak-rllib": "soak_rllib",
    "rehearsal-sharding": f"{_REHEARSE_COMMANDS} -k sharding",
    "rehearsal-benchmarks": f"{_REHEARSE_COMMANDS} -k 'benchmark and not sharding'",
    "rehearsal-commands": f"{_REHEARSE_COMMANDS} -k 'not (benchmark or sharding)'",
    "rehearsal-core": "rehearsal -- tests/gpu/test_core.py",
    "rehearsal-frameworks": "rehearsal -- tests/gpu -k 'not (test_commands.py or test_core.py)'",
}


def next_slice() -> str:
    """Return the slice for this commit. The commit after it gets the one that follows."""
    commits = subprocess.check_output(["git", "rev-list", "--count", "HEAD"])
    return list(SLICES)[int(commits) % len(SLICES)]
