"""Corrects the interpreter's casts, arithmetic, atomics and reductions.

The replacement of a method takes the method that it replaces after `self`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from swiglu.kernels.triton.interpreter.formats import (
    KEPT_AS_BITS,
    LARGEST_FP8_CODE,
    decode,
    encode,
    round_to,
    to_integer,
    upcast,
)


def _cast(self: Any, original: Callable, source: TensorHandle, to: tl.dtype) -> TensorHandle:
    is_to_integer = source.dtype.scalar.is_floating() and to.scalar.is_int()
    return (to_integer if is_to_integer else encode)(decode(source), to.scalar)


def _cast_with_rounding(self: Any, original: Callable, source: TensorHandle, to: tl.dtype, mode: Any) -> TensorHandle:
    to = to.scalar
    if any(dtype.is_fp8() and dtype.name not in LARGEST_FP8_CODE for dtype in (source.dtype.scalar, to)):
        return original(self, source, to, mode)
    values = decode(source)
    if mode == stock._ir.ROUNDING_MODE.RTZ:
        largest = np.float64((2 - 2.0**-to.fp_mantissa_width) * 2.0**to.exponent_bias)
        values = np.where(np.isinf(values), values, round_to(values, to, np.trunc).clip(-largest, largest))
    return encode(values, to)


def _unary(self: Any, original: Callable, x: TensorHandle, op: Callable) -> TensorHandle:
    return encode(op(upcast(x)), x.dtype.scalar)


def _binary(self: Any, original: Callable, a: TensorHandle, b: TensorHandle, op: Callable) -> TensorHandle:
    if a.data.dtype == bool and op in (np.add, np.subtract):
        op = np.logical_xor  # A boolean is an integer of one bit, which wraps around.
    result = op(decode(a), decode(b))
    return TensorHandle(result, tl.int1) if result.dtype == bool else encode(result, a.dtype.scalar)


def _clamp(self: Any, original: Callable, x: TensorHandle, low: TensorHandle, high: TensorHandle, nan: Any) -> Any:
    larger, smaller = (np.fmax, np.fmin) if nan == stock._ir.PROPAGATE_NAN.NONE else (np.maximum, np.minimum)
    return self.binary_op(self.binary_op(x, low, larger), high, smaller)


def _fma(self: Any, original: Callable, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
    return encode(upcast(x) * upcast(y) + upcast(z), z.dtype.scalar)


def _dot(self: Any, original: Callable, a: Any, b: Any, acc: TensorHandle, precision: Any, *rest: Any) -> TensorHandle:
    if not acc.dtype.scalar.is_floating():
        return original(self, a, b, acc, precision, *rest)
    if a.dtype.scalar.is_fp32() and precision == stock._ir.INPUT_PRECISION.TF32:
        # Tensor cores ignore the last 13 bits of a float32, and this precision is tl.dot's default.
        a, b = (TensorHandle((x.data.view(np.uint32) >> 13 << 13).view(np.float32), tl.float32) for x in (a, b))
    return encode(upcast(a) @ upcast(b) + upcast(acc), acc.dtype.scalar)


def _atomic(self: Any, original: Callable, op: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> TensorHandle:
    if not values.dtype.scalar.is_bf16():
        return original(self, op, pointers, values, mask, *rest)
    # Addition is the only atomic on bfloat16. It goes lane by lane, since lanes may share an address.
    before, on = np.zeros(values.data.shape, np.uint16), np.array([True])
    for lane in zip(*np.nonzero(mask.data), strict=True):
        address = pointers.data[lane].reshape(1)
        old = TensorHandle(stock._interpreter.load(address, on, np.zeros(1, np.uint16), before.dtype), tl.bfloat16)
        new = self.create_fadd(old, TensorHandle(values.data[lane].reshape(1), tl.bfloat16))
        stock._interpreter.store(address, new.data, on)
        before[lane] = old.data[0]
    return TensorHandle(before, tl.bfloat16)


def _accumulate(self: Any, original: Callable, block: tl.tensor) -> Any:
    if block.dtype.name not in KEPT_AS_BITS:
        return original(self, block)
    result = original(self, self.to_tensor(decode(block.handle), tl.float32))
    total = result[0] if isinstance(result, list) else result  # a scan returns a list of one
    total = total.to(block.dtype)
    return [total] if isinstance(result, list) else total


def _extreme(self: Any, original: Callable, block: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
    # The same values as nanmax and nanmin, without their warning about a row that is all NaN.
    quiet: dict[Any, Any] = {np.nanmax: np.fmax.reduce, np.nanmin: np.fmin.reduce}
    val_reduce_op = quiet.get(val_reduce_op, val_reduce_op)
    if block.dtype.name not in KEPT_AS_BITS:
        return original(self, block, val_reduce_op, idx_reduce_op)
    result = original(self, self.to_tensor(decode(block.handle), tl.float32), val_reduce_op, idx_reduce_op)
    return (result[0].to(block.dtype), result[1]) if idx_reduce_op else result.to(block.dtype)


CORRECTIONS: list[tuple[Any, str, Callable]] = [
    (InterpreterBuilder, "cast_impl", _cast),
    (InterpreterBuilder, "create_fp_to_fp", _cast_with_rounding),
    (InterpreterBuilder, "unary_op", _unary),
    (InterpreterBuilder, "binary_op", _binary),
    (InterpreterBuilder, "create_clampf", _clamp),
    (InterpreterBuilder, "create_fma", _fma),
    (InterpreterBuilder, "create_dot", _dot),
    (InterpreterBuilder, "create_atomic_rmw", _atomic),
    (stock.ReduceOps, "sum", _accumulate),
    (stock.ReduceOps, "min_max", _extreme),
    (stock.ScanOps, "cumsum", _accumulate),
    (stock.ScanOps, "cumprod", _accumulate),
]
