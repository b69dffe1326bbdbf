"""Replaces attributes of other people's code. Each use has a row in its package's table."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ClassMethodDescriptorType
from typing import Any, TypeVar

T = TypeVar("T")
Stock = Callable[..., Any]
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def replace(
    owner: object, name: str, value: object, *, must_exist: bool = True
) -> contextlib.ExitStack:
    """Set the attribute. Used in a `with` statement, this puts the old one back afterwards."""
    if must_exist:
        getattr(owner, name)
    undo = contextlib.ExitStack()
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
    return undo


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Replace the value of a context variable, for a block."""
    earlier = variable.set(value)
    try:
        yield
    finally:
        variable.reset(earlier)


def patch(owner: object, name: str) -> Callable[[Wrapper], Wrapper]:
    """Decorate `wrapper(stock, *arguments)`, to replace a function, method or property by it."""

    def install(wrapper: Wrapper) -> Wrapper:
        found = inspect.getattr_static(owner, name)
        if isinstance(found, property):
            replace(owner, name, property(_wrap(found.fget, wrapper)))
        elif isinstance(found, classmethod):
            replace(owner, name, classmethod(_wrap(found.__func__, wrapper)))
        elif isinstance(found, ClassMethodDescriptorType):  # A class method from C++.
            replace(owner, name, classmethod(_wrap(found, wrapper)))
        elif isinstance(found, staticmethod):
            replace(owner, name, staticmethod(_wrap(found.__func__, wrapper)))
        else:
            replace(owner, name, patched := _wrap(getattr(owner, name), wrapper))
            # Under its new home's name, cloudpickle stores a reference and not our bytecode.
            if inspect.ismodule(owner):
                patched.__module__, patched.__qualname__ = owner.__name__, name
            elif inspect.isclass(owner):
                patched.__module__ = owner.__module__
                patched.__qualname__ = f"{owner.__qualname__}.{name}"
        return wrapper

    return install


def named_arguments(stock: Stock, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call by name, however they were passed."""
    return dict(inspect.signature(stock).bind(*args, **kwargs).arguments)


def _wrap(stock: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    try:
        parameters = inspect.signature(stock).parameters.values()
        required = [each for each in parameters if each.default is each.empty]
        positional = [each for each in required if each.kind <= each.POSITIONAL_OR_KEYWORD]
        keywords = {each.name: each for each in required if each.kind is each.KEYWORD_ONLY}
        inspect.signature(wrapper).bind_partial(stock, *positional, **keywords)
    except ValueError:  # A function from C++ has no signature.
        pass
    except TypeError as error:
        raise AttributeError(f"{stock!r} cannot be called as it once was: {error}") from error

    @functools.wraps(stock, updated=() if isinstance(stock, type) else functools.WRAPPER_UPDATES)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return patched
