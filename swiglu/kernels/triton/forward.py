"""y = act(gate) · (up + up_offset). Two reads and one write per element: 6 bytes in bfloat16."""

import triton
import triton.language as tl

from swiglu.kernels.interface import Activate, Options, Plan, takes
from swiglu.kernels.triton.activation import gated
from swiglu.kernels.triton.indexing import load_gate_up, plan_elementwise, pointers, vectors
from swiglu.kernels.triton.launch import operand_names


@triton.jit(do_not_specialize=["count"])
def swiglu_forward(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    y_strides: tl.tuple,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    PAIRED: tl.constexpr,
    INT64: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    index, mask = vectors(count, VECTORS, INT64)
    gate, up = load_gate_up(gate_ptr, up_ptr, gate_strides, up_strides, index, mask, sizes, LANES, PAIRED)
    tl.store(pointers(y_ptr, y_strides, index, sizes, LANES, False), gated(gate, up, ACT), mask)


@takes(*operand_names(swiglu_forward))
def plan_forward(operands: Activate, options: Options) -> Plan[Activate]:
    return plan_elementwise(swiglu_forward, operands, options, order=operands.y)
