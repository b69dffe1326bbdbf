"""Makes TCPStore, and so torchrun, work on a torch that was built without libuv."""

import os
from types import ModuleType
from typing import Any

from anyreduce._log import announce
from anyreduce._patch import replace


def allow_stores_without_libuv(dist: ModuleType) -> None:
    """Patch the class itself, since torch's launcher makes its stores in half a dozen places."""
    stock = dist.TCPStore.__init__
    to_announce = "RANK" not in os.environ  # A rank's launcher has said it, if it is torch's.

    def init(store: object, /, *args: Any, **kwargs: Any) -> None:
        nonlocal to_announce
        try:
            return stock(store, *args, **kwargs)  # type: ignore[no-any-return]
        except RuntimeError as error:
            if "use_libuv was requested" not in str(error):
                raise
        if to_announce:
            to_announce = False
            announce("anyreduce: TCPStore uses its older server: torch was built without libuv")
        stock(store, *args, **{**kwargs, "use_libuv": False})

    replace(dist.TCPStore, "__init__", init)
