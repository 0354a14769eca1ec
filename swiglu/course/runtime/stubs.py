"""Telling an exercise that has not been attempted from one that has."""

import ast
import contextlib
import inspect
import textwrap
import traceback
import types
from collections.abc import Collection, Iterator
from typing import Any

from torch.library import CustomOpDef

from swiglu.bench.fingerprint import canonical, digest
from swiglu.course.runtime import mode, torch_internals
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
    unfinished = (name for name, tree in _trees(answer) if has_blank(tree))
    return next((f"`{name}` still has a `...` to fill in" for name in unfinished), None)


def fingerprint(definition: ast.stmt) -> str:
    """Identifies a function's code, whatever its comments and layout."""
    return digest([canonical(definition)])


def is_unchanged(answer: Any, starter: Collection[str]) -> bool:
    """Whether the answer still uses every function that its exercise began with. `starter` has their fingerprints."""
    return bool(starter) and set(starter) <= {fingerprint(tree) for _, tree in _trees(answer)}


def kernel_sources(answer: Any) -> list[str]:
    """The source of each of the reader's Triton kernels that the answer uses, helpers included."""
    return [_source(unwrap(value)) for value in _used(answer, set()) if mode.is_kernel(value)]


def is_stub(error: BaseException) -> bool:
    """Whether the reader's own code raised NotImplementedError. Triton and torch raise it for real faults."""
    frames = traceback.extract_tb(error.__traceback__)
    return (
        isinstance(error, NotImplementedError) and is_readers(frames[-1].filename) and "raise" in str(frames[-1].line)
    )


def _used(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yields the reader's functions that `value` reaches, each as its decorators left it."""
    if id(value) in seen or inspect.ismodule(value):
        return
    seen.add(id(value))
    parts = [getattr(value, rule, None) for rule in _WRAPPED.get(type(value).__name__, ())]
    if isinstance(value, CustomOpDef):
        parts += torch_internals.rules(value)
    decorated, value = value, unwrap(value)
    # An autograd function's `apply` is one of these, and leads to its class.
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        parts += [value.__self__, getattr(value, "__func__", None)]
    elif inspect.isclass(value):
        parts += vars(value).values()
    elif inspect.isfunction(value) and _is_readers_function(value):
        yield decorated
        parts += [value.__globals__.get(name) for name in _names(value.__code__)]
        parts += inspect.getclosurevars(value).nonlocals.values()
    for part in parts:
        yield from _used(part, seen)


def _is_readers_function(function: types.FunctionType) -> bool:
    # A Triton that was built from source lies outside site-packages, and its libdevice is made of `...`.
    return is_readers(function.__code__.co_filename) and not str(function.__module__).startswith("triton.")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _source(function: types.FunctionType) -> str:
    return textwrap.dedent(inspect.getsource(function))


def _trees(answer: Any) -> Iterator[tuple[str, ast.stmt]]:
    """Yields the name and the syntax tree of each of the reader's functions that the answer uses."""
    for function in map(unwrap, _used(answer, set())):
        # Generated code has no source, and a lambda's line need not parse.
        with contextlib.suppress(OSError, SyntaxError):
            yield function.__name__, ast.parse(_source(function)).body[0]


def has_blank(tree: ast.AST) -> bool:
    nodes = list(ast.walk(tree))
    # The `...` in x[..., :n] is not a blank.
    indices = [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    indexing = {part for index in indices for part in ast.walk(index)}
    return any(isinstance(node, ast.Constant) and node.value is ... and node not in indexing for node in nodes)
