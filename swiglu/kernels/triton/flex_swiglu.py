"""q = act(gate) · (up + up_offset) / scale in a narrow type, and the largest |y| in the same pass.

Two reads and one write an element: 5 bytes from bfloat16 to FP8, and 3 from FP8. With no up, y is the input itself.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from swiglu.activation import Activation
from swiglu.flex.ops import Format
from swiglu.kernels.triton import walk
from swiglu.kernels.triton.activation import constant, gated
from swiglu.kernels.triton.flex import bits_of, converts_in_hardware, inverse, live_rows, magnitude, narrow, report
from swiglu.kernels.triton.launch import Launcher, Plan, gpu
from swiglu.kernels.triton.walk import load_gate_up, pointers

# Measured on an H100 at 8192 × 14336. A grid that just fills the GPU is 3 to 6% slower, as some multiprocessors finish
# early. A large one wastes time on programs with nothing to do when most rows are dead.
WARPS = 8
ELEMENTS_A_THREAD = 16
PROGRAMS_A_MULTIPROCESSOR = 128  # and a quarter of that with a row count


@triton.jit(do_not_specialize=["count", "rows"])
def swiglu_flex(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    live_ptr: tl.tensor,
    q_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    row_vectors: tl.tensor,
    sizes: tl.tuple,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    q_strides: tl.tuple,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    PAIRED: tl.constexpr,
    WIDE: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    MAX: tl.constexpr,
    SATURATE: tl.constexpr,
    HARDWARE: tl.constexpr,
    ZERO_REST: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.uint32
    live = count.to(INDEX)
    if live_ptr is not None:
        live = live_rows(live_ptr, rows).to(INDEX) * tl.cast(row_vectors, INDEX)
    if x_scale_ptr is not None and not ROW_SCALES:
        x_scale = tl.load(x_scale_ptr)
    if scale_ptr is not None:
        factor = inverse(tl.load(scale_ptr))
    largest, total = tl.zeros((VECTORS,), tl.int32), tl.zeros((VECTORS,), tl.int32)
    # A program walks many tiles, so that its maximum costs one reduction and one atomic, and dead rows cost nothing.
    for tile in range(tl.program_id(0), ((live + VECTORS - 1) // VECTORS).to(tl.int32), tl.num_programs(0)):
        index = tl.cast(tile, INDEX) * VECTORS + tl.arange(0, VECTORS).to(INDEX)
        mask = (index < live)[:, None]
        if ROW_SCALES:
            x_scale = tl.load(x_scale_ptr + index[:, None] // tl.cast(row_vectors, INDEX), mask)
        if up_ptr is None:
            y = tl.load(pointers(gate_ptr, gate_strides, index, sizes, LANES, False), mask).to(tl.float32)
        else:
            gate, up = load_gate_up(gate_ptr, up_ptr, gate_strides, up_strides, index, mask, sizes, LANES, PAIRED)
            if x_scale_ptr is not None:
                gate, up = gate * x_scale, up * x_scale
            y = gated(gate, up, ACT)
        if largest_ptr is not None:
            largest = tl.maximum(largest, tl.where(index < live, tl.max(magnitude(y, scale_ptr is None), 1), 0))
        if q_ptr is not None:
            q = narrow(y * factor, q_ptr.dtype.element_ty, MAX, SATURATE, HARDWARE)
            tl.store(pointers(q_ptr, q_strides, index, sizes, LANES, False), q, mask)
            if checksum_ptr is not None:
                total += tl.where(index < live, tl.sum(bits_of(q), 1), 0)
    report(largest_ptr, largest, checksum_ptr, total, MAX)

    if ZERO_REST:
        tiles = ((count.to(INDEX) - live + VECTORS - 1) // VECTORS).to(tl.int32)
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            index = live + tl.cast(tile, INDEX) * VECTORS + tl.arange(0, VECTORS).to(INDEX)
            zeros = tl.zeros((VECTORS, LANES), tl.float32).to(q_ptr.dtype.element_ty)
            tl.store(pointers(q_ptr, q_strides, index, sizes, LANES, False), zeros, (index < count.to(INDEX))[:, None])


def flex_swiglu(layout: str | None, activation: Activation, format: Format) -> Callable[..., None]:
    launcher = Launcher(functools.partial(_plan, layout, activation, format), layout, pairs={0: -1})

    def launch(x: Tensor, x_scale: Tensor | None, *rest: Tensor | None) -> None:
        launcher(x, None, None if x_scale is None else x_scale.contiguous(), *rest)

    return launch


def _plan(
    layout: str | None,
    activation: Activation,
    format: Format,
    gate: Tensor,
    up: Tensor | None,
    x_scale: Tensor | None,
    scale: Tensor | None,
    live: Tensor | None,
    q: Tensor | None,
    largest: Tensor | None,
    checksum: Tensor | None,
) -> Plan | None:
    if gate.numel() == 0:
        return None
    width, row_scales = gate.shape[-1], x_scale is not None and x_scale.numel() > 1
    row_major, by_row = torch.empty(gate.shape, device="meta"), row_scales or live is not None
    w = walk.over((gate, up, q), row_major, [0] if layout == "interleaved" else [], width if by_row else 0)
    vectors = 32 * WARPS * max(1, min(4, ELEMENTS_A_THREAD // w.lanes))
    most = PROGRAMS_A_MULTIPROCESSOR * gpu(gate.device)[1]
    programs = min(triton.cdiv(w.count, vectors), most if live is None else most // 4)
    sizes = w.count, gate.numel() // width, width // w.lanes if by_row else None, w.sizes, *w.strides
    hardware = converts_in_hardware(gate.device, format.saturate, checksum is not None)
    rounding = format.max, format.saturate, hardware, format.zero_rest and live is not None and q is not None
    constants = vectors, w.lanes, w.paired, w.wide, row_scales, *rounding, constant(activation)
    return Plan(swiglu_flex, programs, *sizes, *constants, num_warps=WARPS)
