"""Reads the source of code that asks what torch has, to see what it does if the answer is no."""

import ast
import dataclasses
import functools
import linecache
import re
import sys
import warnings
from types import FrameType

from anyreduce._backends.failures import OURS, package_of

_IN_A_FINDER = ("find_spec", "<genexpr>")
_NCCL_API = {"nccl", "ProcessGroupNCCL", "_nccl_version"}  # The first is torch.cuda.nccl.
_CATCHES_ABSENCE = re.compile(
    r"\b(ImportError|ModuleNotFoundError|AttributeError|(Base)?Exception)\b"
)


@dataclasses.dataclass(frozen=True)
class Statement:
    """What the source says of the statement that asks. The defaults are for code without source.

    Attributes:
        names: The variables, attributes and imported names in it, also those of an `if`'s branches.
        probes: It asks by hasattr() or getattr(), or does not spell out what it asks for.
        in_try: It is in a `try` block that would catch a missing name or module.
        insists: It raises at once if the function that it calls answers False.
        chooses_gloo: It has an `if` with the string "gloo", or Backend.GLOO, in it.
        file_uses_nccl_api: Its file uses parts of torch that exist only with NCCL.
    """

    names: frozenset[str] = frozenset()
    probes: bool = True
    in_try: bool = False
    insists: bool = False
    chooses_gloo: bool = False
    file_uses_nccl_api: bool = False


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_ours_or_torchs(frame: FrameType) -> bool:
    """Such code goes on to use what is really built in, or reports on it."""
    return package_of(frame) in ("torch", *OURS)


def is_being_imported(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def outside_importlib(frame: FrameType) -> FrameType:
    """Return the frame of the import statement. A finder may start a search of its own."""
    while frame.f_back and (
        "importlib" in package_of(frame) or frame.f_code.co_name in _IN_A_FINDER
    ):
        frame = frame.f_back
    return frame


def statement_in(frame: FrameType, asked: str = "") -> Statement:
    """Describe the statement that `frame` is running, which has called or looked up `asked`."""
    return _describe(frame.f_code.co_filename, frame.f_lineno, asked)


@functools.cache
def _describe(file: str, line: int, asked: str) -> Statement:
    nodes = _parse(file)
    around = [node for node in nodes if isinstance(node, ast.stmt) and _head_has(node, line)]
    if not around:
        return Statement()
    parts = list(ast.walk(around[-1]))
    names = frozenset(filter(None, map(_name_of, parts)))
    strings = {str(part.value).lower() for part in parts if isinstance(part, ast.Constant)}
    not_variables = (node for node in nodes if not isinstance(node, ast.Name))
    return Statement(
        names=names,
        probes=bool(asked) and (asked not in names or asked.lower() in strings),
        in_try=any(_guards(node, line) for node in around),
        insists=_raises_if_false(around[-1], asked),
        chooses_gloo=any(_names_gloo(p) for p in parts if isinstance(p, ast.If | ast.IfExp)),
        file_uses_nccl_api=any(_name_of(node) in _NCCL_API for node in not_variables),
    )


@functools.lru_cache(1)
def _parse(file: str) -> list[ast.AST]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The import has already shown any.
            return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # The file has changed since.
        return []


def _head_has(statement: ast.stmt, line: int) -> bool:
    head = statement.test if isinstance(statement, ast.If) else statement
    first = min(node.lineno for node in (head, *getattr(head, "decorator_list", ())))
    return first <= line <= (head.end_lineno or head.lineno)


def _guards(statement: ast.stmt, line: int) -> bool:
    if not isinstance(statement, ast.Try) or line > (statement.body[-1].end_lineno or line):
        return False
    caught = (handler.type for handler in statement.handlers)
    return any(not kind or _CATCHES_ABSENCE.search(ast.unparse(kind)) for kind in caught)


def _raises_if_false(statement: ast.stmt, function: str) -> bool:
    if not isinstance(statement, ast.If | ast.Assert):
        return False
    negations = (node for node in ast.walk(statement.test) if isinstance(node, ast.UnaryOp))
    negated = any(function in ast.unparse(node) for node in negations)
    if isinstance(statement, ast.Assert):
        return not negated
    return any(isinstance(s, ast.Raise) for s in (statement.body if negated else statement.orelse))


def _names_gloo(node: ast.AST) -> bool:
    return any(
        _name_of(part) == "GLOO" or (isinstance(part, ast.Constant) and part.value == "gloo")
        for part in ast.walk(node)
    )


def _name_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.alias):
        return node.name.rpartition(".")[2]
    if isinstance(node, ast.ImportFrom):
        return (node.module or "").rpartition(".")[2]
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)
