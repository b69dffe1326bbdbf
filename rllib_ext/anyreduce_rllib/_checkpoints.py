"""Saves a checkpoint whole, and checks that it is whole before any of it is loaded.

Stock skips what is missing. Here a folder always holds the earlier checkpoint or the later one.
A folder cannot be replaced in one step on Windows, and may hold other files of the user's. So:

1. The checkpoint is written to a staging folder inside it, with a list of the files it outdates.
2. The constructor's file, which every reader opens first, is moved into place. That is the commit.
3. The other files follow, one by one. If the writer is killed, the next reader or writer does this.
"""

import contextlib
import json
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem
from ray.rllib import core
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils.checkpoints import Checkpointable

from anyreduce import OptionError
from anyreduce._adapter import Stock

CONSTRUCTOR_FILE = Checkpointable.CLASS_AND_CTOR_ARGS_FILE_NAME
_METADATA_FILES = (Algorithm.METADATA_FILE_NAME, Checkpointable.METADATA_FILE_NAME)
# In the metadata, which stock also replaces when it saves: the size of each file of state.
_LISTING = "anyreduce_files"
_STATE_FILES = {
    f"{name}.{form}"
    for name in ("state", "algorithm_state", "module_state")
    for form in ("pkl", "msgpack")
}
_COMPONENTS = (
    *(core.COMPONENT_LEARNER_GROUP, core.COMPONENT_LEARNER, core.COMPONENT_RL_MODULE),
    *(core.COMPONENT_ENV_RUNNER, core.COMPONENT_EVAL_ENV_RUNNER),
    *(core.COMPONENT_ENV_TO_MODULE_CONNECTOR, core.COMPONENT_MODULE_TO_ENV_CONNECTOR),
)
_STAGING, _OUTDATED = ".anyreduce-save", "outdated.json"


class Location(NamedTuple):
    """A file or folder in one of pyarrow's file systems, as RLlib's checkpoints use them."""

    filesystem: FileSystem
    path: str

    @classmethod
    def of(cls, path: str | os.PathLike[str], filesystem: FileSystem | None = None) -> "Location":
        if filesystem is None and "://" in str(path):
            return cls(*FileSystem.from_uri(str(path)))
        if filesystem is None or isinstance(filesystem, LocalFileSystem):
            path = Path(path).expanduser().absolute()
        return cls(filesystem or LocalFileSystem(), Path(path).as_posix())

    def __truediv__(self, name: str) -> "Location":
        return Location(self.filesystem, f"{self.path}/{name}")

    def pass_to(self, method: Callable[..., Any], like: object, **options: Any) -> Any:
        """Call `method` with a path `like` the user's. An override may take nothing else."""
        if not isinstance(self.filesystem, LocalFileSystem):
            options["filesystem"] = self.filesystem
        return method(self.path if isinstance(like, str) else Path(self.path), **options)

    def exists(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type != FileType.NotFound)

    def files(self) -> dict[str, int]:
        """Return the size of each file below this folder, by its relative path."""
        selector = FileSelector(self.path, allow_not_found=True, recursive=True)
        return {
            PurePosixPath(each.path).relative_to(self.path).as_posix(): each.size
            for each in self.filesystem.get_file_info(selector)
            if each.type == FileType.File
        }

    def read(self) -> bytes:
        with self.filesystem.open_input_stream(self.path) as stream:
            return bytes(stream.read())

    def write_json(self, value: object) -> None:
        with self.filesystem.open_output_stream(self.path) as stream:
            stream.write(json.dumps(value).encode())

    def move_to(self, target: "Location") -> None:
        self.filesystem.move(self.path, target.path)

    def delete_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)


