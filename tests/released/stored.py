"""The files that each release stored, and what is compared when they are opened."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.txt"))
_PICKLE_IN_TEXT = re.compile(rb'"(800[2-5](?:[0-9a-f]{2})+2e)\\*"')  # As Tune has them in JSON.


def each_release_with(name):
    having = [release for release in RELEASES if (release / name).exists()]
    assert having
    return pytest.mark.parametrize("release", having, ids=lambda path: path.name)


each_release = each_release_with("api.txt")


def unpacked(release, name, folder):
    """A copy of what was stored as `name`, and what it held at the time."""
    shutil.unpack_archive(release / f"{name}.zip", folder)
    return Path(folder, name), json.loads(Path(folder, "expected.json").read_text())


def pickles_in(folder):
    """Each one below `folder`, with its file. They are told by their bytes, not by their names."""
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        if re.match(rb"\x80[\2-\5]", data := file.read_bytes()):
            yield file, data
        else:
            yield from ((file, bytes.fromhex(x.decode())) for x in _PICKLE_IN_TEXT.findall(data))


def plain(value):
    """As JSON would give it back."""
    return json.loads(json.dumps(value, default=lambda array: np.asarray(array).tolist()))


def learner_state(learner):
    state = learner.get_state()
    compared = {
        "weights": state["rl_module"],
        "optimizer": {name: each["state"] for name, each in state["optimizer"].items()},
    }
    if hasattr(learner, "curr_kl_coeffs_per_module"):
        compared["kl_coefficient"] = learner.curr_kl_coeffs_per_module["default_policy"].item()
    else:
        compared["schedules"] = state["anyreduce"]["schedules"]
    return plain(compared)


def learner_states(algorithm):
    return [each.get() for each in algorithm.learner_group.foreach_learner(learner_state)]


def buffer_state(algorithm):
    return plain([episode.get_observations() for episode in algorithm.local_replay_buffer.episodes])


def json_keys(value, path=""):
    """Each key of a document, as a path in which the items of a list are one."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, f"{path}[]")}
    if isinstance(value, dict) and path != ".variables":  # Those keys are the machine's.
        inner = (json_keys(item, f"{path}.{name}") for name, item in value.items())
        return {f"{path}.{name}" for name in value}.union(*inner)
    return set()


def missing_keys(name, report):
    """Those that a release had in its file `name`, and that `report` lacks."""
    files = filter(Path.exists, (release / name for release in RELEASES))
    released = (json_keys(json.loads(file.read_text())) for file in files)
    return set().union(*released) - json_keys(report)
