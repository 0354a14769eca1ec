"""The Triton kernels' side of the indexing that `kernels/indexing.py` plans.

Triton vectorises only what it can prove aligned, and by itself it knows only multiples of 16. The host has worked out
the widest vector that every address allows, and the kernel says so.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from swiglu.kernels import indexing
from swiglu.kernels.interface import Launch, Options, nothing_to_do
from swiglu.kernels.triton.activation import constant
from swiglu.kernels.triton.launch import TritonLauncher
from swiglu.operands import unpacked

# Measured on an H100: more elements per thread gain nothing on large tensors, and cost up to 1 µs on small ones.
WARPS = 4
ELEMENTS_PER_THREAD = 4  # A thread takes one whole vector if that is more.


def plan_elementwise(kernel: Any, operands: Any, options: Options, order: Tensor) -> Launch[Any]:
    """A launcher for a kernel that indexes all its operands alike, in the memory order of the view `order`."""
    if order.numel() == 0:
        return nothing_to_do
    index = indexing.plan(unpacked(operands, options.layout)._asdict(), order, options.layout)
    vectors = 32 * WARPS * max(1, ELEMENTS_PER_THREAD // index.lanes)
    arguments = indexing_arguments(index, vectors) | {"ACT": constant(options.activation)}
    programs = triton.cdiv(index.count, vectors)
    return TritonLauncher(kernel, programs, operands, options.layout, arguments, num_warps=WARPS)


def indexing_arguments(index: indexing.Indexing, vectors: int) -> dict[str, Any]:
    strides = {f"{name}_strides": steps for name, steps in index.strides.items()}
    constants = {"VECTORS": vectors, "LANES": index.lanes, "PAIRED": index.paired, "INT64": index.int64}
    return {"count": index.count, "sizes": index.sizes} | strides | constants


@triton.jit
def vectors(count: tl.tensor, VECTORS: tl.constexpr, INT64: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The numbers of this program's vectors, and which of them exist. Every offset inherits the numbers' type."""
    program = tl.program_id(0).to(tl.int64 if INT64 else tl.uint32)
    index = program * VECTORS + tl.arange(0, VECTORS).to(program.dtype)
    return index, (index < count.to(index.dtype))[:, None]


@triton.jit
def pointers(
    base: tl.tensor, strides: tl.tuple, index: tl.tensor, sizes: tl.tuple, LANES: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """[vectors, LANES] addresses in one view, or [vectors, 2·LANES] in a gate view and the up view between it."""
    offset = tl.zeros_like(index)
    for dim in tl.static_range(len(strides) - 2):
        size = tl.cast(sizes[dim], index.dtype)
        offset += index % size * tl.cast(strides[1 + dim], index.dtype)
        index //= size
    offset += index * tl.cast(strides[len(strides) - 1], index.dtype)
    WIDTH: tl.constexpr = 2 * LANES if PAIRED else LANES
    lane = tl.arange(0, WIDTH)
    if not PAIRED:
        lane = lane.to(index.dtype) * tl.cast(strides[0], index.dtype)
    addresses = base + offset[:, None]
    if WIDTH == 1:
        # Seeing that the vectors are neighbours, Triton would give a thread four in a row, and load them one by one.
        addresses = tl.max_contiguous(addresses, [1, 1])
    # The promise matters only where the lanes are neighbours, and there the host has checked it.
    ALIGNMENT: tl.constexpr = WIDTH * base.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(addresses + lane[None, :], [ALIGNMENT, ALIGNMENT])


@triton.jit
def load_gate_up(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    index: tl.tensor,
    mask: tl.tensor,
    sizes: tl.tuple,
    LANES: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    gate = tl.load(pointers(gate_ptr, gate_strides, index, sizes, LANES, PAIRED), mask)
    if PAIRED:
        gate, up = tl.split(tl.reshape(gate, (index.shape[0], LANES, 2)))
    else:
        up = tl.load(pointers(up_ptr, up_strides, index, sizes, LANES, False), mask)
    return gate.to(tl.float32), up.to(tl.float32)