def save_whole(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Do what `stock`, a save_to_path(), does with these arguments."""
    path = args[0] if args else options.get("path")
    if not path or _STAGING in Path(path).parts:  # A new folder, or part of a larger save.
        return stock(*args, **options)
    options.pop("path", None)
    folder = Location.of(path, options.pop("filesystem", None))
    staging = folder / _STAGING
    _finish_or_discard(folder)
    try:
        folder.filesystem.create_dir(staging.path)
        returned = staging.pass_to(stock, like=path, **options)
        _commit(folder, is_partial=options.get("state") is not None)
        _finish(folder)
    except BaseException:
        with contextlib.suppress(OSError):  # That is left to the next reader or writer.
            _finish_or_discard(folder)
        raise
    if isinstance(returned, str | Path):
        return type(returned)(Path(*(each for each in Path(returned).parts if each != _STAGING)))
    return returned


def _for_reading(path: str | os.PathLike[str], filesystem: FileSystem | None) -> Location:
    """Return where a checkpoint or a part of one is, after finishing any interrupted save."""
    location = Location.of(path, filesystem)
    parts = location.path.split("/")
    wholes = [parts[:depth] for depth, name in enumerate(parts) if name in _COMPONENTS]
    for whole in (*wholes, parts):
        if _is_committed(folder := location._replace(path="/".join(whole))):
            _finish(folder)
    return location


def _commit(folder: Location, *, is_partial: bool) -> None:
    staging = folder / _STAGING
    new = staging.files()
    states = {name: size for name, size in new.items() if Path(name).name in _STATE_FILES}
    for metadata in (staging / name for name in _METADATA_FILES if name in new):
        metadata.write_json(json.loads(metadata.read()) | {_LISTING: states})
    # Such as a removed module's, or a state in the other format, which stock might prefer.
    earlier = [
        *_STATE_FILES,
        *(f"{top}/{name}" for top in _COMPONENTS for name in (folder / top).files()),
    ]
    written = {PurePosixPath(name).parent for name in new}
    outdated = [
        str(file)
        for file in map(PurePosixPath, set(earlier) - new.keys())
        if file.name in (*_STATE_FILES, CONSTRUCTOR_FILE, *_METADATA_FILES)
        and (file.parent in written or (CONSTRUCTOR_FILE in new and not is_partial))
    ]
    (draft := staging / f"{_OUTDATED}.draft").write_json(outdated)
    # Put the files on the disk before the commit, since a PC may also lose its power.
    for name in staging.files() if isinstance(staging.filesystem, LocalFileSystem) else ():
        with open((staging / name).path, "r+b") as file:
            os.fsync(file.fileno())
    draft.move_to(staging / _OUTDATED)
    if CONSTRUCTOR_FILE in new:  # A user's override may have saved to a folder inside.
        (staging / CONSTRUCTOR_FILE).move_to(folder / CONSTRUCTOR_FILE)


def _is_committed(folder: Location) -> bool:
    staging = folder / _STAGING
    return (staging / _OUTDATED).exists() and not (staging / CONSTRUCTOR_FILE).exists()


def _finish_or_discard(folder: Location) -> None:
    (_finish if _is_committed(folder) else _discard)(folder)


def _finish(folder: Location) -> None:
    """Move a committed save into place. It can be repeated, also by two processes at once."""
    staging, filesystem = folder / _STAGING, folder.filesystem
    outdated = []
    with contextlib.suppress(FileNotFoundError):
        outdated = json.loads((staging / _OUTDATED).read())
    for name in staging.files().keys() - {_OUTDATED}:
        filesystem.create_dir(str(PurePosixPath((folder / name).path).parent))
        with contextlib.suppress(FileNotFoundError):
            (staging / name).move_to(folder / name)
    for name in outdated:
        (folder / name).delete_file()
    for name in {str(PurePosixPath(each).parent) for each in outdated} - {"."}:
        with contextlib.suppress(FileNotFoundError):
            if not (folder / name).files():
                filesystem.delete_dir((folder / name).path)
    _discard(folder)


def _discard(folder: Location) -> None:
    staging = folder / _STAGING
    (staging / _OUTDATED).delete_file()  # First, or what is left could pass for committed.
    with contextlib.suppress(FileNotFoundError):
        folder.filesystem.delete_dir(staging.path)


def from_checkpoint(stock: Stock, cls: type, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Which config it holds is not yet known. Stock can open nothing that this changes."""
    if isinstance(path, str | os.PathLike):
        given = args[0] if args else kwargs.get("filesystem")
        location = _for_reading(path, given)
        if given is None and "://" not in str(path):
            path = location.path
    return stock(cls, path, *args, **kwargs)


def open_whole(
    path: Any, options: dict[str, Any], missing: Callable[[Location], Iterator[Location]]
) -> Location:
    """Return the folder for a restore_from_path(), and take its file system out of `options`.

    Raise if the check `missing` finds anything. Stock reports a folder that does not exist.
    """
    folder = _for_reading(path, options.pop("filesystem", None))
    if not options.get("component") and folder.exists():
        _refuse(folder, list(missing(folder)) or list(_missing_from_listing(folder)))
    return folder


def require_constructor(folder: Location) -> None:
    """Raise if `folder` has parts of an Algorithm's checkpoint, but not its class and config."""
    file = folder / CONSTRUCTOR_FILE
    if (folder / core.COMPONENT_LEARNER_GROUP).exists() and not _is_whole_pickle(file):
        _refuse(folder, [file])


def missing_from_algorithm(pipelines: Mapping[str, Any], folder: Location) -> Iterator[Location]:
    """`pipelines` are the connectors that the state is for, by their components' names."""
    yield from _missing_state(folder, Algorithm.STATE_FILE_NAME)
    yield from missing_from_learner_group(folder / core.COMPONENT_LEARNER_GROUP)
    if (folder / core.COMPONENT_ENV_RUNNER).exists():
        folder /= core.COMPONENT_ENV_RUNNER
        yield from _missing_state(folder)
    elif pipelines and not any((folder / name).exists() for name in pipelines):
        yield folder / f"{core.COMPONENT_ENV_RUNNER}/"
        return
    for name, pipeline in pipelines.items():
        yield from _of_pipeline(folder / name, pipeline)


def missing_from_learner_group(folder: Location) -> Iterator[Location]:
    yield from _missing_state(folder)
    if folder.exists():
        yield from missing_from_learner(folder / core.COMPONENT_LEARNER)


def missing_from_learner(folder: Location) -> Iterator[Location]:
    yield from _missing_state(folder)
    if folder.exists():
        modules = folder / core.COMPONENT_RL_MODULE
        yield from _missing_state(modules, RLModule.STATE_FILE_NAME)
        for module_id in _constructor_arguments(modules).get("rl_module_specs") or ():
            yield from _missing_state(modules / module_id, RLModule.STATE_FILE_NAME)


def _refuse(folder: Location, missing: list[Location]) -> None:
    if names := [each.path.removeprefix(f"{folder.path}/") for each in missing]:
        raise OptionError(
            f"The checkpoint {folder.path} is incomplete. Missing or cut short: {', '.join(names)}."
            "\nCopy the whole folder again. To load one part, give restore_from_path() that "
            "part's own folder, and its component=."
        )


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
    for name in _METADATA_FILES:
        with contextlib.suppress(FileNotFoundError, ValueError):
            listing |= json.loads((folder / name).read()).get(_LISTING, {})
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
