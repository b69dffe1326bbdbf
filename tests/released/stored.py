"""The files that each release stored, and what is compared when they are opened."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def unpacked(release, name, folder):
    """A copy of what was stored as `name`, and what it held at the time."""
    shutil.unpack_archive(release / f"{name}.zip", folder)
    return Path(folder, name), json.loads(Path(folder, "expected.json").read_text())


def plain(value):
    """As JSON would give it back."""
    return json.loads(json.dumps(value, default=lambda array: np.asarray(array).tolist()))


def learner_state(learner):
    state = learner.get_state()
    return plain(
        {
            "weights": state["rl_module"],
            "optimizer": {name: each["state"] for name, each in state["optimizer"].items()},
            "kl_coefficient": learner.curr_kl_coeffs_per_module["default_policy"].item(),
        }
    )


def learner_states(algorithm):
    return [each.get() for each in algorithm.learner_group.foreach_learner(learner_state)]


def json_keys(value, path=""):
    """Each key of a document, as a path in which the items of a list are one."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, f"{path}[]")}
    if isinstance(value, dict):
        inner = (json_keys(item, f"{path}.{name}") for name, item in value.items())
        return {f"{path}.{name}" for name in value}.union(*inner)
    return set()


def missing_keys(name, report):
    """Those that a release had in its file `name`, and that `report` lacks."""
    released = (json_keys(json.loads((release / name).read_text())) for release in RELEASES)
    return set().union(*released) - json_keys(report)
