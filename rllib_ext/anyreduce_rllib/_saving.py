"""Saves a checkpoint so that its folder always holds the earlier one or the later one, whole.

A folder cannot be replaced in one step on Windows, and may hold other files of the user's. So:

1. The checkpoint is written to a staging folder inside it, and then marked as written.
2. The constructor's file, which every reader opens first, is moved into place. That is the commit.
3. The other files follow, one by one. If the writer is killed, the next reader or writer does this.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.utils.checkpoints import Checkpointable

CONSTRUCTOR_FILE = Checkpointable.CLASS_AND_CTOR_ARGS_FILE_NAME
STATE_SUFFIXES = (".msgpack", ".pkl")
MODULE_STATE = "module_state"
_STAGING, _WRITTEN = ".anyreduce-save", "written"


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

    def options(self) -> dict[str, Any]:
        """Return what must go with `path` in a call. A user's override may take only a path."""
        is_local = isinstance(self.filesystem, LocalFileSystem)
        return {} if is_local else {"filesystem": self.filesystem}

    def exists(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type != FileType.NotFound)

    def contents(self, kind: FileType, *, recursive: bool = False) -> list[str]:
        """Return the paths of the files or folders in this folder, relative to it."""
        selector = FileSelector(self.path, allow_not_found=True, recursive=recursive)
        found = [each for each in self.filesystem.get_file_info(selector) if each.type == kind]
        return [PurePosixPath(each.path).relative_to(self.path).as_posix() for each in found]

    def delete_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)


def save_whole(
    stock: Callable[..., Any], path: Any = None, *, filesystem: Any = None, **options: Any
) -> Any:
    """Do what `stock`, a save_to_path(), does with these arguments."""
    if path is None or _STAGING in Path(path).parts:  # A new folder, or part of a larger save.
        return stock(path, filesystem=filesystem, **options)
    folder = Location.of(path, filesystem)
    staging = folder / _STAGING
    _commit_or_discard(folder)
    try:
        stock(staging.path, **staging.options(), **options)
        _flush(staging)
        folder.filesystem.open_output_stream((staging / _WRITTEN).path).close()
        folder.filesystem.move((staging / CONSTRUCTOR_FILE).path, (folder / CONSTRUCTOR_FILE).path)
        _finish(folder)
    except BaseException:
        with contextlib.suppress(OSError):  # That is left to the next reader or writer.
            _commit_or_discard(folder)
        raise
    return str(Path(folder.path))


def for_reading(path: str | os.PathLike[str], filesystem: FileSystem | None) -> Location:
    """Return where a checkpoint or a part of one is, after finishing any interrupted save."""
    location = Location.of(path, filesystem)
    parts = location.path.split("/")
    # The deepest part, an RLModule, is four levels down.
    for length in range(max(len(parts) - 4, 1), len(parts) + 1):
        if _is_committed(folder := location._replace(path="/".join(parts[:length]))):
            _finish(folder)
    return location


def _is_committed(folder: Location) -> bool:
    staging = folder / _STAGING
    return (staging / _WRITTEN).exists() and not (staging / CONSTRUCTOR_FILE).exists()


def _commit_or_discard(folder: Location) -> None:
    (_finish if _is_committed(folder) else _discard)(folder)


def _finish(folder: Location) -> None:
    """Move a committed save into place. It can be repeated, also by two processes at once."""
    staging = folder / _STAGING
    for name in ["", *staging.contents(FileType.Directory, recursive=True)]:
        folder.filesystem.create_dir((folder / name).path)
        if PurePosixPath(name).name == COMPONENT_RL_MODULE:
            _delete_modules(folder / name, but_not=(staging / name).contents(FileType.Directory))
    for name in set(staging.contents(FileType.File, recursive=True)) - {_WRITTEN}:
        if name.endswith(".pkl"):  # Stock would prefer an earlier state in the other format.
            (folder / f"{name.removesuffix('.pkl')}.msgpack").delete_file()
        with contextlib.suppress(FileNotFoundError):
            folder.filesystem.move((staging / name).path, (folder / name).path)
    _discard(folder)


def _discard(folder: Location) -> None:
    staging = folder / _STAGING
    (staging / _WRITTEN).delete_file()  # First, or what is left could pass for committed.
    with contextlib.suppress(FileNotFoundError):
        folder.filesystem.delete_dir(staging.path)


def _delete_modules(folder: Location, but_not: list[str]) -> None:
    """Delete the files of RLModules that have been removed since the earlier save."""
    for module in (folder / name for name in folder.contents(FileType.Directory)):
        if PurePosixPath(module.path).name not in but_not and (module / CONSTRUCTOR_FILE).exists():
            states = [MODULE_STATE + suffix for suffix in STATE_SUFFIXES]
            for name in (*states, Checkpointable.METADATA_FILE_NAME, CONSTRUCTOR_FILE):
                (module / name).delete_file()
            if not module.filesystem.get_file_info(FileSelector(module.path)):
                module.filesystem.delete_dir(module.path)


def _flush(folder: Location) -> None:
    """Put the files on the disk before the commit, since a PC may also lose its power."""
    if isinstance(folder.filesystem, LocalFileSystem):
        for name in folder.contents(FileType.File, recursive=True):
            with open((folder / name).path, "r+b") as file:
                os.fsync(file.fileno())
