"""Checks that a checkpoint is whole before any of it is loaded. Stock skips what is missing."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import (
    COMPONENT_ENV_RUNNER,
    COMPONENT_LEARNER,
    COMPONENT_LEARNER_GROUP,
    COMPONENT_RL_MODULE,
)
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils.checkpoints import Checkpointable

from anyreduce import OptionError
from anyreduce._adapter import Stock, patch
from anyreduce_rllib._saving import (
    CONSTRUCTOR_FILE,
    LISTING,
    METADATA_FILES,
    Location,
    for_reading,
    save_whole,
)
from anyreduce_rllib._settings import opted_in


def patch_saving_and_opening() -> None:
    """An Algorithm and a Learner have hooks of their own, which their actors' classes need."""

    @patch(LearnerGroup, "save_to_path")
    def save_to_path(stock: Stock, learners: LearnerGroup, *args: Any, **kwargs: Any) -> Any:
        if not opted_in(learners.config):
            return stock(learners, *args, **kwargs)
        return save_whole(stock.__get__(learners), *args, **kwargs)

    @patch(LearnerGroup, "restore_from_path")
    def restore_from_path(stock: Stock, learners: LearnerGroup, path: Any, **options: Any) -> None:
        if not opted_in(learners.config):
            stock(learners, path, **options)
            return
        folder = for_reading(path, options.pop("filesystem", None))
        if not options.get("component"):
            require_whole(folder, _of_learners(folder))
        folder.pass_to(stock.__get__(learners), like=path, **options)

    @patch(Algorithm, "from_checkpoint")
    @patch(Checkpointable, "from_checkpoint")
    def from_checkpoint(stock: Stock, cls: type, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Which config it holds is not yet known. Stock can open nothing that this changes."""
        if isinstance(path, str | os.PathLike):
            given = args[0] if args else kwargs.get("filesystem")
            location = for_reading(path, given)
            if given is None and "://" not in str(path):
                path = location.path
        return stock(cls, path, *args, **kwargs)


def require_whole(folder: Location, missing: Iterator[Location]) -> None:
    """Raise if the check `missing` finds anything. Stock reports a folder that does not exist."""
    if not folder.exists():
        return
    found = list(missing) or list(_missing_from_listing(folder))
    if names := [each.path.removeprefix(f"{folder.path}/") for each in found]:
        raise OptionError(
            f"The checkpoint {folder.path} is incomplete. Missing or cut short: {', '.join(names)}."
            "\nCopy the whole folder again. To load one part, give restore_from_path() that "
            "part's own folder, and its component=."
        )


def require_constructor(folder: Location) -> None:
    """Raise if `folder` has parts of an Algorithm's checkpoint, but not its class and config."""
    if (folder / COMPONENT_LEARNER_GROUP).exists() and not _is_whole_pickle(
        folder / CONSTRUCTOR_FILE
    ):
        require_whole(folder, iter([folder / CONSTRUCTOR_FILE]))


def missing_from_algorithm(folder: Location, pipelines: Mapping[str, Any]) -> Iterator[Location]:
    """`pipelines` are the connectors that the state is for, by their components' names."""
    yield from _missing_state(folder, Algorithm.STATE_FILE_NAME)
    yield from _of_learners(folder / COMPONENT_LEARNER_GROUP)
    if has_runner := (folder / COMPONENT_ENV_RUNNER).exists():
        yield from _missing_state(folder / COMPONENT_ENV_RUNNER)
    elif pipelines and not any((folder / name).exists() for name in pipelines):
        yield folder / f"{COMPONENT_ENV_RUNNER}/"
        return
    for name, pipeline in pipelines.items():
        yield from _of_pipeline(
            (folder / COMPONENT_ENV_RUNNER if has_runner else folder) / name, pipeline
        )


def missing_from_learner(folder: Location) -> Iterator[Location]:
    yield from _missing_state(folder)
    if folder.exists():
        yield from _missing_state(modules := folder / COMPONENT_RL_MODULE, RLModule.STATE_FILE_NAME)
        for module_id in _constructor_arguments(modules).get("rl_module_specs") or ():
            yield from _missing_state(modules / module_id, RLModule.STATE_FILE_NAME)


def _of_learners(folder: Location) -> Iterator[Location]:
    yield from _missing_state(folder)
    if folder.exists():
        yield from missing_from_learner(folder / COMPONENT_LEARNER)


def _of_pipeline(folder: Location, pipeline: Any) -> Iterator[Location]:
    yield from _missing_state(folder)
    saved = {each[0].__name__ for each in _constructor_arguments(folder).get("connectors", ())}
    for connector in pipeline.connectors:
        # Others may have had no state yet. One that is not listed has been added since.
        if isinstance(connector, MeanStdFilter) and (name := type(connector).__name__) in saved:
            yield from _missing_state(folder / name)


def _missing_from_listing(folder: Location) -> Iterator[Location]:
    """Go by the list that a new checkpoint has. Those from stock and earlier releases have none."""
    listing: dict[str, int] = {}
    for name in METADATA_FILES:
        with contextlib.suppress(FileNotFoundError, ValueError):
            listing |= json.loads((folder / name).read()).get(LISTING, {})
    for name, size in listing.items():
        file = folder / name
        if name.endswith(".pkl"):  # Its size may differ, since users edit these.
            is_whole = _is_whole_pickle(file)
        else:
            is_whole = file.filesystem.get_file_info(file.path).size == size
        if not is_whole:
            yield file


def _missing_state(folder: Location, name: str = "state") -> Iterator[Location]:
    pickled = folder / f"{name}.pkl"
    if not folder.exists():
        yield folder / ""
    elif not ((folder / f"{name}.msgpack").exists() or _is_whole_pickle(pickled)):
        yield pickled


def _is_whole_pickle(file: Location) -> bool:
    if not file.exists():
        return False
    with file.filesystem.open_input_file(file.path) as stream:
        return bool(stream.size() and stream.read_at(1, stream.size() - 1) == pickle.STOP)


def _constructor_arguments(folder: Location) -> Mapping[str, Any]:
    """Return none where they do not open, as under another Python. Stock does not need them."""
    try:
        return dict(pickle.loads((folder / CONSTRUCTOR_FILE).read())["ctor_args_and_kwargs"][1])
    except Exception:
        return {}
