"""The form of a package's table: all that it patches in other packages, and their private names.

A row that does not fit the installed release raises AttributeError, which `Dependency.adapting`
turns into an error that says what to install.
"""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from anyreduce._patch import patch, replace
from anyreduce._versions import is_at_least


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
    """

    owner: object
    names: str
    why: str
    _: dataclasses.KW_ONLY
    takes: str = ""
    since: str = ""
    before: str = ""

    @property
    def path(self) -> str:
        if inspect.isclass(self.owner):
            return f"{self.owner.__module__}:{self.owner.__qualname__}"
        return self.owner.__name__ if inspect.ismodule(self.owner) else str(self.owner)

    @property
    def applies(self) -> bool:
        """Whether this row is for the installed release."""
        package = self.path.partition(":")[0].partition(".")[0]
        is_too_old = self.since and not is_at_least(package, self.since)
        return not (is_too_old or (self.before and is_at_least(package, self.before)))

    def resolve(self) -> Any:
        return pkgutil.resolve_name(self.owner) if isinstance(self.owner, str) else self.owner

    def check(self) -> None:
        owner, takes = self.resolve(), self.takes.split()
        for name in self.names.split():
            if not (hasattr(owner, name) or _is_set_on_instances(owner, name)):
                raise AttributeError(f"{self.path} has no {name!r}. ({self.why})")
            found = inspect.signature(getattr(owner, name)).parameters if takes else ()
            if [each for each in found if each in takes] != takes:
                raise AttributeError(f"{name} of {self.path} no longer takes {', '.join(takes)}.")

    def install(self) -> None:
        self.check()


@dataclasses.dataclass(frozen=True)
class Patch(Name):
    """Attributes that we replace.

    A row with no `handler` and no `value` is only checked. It declares a patch that is made later,
    such as on one instance.

    Attributes:
        handler: Called in place of each, as `handler(stock, *arguments)`.
        value: Or else, what takes the place of each.
        adds: Whether stock may lack them.
    """

    handler: Callable[..., Any] | None = None
    _: dataclasses.KW_ONLY
    value: object = None
    adds: bool = False

    def check(self) -> None:
        if not self.adds:
            super().check()

    def install(self) -> None:
        self.check()
        for name in self.names.split():
            if self.handler:
                patch(self.resolve(), name)(self.handler)
            elif self.value is not None:
                replace(self.resolve(), name, self.value, must_exist=not self.adds)


# The rows, under a heading that says when they are in force.
Table = Mapping[str, Sequence[Name]]


def install(*sections: Sequence[Name]) -> None:
    """Check each row that is for the installed release, and make its patches."""
    for rows in sections:
        for row in rows:
            if row.applies:
                row.install()


def _is_set_on_instances(owner: object, name: str) -> bool:
    """Whether a method of this class names the attribute, since no instance is at hand."""
    members = (each for kind in getattr(owner, "__mro__", ()) for each in vars(kind).values())
    methods = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    return any(_names_in(each.__code__, name) for each in methods if inspect.isfunction(each))


def _names_in(code: CodeType, name: str) -> bool:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return name in code.co_names or any(_names_in(each, name) for each in nested)
