"""Corrects how the interpreter starts a kernel: its arguments, its loop variables and the language that it sees."""

import ast
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton import knobs
from triton.runtime import Autotuner
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import KernelParam, mangle_type

from swiglu.kernels.triton.interpreter import libdevice
from swiglu.kernels.triton.interpreter.formats import decode, encode


def _scalar(value: float, type_name: str) -> tl.tensor:
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(encode(np.array([value]), dtype), dtype)


def _argument(original: Callable, value: Any) -> Any:
    """Give a number the type that it has on a GPU: a float is a float32, and an int from 2³¹ up has 64 bits."""
    return _scalar(value, mangle_type(value)) if isinstance(value, (int, float)) else original(value)


def rewrite_loop(self: Any, loop: ast.For) -> ast.For:
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func).rpartition(".")[2] == "range":
        loop.iter.func = ast.Name("_typed_range", ast.Load())
    return self.generic_visit(loop)


def typed_range(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[tl.tensor]:
    """On a GPU the variable of a `range` or `tl.range` is a scalar as wide as its bounds, and no Python int."""
    bounds = tuple(stock.interpreter_semantic.to_tensor(bound) for bound in (*bounds, step) if bound is not None)
    wide = any(bound.dtype.primitive_bitwidth == 64 for bound in bounds)
    start = (0,) * (len(bounds) == 1 or (len(bounds) == 2 and step is not None))
    return (_scalar(i, "i64" if wide else "i32") for i in range(*start, *bounds))


_patched_modules: set[int] = set()


def _launch(self: Any, original: Callable, *args: Any, **kwargs: Any) -> None:
    parameters = inspect.signature(self.fn).parameters
    bound = inspect.signature(self.fn).bind(*args, **{k: v for k, v in kwargs.items() if k in parameters})
    bound.apply_defaults()
    self.grid = tuple(self.grid(bound.arguments) if callable(self.grid) else self.grid)
    for name, value in bound.arguments.items():
        declared = KernelParam(0, parameters[name], False, False).annotation_type  # as in `stride: tl.int64`
        if declared and isinstance(value, (int, float)):
            bound.arguments[name] = _scalar(value, declared)
    _patched_modules.clear()
    try:
        with np.errstate(all="ignore"):  # a GPU overflows to infinity in silence
            original(self, **bound.arguments)
    finally:
        _patched_modules.clear()


def _patch_language(original: Callable, function: Any) -> Any:
    """Patch `tl` once a launch for each module. Doing so at every call of a helper takes most of a kernel's time."""
    if id(function.__globals__) in _patched_modules:
        return None
    _patched_modules.add(id(function.__globals__))
    libdevice.patch(function.__globals__)
    return original(function)


def _patch_tensor(original: Callable, tensor: Any, *scope: Any) -> None:
    original(tensor, *scope)
    # A scalar is an array of one element, which int() refuses from NumPy 2.4 on. Loop bounds come through here.
    tensor.__index__ = lambda self: int(self.handle.data.item())
    tensor.__str__ = lambda self: str(decode(self.handle))
    tensor.__repr__ = lambda self: repr(decode(self.handle))


def _time_config(self: Any, original: Callable, *args: Any, **kwargs: Any) -> list[float]:
    """Interpreted, there is nothing to time, so the autotuner sees a tie and takes its first configuration."""
    return [0.0] * 3 if knobs.runtime.interpret else original(self, *args, **kwargs)


def _validate_descriptor(self: Any, original: Callable) -> None:
    """Triton 3.5 wants strides that are multiples of 16 elements, where a GPU wants 16 bytes."""
    itemsize = self.base.dtype.element_ty.primitive_bitwidth // 8
    assert all(s.data.item() * itemsize % 16 == 0 for s in self.strides[:-1]), "stride must be 16-byte aligned"
    rest = copy.copy(self)
    rest.strides = [*(TensorHandle(s.data * 16, s.dtype) for s in self.strides[:-1]), self.strides[-1]]
    original(rest)


CORRECTIONS: list[tuple[Any, str, Callable]] = [
    (stock.TensorDescHandle, "validate", _validate_descriptor),
    (stock.GridExecutor, "__call__", _launch),
    (Autotuner, "_bench", _time_config),
    (stock, "_implicit_cvt", _argument),
    (stock, "_patch_lang", _patch_language),
    (stock, "_patch_lang_tensor", _patch_tensor),
]
