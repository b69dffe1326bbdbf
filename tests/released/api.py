"""The public API as lines of text, and whether today's code still honours such a line.

anyreduce.init(backend='auto')          a function or method, and its signature
anyreduce.Group.rank                    any other name
anyreduce.OptionError < RuntimeError    a base class
$ run --module                          a command, or one of its flags
%ANYREDUCE_BACKEND                      an environment variable
"""

import functools
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from inspect import Parameter
from pathlib import Path

import anyreduce

PACKAGES = ("anyreduce", "anyreduce_rllib", "anyreduce_lightning")
VARIABLES = ("BACKEND", "CACHE_DIR", "PROBE_TIMEOUT", "TOKEN")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def describe():
    for package in map(importlib.import_module, PACKAGES):
        inner = (each.name for each in pkgutil.iter_modules(package.__path__))
        public = [f"{package.__name__}.{name}" for name in inner if not name.startswith("_")]
        for module in (package, *map(importlib.import_module, public)):
            for name in module.__all__:
                yield from _describe(f"{module.__name__}.{name}", getattr(module, name))
    for owner, instance in _instances().items():
        yield from (f"{owner}.{name}" for name in vars(instance) if not name.startswith("_"))
    for command in ("", *re.findall(r"^  (\w+)  ", _help("").partition("Commands:")[2], re.M)):
        yield from (" ".join(f"$ {command} {flag}".split()) for flag in _flags(command))
    yield from (f"%ANYREDUCE_{name}" for name in VARIABLES)


def breach(line):
    """How today's code breaks a program that relies on `line`, or None."""
    if line.startswith("$"):
        *command, flag = line.split()[1:]
        return None if flag in _flags("".join(command)) else "no such flag"
    if line.startswith("%"):
        sources = (path.read_text("utf-8") for path in Path(anyreduce.__path__[0]).rglob("*.py"))
        return None if any(f'"{line[1:]}"' in source for source in sources) else "nothing reads it"
    name, rest = re.fullmatch(r"([\w.]+)(.*)", line).groups()
    try:
        found = _find(name)
    except (ImportError, AttributeError) as error:
        return str(error)
    if rest.startswith(" < "):
        return None if rest[3:] in (base.__name__ for base in found.__mro__) else "another base"
    if rest:
        return incompatibility(
            inspect.signature(eval(f"lambda {rest[1:-1]}: 0")), _signature(found)
        )
    return None


def incompatibility(old, new):
    """Why a call that fits the signature `old` could fail, or mean something else, with `new`."""
    for position, (name, was) in enumerate(old.parameters.items()):
        now = new.parameters.get(name)
        if was.kind in _VARIADIC:
            if was.kind not in (each.kind for each in new.parameters.values()):
                return f"{was} is gone"
        elif now is None or now.kind is Parameter.POSITIONAL_ONLY:
            return f"{name} is gone"
        elif was.kind is Parameter.POSITIONAL_OR_KEYWORD and (
            now.kind is not was.kind or list(new.parameters).index(name) != position
        ):
            return f"{name} has moved"
        elif was.default is not Parameter.empty and now.default != was.default:
            return f"{name} has another default"
    for name, now in new.parameters.items():
        if name not in old.parameters and now.default is now.empty and now.kind not in _VARIADIC:
            return f"{name} is new, and required"
    return None


def _describe(name, value):
    if not isinstance(value, type):
        yield f"{name}{_signature(value)}"
        return
    # Only init() makes a Group.
    has_constructor = not issubclass(value, (Exception, anyreduce.Group))
    yield f"{name}{_signature(value) if has_constructor else ''}"
    ours = [base for base in value.__mro__ if base.__module__.startswith("anyreduce")]
    foreign = [base for base in value.__mro__ if base not in ours]
    bases = [base for base in value.__mro__[1:] if base is anyreduce.AnyReduceError] + foreign[:1]
    yield from (f"{name} < {base.__name__}" for base in bases if base is not object)
    for member in sorted({member for base in ours for member in vars(base)}):
        is_public = not member.startswith("_") or member in ("__enter__", "__exit__")
        if is_public and not any(hasattr(base, member) for base in foreign):
            method = inspect.getattr_static(value, member)
            yield f"{name}.{member}{_signature(method) if inspect.isfunction(method) else ''}"


def _signature(function):
    """Without annotations, defaults that have no spelling, or the catch-all for misspelt names."""
    return inspect.Signature(
        [
            each.replace(
                annotation=each.empty,
                default={} if repr(each.default) == "<factory>" else each.default,
            )
            for each in inspect.signature(function).parameters.values()
            if each.name != "unknown"
        ]
    )


@functools.cache
def _instances():
    """For the attributes that a class does not show."""
    with anyreduce.init(device="cpu") as group:
        plan = group.plan
        return {
            "anyreduce.Group": group,
            "anyreduce.Plan": plan,
            "anyreduce.Plan.ranks": plan.ranks[0],
        }


def _find(name):
    owner, _, attribute = name.rpartition(".")
    if attribute in getattr(_instances().get(owner), "__dict__", ()):
        return getattr(_instances()[owner], attribute)
    found = pkgutil.resolve_name(name)
    if inspect.ismodule(module := pkgutil.resolve_name(owner)) and attribute not in module.__all__:
        raise AttributeError(f"{attribute} is not in __all__")
    return found


@functools.cache
def _help(command):
    arguments = [sys.executable, "-m", "anyreduce", *command.split(), "--help"]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=60).stdout


def _flags(command):
    spellings = re.findall(r"^  (-[-\w]+(?:, -[-\w]+)*)", _help(command), re.M)
    return [flag for each in spellings for flag in each.split(", ")]
