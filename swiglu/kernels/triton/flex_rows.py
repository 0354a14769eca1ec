"""Each row divided by a scale of its own: 3 bytes an element from bfloat16 to FP8.

A program keeps the first block of its row in registers. The rest of a longer row it reads twice, to measure and to
round, and the second read finds it in the cache.
"""

import functools
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from swiglu.activation import Activation
from swiglu.flex.ops import Format
from swiglu.kernels.triton.flex import (
    await_predecessor,
    converts_in_hardware,
    inverse,
    magnitude,
    narrow,
    scale_of,
    starts_early,
)
from swiglu.kernels.triton.launch import Launcher, Plan
from swiglu.layout import rows

MAX_BLOCK = 16384
ELEMENTS_A_THREAD = 32


@triton.jit
def swiglu_flex_rows(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,  # one of this and measured_ptr is None
    q_ptr: tl.tensor,
    measured_ptr: tl.tensor,
    width: tl.tensor,
    x_strides: tl.tuple,
    BLOCK: tl.constexpr,
    LONGER: tl.constexpr,  # than one block; without the loops, more programs fit a multiprocessor
    MAX: tl.constexpr,
    HARDWARE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_predecessor(EARLY)
    row = tl.program_id(0).to(tl.int64)
    x_ptr, q_ptr = x_ptr + row * x_strides[0], q_ptr + row * width
    first = block(x_ptr, x_strides[1], 0, width, BLOCK)
    if scale_ptr is None:
        largest = tl.max(magnitude(first, True))
        for start in range(BLOCK, width if LONGER else BLOCK, BLOCK):
            largest = tl.maximum(largest, tl.max(magnitude(block(x_ptr, x_strides[1], start, width, BLOCK), True)))
        scale = scale_of(largest, MAX)
        tl.store(measured_ptr + row, scale)
    else:
        scale = tl.load(scale_ptr + row)
    factor, cols = inverse(scale), tl.arange(0, BLOCK)
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty
    tl.store(q_ptr + cols, narrow(first * factor, DTYPE, MAX, True, HARDWARE), cols < width)
    for start in range(BLOCK, width if LONGER else BLOCK, BLOCK):
        x = block(x_ptr, x_strides[1], start, width, BLOCK)
        tl.store(q_ptr + start + cols, narrow(x * factor, DTYPE, MAX, True, HARDWARE), start + cols < width)


@triton.jit
def block(x_ptr: tl.tensor, stride: tl.tensor, start: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    cols = start + tl.arange(0, BLOCK)
    return tl.load(x_ptr + cols.to(tl.int64) * stride, cols < width, other=0.0).to(tl.float32)


def flex_rows(layout: None, activation: Activation, format: Format) -> Callable[..., None]:
    launcher = Launcher(functools.partial(_plan, format), None, pairs={})

    def launch(x: Tensor, scale: Tensor | None, *outputs: Tensor | None) -> None:
        launcher(rows(x), None if scale is None else scale.contiguous(), *outputs)

    return launch


def _plan(format: Format, x: Tensor, *_: Tensor | None) -> Plan | None:
    count, width = x.shape
    size = min(MAX_BLOCK, triton.next_power_of_2(max(width, 1)))
    warps = max(1, size // (32 * ELEMENTS_A_THREAD))
    early = starts_early(x.device)
    args = width, x.stride(), size, width > size, format.max, converts_in_hardware(x.device, True, False), early
    return Plan(swiglu_flex_rows, count, *args, num_warps=warps, launch_pdl=early) if count else None
