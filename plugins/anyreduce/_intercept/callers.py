"""Reads the source of a call such as `is_nccl_available()`, to see what hangs on the answer."""

import ast
import dataclasses
import functools
import linecache
import warnings
from types import FrameType

_NCCL_API = {"nccl", "ProcessGroupNCCL"}  # The first is the module torch.cuda.nccl.


@dataclasses.dataclass(frozen=True)
class Caller:
    """What the source shows. Where there is none, all are false.

    Attributes:
        insists: It raises at once if the answer is False.
        falls_back_to_gloo: The same statement names Gloo.
        uses_nccl_api: Its file uses parts of torch that exist only with NCCL.
    """

    insists: bool = False
    falls_back_to_gloo: bool = False
    uses_nccl_api: bool = False


def describe_caller(frame: FrameType, function: str) -> Caller:
    return _describe(frame.f_code.co_filename, frame.f_lineno, function)


@functools.cache
def _describe(file: str, line: int, function: str) -> Caller:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The import has already shown any.
            nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # The file has changed since.
        return Caller()
    around = [node for node in nodes if isinstance(node, ast.stmt) and _head_has(node, line)]
    if not around:
        return Caller()
    return Caller(
        insists=_raises_if_false(around[-1], function),
        falls_back_to_gloo=any(map(_is_gloo, ast.walk(around[-1]))),
        uses_nccl_api=any(_name_of(node) in _NCCL_API for node in nodes),
    )


def _head_has(statement: ast.stmt, line: int) -> bool:
    head = statement.test if isinstance(statement, ast.If) else statement
    return head.lineno <= line <= (head.end_lineno or head.lineno)


def _raises_if_false(statement: ast.stmt, function: str) -> bool:
    if not isinstance(statement, ast.If | ast.Assert):
        return False
    negations = (node for node in ast.walk(statement.test) if isinstance(node, ast.UnaryOp))
    negated = any(function in ast.unparse(node) for node in negations)
    if isinstance(statement, ast.Assert):
        return not negated
    return any(isinstance(s, ast.Raise) for s in (statement.body if negated else statement.orelse))


def _is_gloo(node: ast.AST) -> bool:
    return str(node.value if isinstance(node, ast.Constant) else _name_of(node)).lower() == "gloo"


def _name_of(node: ast.AST) -> str | None:
    """Return the last part of the name of an attribute, or of what is imported."""
    if isinstance(node, ast.alias):
        return node.name.rpartition(".")[2]
    return node.attr if isinstance(node, ast.Attribute) else None
