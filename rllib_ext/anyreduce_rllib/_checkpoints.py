"""Saves a checkpoint so that its folder always holds the earlier one or the later one, whole.

A folder cannot be replaced in one step on Windows, and may hold other files of the user's. So:

1. The checkpoint is written to a staging folder inside it, with a list of the files it outdates.
2. The constructor's file, which every reader opens first, is moved into place. That is the commit.
3. The other files follow, one by one. If the writer is killed, the next reader or writer does this.
"""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem
from ray.rllib import core
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils.checkpoints import Checkpointable

CONSTRUCTOR_FILE = Checkpointable.CLASS_AND_CTOR_ARGS_FILE_NAME
METADATA_FILES = (Algorithm.METADATA_FILE_NAME, Checkpointable.METADATA_FILE_NAME)
# In the metadata, which stock also replaces when it saves: the size of each file of state.
LISTING = "anyreduce_files"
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


def for_reading(path: str | os.PathLike[str], filesystem: FileSystem | None) -> Location:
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
    for metadata in (staging / name for name in METADATA_FILES if name in new):
        metadata.write_json(json.loads(metadata.read()) | {LISTING: states})
    # Such as a removed module's, or a state in the other format, which stock might prefer.
    earlier = [
        *_STATE_FILES,
        *(f"{top}/{name}" for top in _COMPONENTS for name in (folder / top).files()),
    ]
    written = {PurePosixPath(name).parent for name in new}
    outdated = [
        str(file)
        for file in map(PurePosixPath, set(earlier) - new.keys())
        if file.name in (*_STATE_FILES, CONSTRUCTOR_FILE, *METADATA_FILES)
        and (file.parent in written or (CONSTRUCTOR_FILE in new and not is_partial))
    ]
    (draft := staging / f"{_OUTDATED}.draft").write_json(outdated)
    _flush(staging)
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


def _flush(folder: Location) -> None:
    """Put the files on the disk before the commit, since a PC may also lose its power."""
    if isinstance(folder.filesystem, LocalFileSystem):
        for name in folder.files():
            with open((folder / name).path, "r+b") as file:
                os.fsync(file.fileno())
