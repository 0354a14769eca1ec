"""Converts between the interpreter's blocks and the numbers that they hold, rounding as a GPU does."""

import functools
from collections.abc import Callable

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

# The FP8 formats of NVIDIA's GPUs, each with the code of its largest finite number. Higher codes are infinity or NaN.
LARGEST_FP8_CODE = {"fp8e4nv": 0x7E, "fp8e5": 0x7B}
KEPT_AS_BITS = {"bf16", *LARGEST_FP8_CODE}


@functools.cache
def _fp8_values(name: str) -> np.ndarray:
    """The number that each of the 256 codes stands for."""
    dtype, largest = tl.dtype(name), LARGEST_FP8_CODE[name]
    steps = 2**dtype.fp_mantissa_width
    exponent, fraction = np.divmod(np.arange(128), steps)
    values = np.ldexp(fraction / steps + (exponent > 0), np.maximum(exponent, 1) - dtype.exponent_bias)
    values[largest + 1 :] = np.nan
    if name == "fp8e5":
        values[largest + 1] = np.inf
    return np.concatenate([values, -values]).astype(np.float32)


def decode(handle: TensorHandle) -> np.ndarray:
    """A block's numbers, in a type that NumPy can compute with."""
    name = handle.dtype.scalar.name
    if name == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(name)[handle.data] if name in LARGEST_FP8_CODE else handle.data


def round_to(values: np.ndarray, dtype: tl.dtype, rounding: Callable = np.rint) -> np.ndarray:
    """Round to `dtype`'s precision in one step: going through float32 would round a float64 twice."""
    values = values.astype(np.longdouble if values.dtype in (np.int64, np.uint64) else np.float64)
    exponent = np.maximum(np.frexp(values)[1] - 1, 1 - dtype.exponent_bias)
    last_place = exponent - dtype.fp_mantissa_width
    return np.ldexp(rounding(np.ldexp(values, -last_place)), last_place)


def encode(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """A block of `dtype` that holds `values`, rounded to nearest with ties to even."""
    if dtype.name not in KEPT_AS_BITS:
        return TensorHandle(values.astype(stock._get_np_dtype(dtype), copy=False), dtype)
    rounded = round_to(values, dtype).astype(np.float32)
    if dtype.name == "bf16":
        return TensorHandle(np.where(np.isnan(rounded), 0x7FFF, rounded.view(np.uint32) >> 16).astype(np.uint16), dtype)
    # The GPU's instruction is cvt.satfinite: whatever is too large, infinity included, becomes the largest number.
    below_largest = _fp8_values(dtype.name)[: LARGEST_FP8_CODE[dtype.name]]
    codes = np.searchsorted(below_largest, np.abs(rounded)) + 0x80 * np.signbit(rounded)
    return TensorHandle(np.where(np.isnan(rounded), 0x7F, codes).astype(np.uint8), dtype)


def upcast(handle: TensorHandle) -> np.ndarray:
    """Floats as float64, so that a result, once rounded, does not depend on this CPU's vector instructions."""
    return decode(handle).astype(np.float64) if handle.dtype.scalar.is_floating() else handle.data


def to_integer(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """Converts floats as PTX's `cvt.rzi` does: toward zero, and clamped to the range of the integer type."""
    # The compiler converts to 16 bits when 8 are wanted, and then drops the upper half.
    bits = max(16, dtype.primitive_bitwidth)
    limits = np.iinfo(f"{'int' if dtype.is_int_signed() else 'uint'}{bits}")
    whole = np.trunc(values.astype(np.float64))
    too_large = whole >= float(limits.max + 1)  # Unlike the maximum, this power of two is exact as a float.
    result = np.where(too_large | np.isnan(whole), 0, whole.clip(min=limits.min)).astype(limits.dtype)
    result[too_large] = limits.max
    if 64 in (bits, 8 * values.itemsize):  # NaN becomes zero, unless either type has 64 bits. Then it is the top bit.
        result[np.isnan(whole)] = limits.min or 2 ** (bits - 1)
    return encode(result, dtype)
