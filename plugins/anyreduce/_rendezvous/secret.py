"""The token of ranks on one host that no launcher has given one. Only this user can read it."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import platformdirs

from anyreduce._errors import OptionError
from anyreduce._log import summarize
from anyreduce._rendezvous.config import new_token

_FIX = "Give all ranks the same secret in ANYREDUCE_TOKEN."


def users_secret() -> str:
    try:
        if not os.path.lexists(folder := _folder()):
            _create(folder)
        status = folder.lstat()
        if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
            raise OptionError(
                f"{folder} should hold a secret for this user's ranks, but another user owns it or "
                f"can open it.\n{_FIX} Or delete that folder."
            )
        return (folder / "secret").read_bytes().hex()
    except OSError as error:
        raise OptionError(f"The ranks cannot keep a secret: {summarize(error)}\n{_FIX}") from error


def _folder() -> Path:
    # A container's user may have no home.
    if sys.platform != "win32" and not os.access(os.path.expanduser("~"), os.W_OK):
        return Path(tempfile.gettempdir(), f"anyreduce-token-{os.geteuid()}")
    return platformdirs.user_state_path("anyreduce", appauthor=False) / "token"


def _create(folder: Path) -> None:
    """Ranks start together. A folder is renamed whole, and never over one that has a file."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        (draft / "secret").write_text(new_token())
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        if not folder.exists():
            raise
