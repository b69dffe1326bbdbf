"""The form of a package's table: all that it patches in other packages, and their private names.

A row that does not fit the installed release raises AttributeError. `Dependency.adapting` and
`install_on_import` turn that into an error that says what to install.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import itertools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

import wrapt

from anyreduce._errors import DependencyError
from anyreduce._patch import patch, replace
from anyreduce._versions import is_at_least, is_preview_of, version_of

Handler = Callable[..., Any]
_METHODS = FunctionType, staticmethod


@dataclasses.dataclass(frozen=True)
class Name:
    """Private names that we read, call or override.

    Attributes:
        owner: A module or a class, or its path in the form "module:Class".
        names: Attributes of the owner or of its instances, with spaces between them.
        why: What would go wrong without them, or what they serve.
        takes: The parameters that we rely on, in their order, with spaces between them.
        since: The first release of the owner's package that has them, if some lack them.
        before: The first release that no longer has them.
        adds: Whether we add them where stock lacks them, so that only the owner is checked.
    """

    owner: object
    names: str
    why: str
    _: dataclasses.KW_ONLY
    takes: str = ""
    since: str = ""
    before: str = ""
    adds: bool = False

    @property
    def path(self) -> str:
        if inspect.isclass(self.owner):
            return f"{self.owner.__module__}:{self.owner.__qualname__}"
        return self.owner.__name__ if inspect.ismodule(self.owner) else str(self.owner)

    @property
    def package(self) -> str:
        return self.path.partition(":")[0].partition(".")[0]

    @property
    def applies(self) -> bool:
        """Whether this row is for the installed release."""
        package = self.package
        if any(edge and is_preview_of(package, edge) for edge in (self.since, self.before)):
            with contextlib.suppress(ImportError, AttributeError):  # The change may be yet to come.
                self.check()
                return True
            return False
        is_too_old = self.since and not is_at_least(package, self.since)
        return not (is_too_old or (self.before and is_at_least(package, self.before)))

    def key(self, name: str) -> str:
        """Return "Class.name", or the name alone if the owner is a module."""
        return f"{self.path.partition(':')[2]}.{name}".lstrip(".")

    def resolve(self) -> Any:
        return pkgutil.resolve_name(self.owner) if isinstance(self.owner, str) else self.owner

    def check(self) -> None:
        owner, takes = self.resolve(), self.takes.split()
        for name in () if self.adds else self.names.split():
            if not (hasattr(owner, name) or _is_set_on_instances(owner, name)):
                raise AttributeError(f"{self.path} has no {name!r}. ({self.why})")
            found = inspect.signature(getattr(owner, name)).parameters if takes else ()
            if [each for each in found if each in takes] != takes:
                raise AttributeError(f"{name} of {self.path} no longer takes {', '.join(takes)}.")


@dataclasses.dataclass(frozen=True)
class Patch(Name):
    """Attributes that we replace.

    A row with no `handler` and no `value` is only checked. It declares a patch that is made later,
    such as on one instance.

    Attributes:
        handler: Called in place of each, as `handler(stock, *arguments)`.
        value: Or else, what takes the place of each.
    """

    handler: Handler | None = None
    _: dataclasses.KW_ONLY
    value: object = None


# The rows, under a heading that says when they are in force.
Table = Mapping[str, Sequence[Name]]


def install(*sections: Sequence[Name], handlers: Mapping[str, Handler] = {}) -> None:
    """Check each row that is for the installed release, and make its patches."""
    for row in filter(lambda row: row.applies, itertools.chain(*sections)):
        row.check()
        for name in row.names.split():
            if isinstance(row, Patch) and (call := row.handler or handlers.get(row.key(name))):
                patch(row.resolve(), name)(call)
            elif isinstance(row, Patch) and row.value is not None:
                replace(row.resolve(), name, row.value, must_exist=not row.adds)


def install_on_import(rows: Sequence[Name], handlers: Mapping[str, Handler] = {}) -> None:
    """Install each row once the program has imported the public package that it belongs to.

    The core's table lies beneath its handlers, so they are given here, by `Name.key`.
    """
    if unknown := handlers.keys() - {row.key(name) for row in rows for name in row.names.split()}:
        raise KeyError(f"No row declares a patch of {sorted(unknown)}.")

    def install_row(row: Name, _: object) -> None:
        try:
            install([row], handlers=handlers)
        except (ImportError, AttributeError) as error:
            raise DependencyError(
                f"{row.package} {version_of(row.package)} lacks something that anyreduce relies "
                f"on: {error}\nUpdate anyreduce, or go back to an earlier {row.package}."
            ) from error

    for row in rows:
        # Not the row's own module, whose renaming would pass in silence.
        parts = row.path.partition(":")[0].split(".")
        public = ".".join(itertools.takewhile(lambda part: part[0] != "_", parts))
        wrapt.register_post_import_hook(functools.partial(install_row, row), public)


def _is_set_on_instances(owner: object, name: str) -> bool:
    """Whether this class declares the attribute or a method sets it. No instance is at hand."""
    for kind in getattr(owner, "__mro__", ()):
        if name in inspect.get_annotations(kind):
            return True
        for key, member in vars(kind).items():
            method = inspect.unwrap(member) if isinstance(member, _METHODS) else None
            if isinstance(method, FunctionType):
                # What a constructor sets cannot be seen through another package's wrapper.
                homes = filter(None, (kind.__module__, method.__module__))  # None if generated.
                packages = {home.partition(".")[0] for home in homes}
                if (key == "__init__" and len(packages) > 1) or _sets(method.__code__, name):
                    return True
    return False


def _sets(code: CodeType, name: str) -> bool:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    steps = dis.get_instructions(code) if name in code.co_names else ()
    is_set = any((step.opname, step.argval) == ("STORE_ATTR", name) for step in steps)
    return is_set or any(_sets(each, name) for each in nested)
