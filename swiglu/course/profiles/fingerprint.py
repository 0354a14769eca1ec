"""Finds the code that a notebook's measurement depends on, for `swiglu.bench.fingerprint` to hash.

The result is the same whether Triton compiles or interprets.
"""

import ast
import inspect
import linecache
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from swiglu.bench.fingerprint import Kernels, canonical, digest
from swiglu.course.runtime import listing, mode

_Value = int | float | str | tuple
_JIT = re.compile(r"triton\.jit|cute\.(jit|kernel)")


def fingerprint(sources: Sequence[object]) -> str:
    """Hash functions, kernels, classes, modules and plain values, with the helpers that they name.

    A helper is a Triton kernel or constexpr of the notebook or of this package, or a notebook's function or class.
    CuTe DSL compiles in whatever a function names, so there the package's plain functions and any numbers count too.
    A path stands for the kernels in that file, which is not imported and so needs neither Triton nor CuTe DSL.
    `swiglu.bench.fingerprint.KERNELS` stands for all the package's kernels, as it does in the benchmark.
    """
    texts = {ascii([source for source in sources if isinstance(source, _Value)])}
    pending = [source for source in sources if not isinstance(source, _Value)]
    seen: list[object] = []
    while pending:
        given = pending.pop()
        if any(given is other for other in seen):
            continue
        seen.append(given)
        source = _unwrap(given)
        traced = mode.is_cute(given) or _in_cute_backend(source)
        if isinstance(source, FunctionType | ModuleType):
            if not (trees := _trees(source)):
                raise ValueError(f"the source of {source.__name__} cannot be found")
            for tree in trees:
                texts.add(canonical(tree))
                for name, value in _named(tree, source):
                    if _is_triton(value) and type(value).__name__ == "constexpr":
                        if not isinstance(value.value, bool):  # A flag may say whether Triton is interpreting.
                            texts.add(f"{name} = {value.value!r}")
                    elif traced and _is_constant(value):
                        texts.add(f"{name} = {value!r}")
                    elif _is_helper(value) or (traced and _in_cute_backend(_unwrap(value))):
                        pending.append(value)
        elif isinstance(source, Kernels):
            texts.add(source.fingerprint())
        elif isinstance(source, Path):
            functions = [node for node in ast.parse(source.read_bytes()).body if isinstance(node, ast.FunctionDef)]
            texts |= {canonical(f) for f in functions if any(_JIT.search(ast.unparse(d)) for d in f.decorator_list)}
        elif isinstance(source, type):
            for method in vars(source).values():
                plain = _unwrap(method)
                if isinstance(plain, FunctionType) and plain.__module__ == source.__module__ and _trees(plain):
                    pending.append(method)  # Generated methods have no source, and are left out.
        else:
            raise TypeError(f"a source is some code, a path or a number, not a {type(source).__name__}")
    return digest(texts)


def _is_triton(value: object) -> bool:
    return type(value).__module__.startswith("triton.")


def _in_cute_backend(value: object) -> bool:
    return isinstance(value, FunctionType | type) and value.__module__.startswith("swiglu.kernels.cute.")


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else type(value) in (int, float, str, bool)


def _unwrap(value: Any) -> Any:
    """The plain function under `triton.jit`, `triton.autotune`, `cute.jit`, `staticmethod` or a decorator."""
    while _is_triton(value) and hasattr(value, "fn"):
        value = value.fn
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if not isinstance(value, FunctionType):
        return value
    return listing.unwrap(value) if mode.is_cute(value) else inspect.unwrap(value)


def _is_helper(value: object) -> bool:
    plain = _unwrap(value)
    if not isinstance(plain, FunctionType | type):
        return False
    compiled = _is_triton(value) or mode.is_cute(value)
    return plain.__module__ == "__main__" or (compiled and not plain.__module__.startswith(("triton.", "cutlass.")))


def _trees(source: FunctionType | ModuleType) -> list[ast.AST]:
    if isinstance(source, ModuleType):
        return [ast.parse(inspect.getsource(source))]
    # inspect.getsource gives a lambda's whole line, which need not parse. So parse the file or cell, and look there.
    lines = linecache.getlines(source.__code__.co_filename, source.__globals__)
    return [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and [*getattr(node, "decorator_list", []), node][0].lineno == source.__code__.co_firstlineno
        and getattr(node, "name", "<lambda>") == source.__code__.co_name
    ]


def _named(tree: ast.AST, source: FunctionType | ModuleType) -> Iterator[tuple[str, Any]]:
    """What the names in `tree` stand for outside it, `module.kernel` included."""
    if isinstance(source, ModuleType):
        scope = vars(source)
    else:
        local = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        local |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        scope = {name: value for name, value in source.__globals__.items() if name not in local}
        scope |= inspect.getclosurevars(source).nonlocals

    def look_up(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            owner = look_up(node.value)
            ours = isinstance(owner, ModuleType) and owner.__name__.split(".")[0] == "swiglu"
            return vars(owner).get(node.attr) if ours else None
        return scope.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(tree):
        if (value := look_up(node)) is not None:
            yield ast.unparse(node), value
