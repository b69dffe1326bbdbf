"""The token of ranks on one host that no launcher has given one. Only this user can read it."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from anyreduce._errors import OptionError
from anyreduce._log import summarize
from anyreduce._rendezvous.config import new_token

_FIX = "Or give all ranks the same secret in ANYREDUCE_TOKEN."


def users_secret() -> str:
    """It is kept in the temporary folder, since a container's user may have no home."""
    user = "" if sys.platform == "win32" else f"-{os.geteuid()}"  # Windows has one for each user.
    path = Path(tempfile.gettempdir(), f"anyreduce-token{user}")
    try:
        if not os.path.lexists(path):
            _create(path)
        status = path.lstat()
        if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
            raise OptionError(
                f"{path} should hold a secret for this user's ranks, but another user owns it or "
                f"can open it.\nDelete it. {_FIX}"
            )
        return path.read_bytes().hex()
    except OSError as error:
        raise OptionError(
            f"The ranks cannot keep their secret in {path}: {summarize(error)}\n"
            f"Name another temporary folder in TMPDIR. {_FIX}"
        ) from error


def _create(path: Path) -> None:
    """Ranks start together. A link appears whole, and only the first rank can make it."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            file.write(new_token())
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
