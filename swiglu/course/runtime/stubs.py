"""Telling an exercise that has not been attempted from one that has."""

import ast
import inspect
import textwrap
import traceback
import types
from collections.abc import Iterator
from typing import Any

from torch.library import CustomOpDef

from swiglu.course.runtime import torch_internals
from swiglu.course.runtime.errors import is_readers
from swiglu.course.runtime.listing import unwrap

# For each kind of wrapper, these attributes hold the functions that it wraps.
_WRAPPED = {
    "staticmethod": ("__func__",),
    "partial": ("func",),
    "custom_vjp": ("fun", "fwd", "bwd"),
    "PjitFunction": ("__wrapped__",),
}


def blank(answer: Any) -> str | None:
    """Says where a `...` is left, if one is: in the answer, or in the reader's functions and kernels that it uses."""
    if answer is ... or answer is None:
        return "put your answer in place of the `...`"
    if isinstance(answer, (tuple, list, dict)):
        parts = answer.values() if isinstance(answer, dict) else answer
        return next(filter(None, (blank(part) for part in parts if part is not None)), None)
    return next((f"`{f.__name__}` still has a `...` to fill in" for f in _used(answer, set()) if _has_blank(f)), None)


def is_stub(error: BaseException) -> bool:
    """Whether the reader's own code raised NotImplementedError. Triton and torch raise it for real faults."""
    frames = traceback.extract_tb(error.__traceback__)
    return (
        isinstance(error, NotImplementedError) and is_readers(frames[-1].filename) and "raise" in str(frames[-1].line)
    )


def _used(value: Any, seen: set[int]) -> Iterator[types.FunctionType]:
    if id(value) in seen or inspect.ismodule(value):
        return
    seen.add(id(value))
    parts = [getattr(value, rule, None) for rule in _WRAPPED.get(type(value).__name__, ())]
    if isinstance(value, CustomOpDef):
        parts += torch_internals.rules(value)
    value = unwrap(value)
    # An autograd function's `apply` is one of these, and leads to its class.
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        parts += [value.__self__, getattr(value, "__func__", None)]
    elif inspect.isclass(value):
        parts += vars(value).values()
    elif inspect.isfunction(value) and is_readers(value.__code__.co_filename):
        yield value
        parts += [value.__globals__.get(name) for name in _names(value.__code__)]
        parts += inspect.getclosurevars(value).nonlocals.values()
    for part in parts:
        yield from _used(part, seen)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _has_blank(function: types.FunctionType) -> bool:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # Generated code has no source, and a lambda's line need not parse.
        return False
    nodes = list(ast.walk(tree))
    # The `...` in x[..., :n] is not a blank.
    indices = [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    indexing = {part for index in indices for part in ast.walk(index)}
    return any(isinstance(node, ast.Constant) and node.value is ... and node not in indexing for node in nodes)
