"""y = act(gate) · (up + up_offset) / y_scale in FP8 or 16 bits, with the amax measured in the same pass.

Two reads and one write per element: 5 bytes from bfloat16 to FP8, and 3 from FP8. With no up, it only quantises gate.
"""

import torch
import triton
import triton.language as tl

from swiglu.kernels import indexing
from swiglu.kernels.interface import Options, Plan, Quantize, nothing_to_do, takes
from swiglu.kernels.launcher import sm_count
from swiglu.kernels.triton.activation import constant, gated
from swiglu.kernels.triton.indexing import indexing_arguments, load_gate_up, pointers
from swiglu.kernels.triton.launch import TritonLauncher, operand_names
from swiglu.kernels.triton.quantization import (
    bits_of,
    inverse,
    live_rows,
    magnitude,
    quantize,
    report,
    rounding_arguments,
)
from swiglu.operands import unpacked

# Measured on an H100 at 8192 × 14336. A grid that just fills the GPU is 3 to 6% slower, as some SMs finish early. A
# large one wastes time on programs with nothing to do when most rows are dead, so `n_tokens` gets a quarter as many.
WARPS = 8
ELEMENTS_PER_THREAD = 16
PROGRAMS_PER_SM = 128


@triton.jit(do_not_specialize=["count", "rows"])
def swiglu_quantize(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    y_scale_ptr: tl.tensor,
    n_tokens_ptr: tl.tensor,
    y_ptr: tl.tensor,
    actual_scale_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    row_vectors: tl.tensor,
    sizes: tl.tuple,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    y_strides: tl.tuple,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    PAIRED: tl.constexpr,
    INT64: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    MAX: tl.constexpr,
    SATURATE: tl.constexpr,
    HARDWARE: tl.constexpr,
    ZERO_DEAD_ROWS: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    INDEX: tl.constexpr = tl.int64 if INT64 else tl.uint32
    live = count.to(INDEX)
    if n_tokens_ptr is not None:
        live = live_rows(n_tokens_ptr, rows).to(INDEX) * tl.cast(row_vectors, INDEX)
    if x_scale_ptr is not None and not PER_TOKEN:
        x_scale = tl.load(x_scale_ptr)
    factor = None if y_scale_ptr is None else inverse(tl.load(y_scale_ptr))
    amax, checksum = tl.zeros((VECTORS,), tl.int32), tl.zeros((VECTORS,), tl.int32)
    # In a grid-stride loop, a program's amax costs one reduction and one atomic, and dead rows cost nothing.
    for tile in range(tl.program_id(0), ((live + VECTORS - 1) // VECTORS).to(tl.int32), tl.num_programs(0)):
        index = tl.cast(tile, INDEX) * VECTORS + tl.arange(0, VECTORS).to(INDEX)
        mask = (index < live)[:, None]
        if PER_TOKEN:
            x_scale = tl.load(x_scale_ptr + index[:, None] // tl.cast(row_vectors, INDEX), mask)
        if up_ptr is None:
            y = tl.load(pointers(gate_ptr, gate_strides, index, sizes, LANES, False), mask).to(tl.float32)
        else:
            gate, up = load_gate_up(gate_ptr, up_ptr, gate_strides, up_strides, index, mask, sizes, LANES, PAIRED)
            if x_scale_ptr is not None:
                gate, up = gate * x_scale, up * x_scale
            y = gated(gate, up, ACT)
        if y_ptr is not None and y_scale_ptr is None:  # A scale that is yet to be chosen has to fit what is stored.
            y = y.to(y_ptr.dtype.element_ty).to(tl.float32)
        if actual_scale_ptr is not None:
            amax = tl.maximum(amax, tl.where(index < live, tl.max(magnitude(y, y_scale_ptr is None), 1), 0))
        if y_ptr is not None:
            stored = quantize(y, factor, y_ptr.dtype.element_ty, MAX, SATURATE, HARDWARE)
            tl.store(pointers(y_ptr, y_strides, index, sizes, LANES, False), stored, mask)
            if checksum_ptr is not None:
                checksum += tl.where(index < live, tl.sum(bits_of(stored), 1), 0)
    report(actual_scale_ptr, amax, checksum_ptr, checksum, MAX)

    if ZERO_DEAD_ROWS:
        tiles = ((count.to(INDEX) - live + VECTORS - 1) // VECTORS).to(tl.int32)
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            index = live + tl.cast(tile, INDEX) * VECTORS + tl.arange(0, VECTORS).to(INDEX)
            zeros = tl.zeros((VECTORS, LANES), tl.float32).to(y_ptr.dtype.element_ty)
            tl.store(pointers(y_ptr, y_strides, index, sizes, LANES, False), zeros, (index < count.to(INDEX))[:, None])


@takes(*operand_names(swiglu_quantize))
def plan_quantize(operands: Quantize, options: Options) -> Plan[Quantize]:
    t, quantization = unpacked(operands, options.layout), options.quantization
    assert quantization is not None
    if t.gate.numel() == 0:
        return nothing_to_do
    width, per_token = t.gate.shape[-1], t.x_scale is not None and t.x_scale.numel() > 1
    by_row = per_token or t.n_tokens is not None  # Then no vector may cross from one row into the next.
    row_major = torch.empty(t.gate.shape, device="meta")
    index = indexing.plan({"gate": t.gate, "up": t.up, "y": t.y}, row_major, options.layout, width if by_row else 0)
    vectors = 32 * WARPS * max(1, min(4, ELEMENTS_PER_THREAD // index.lanes))
    full_grid = PROGRAMS_PER_SM * sm_count(t.gate.device) // (1 if t.n_tokens is None else 4)
    arguments = dict(
        indexing_arguments(index, vectors) | rounding_arguments(quantization, t.gate.device, t.checksum is not None),
        rows=t.gate.numel() // width,
        row_vectors=width // index.lanes if by_row else None,
        PER_TOKEN=per_token,
        ZERO_DEAD_ROWS=quantization.zero_dead_rows and t.n_tokens is not None and t.y is not None,
        ACT=constant(options.activation),
    )
    programs = min(triton.cdiv(index.count, vectors), full_grid)
    return TritonLauncher(swiglu_quantize, programs, operands, options.layout, arguments, num_warps=WARPS)
