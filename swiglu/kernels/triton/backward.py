"""d_gate = dy · act′(gate) · (up + up_offset) and d_up = dy · act(gate), with the activation computed again.

Three reads and two writes per element: 10 bytes in bfloat16. The MLP's backward has it write y as well.
"""

import triton
import triton.language as tl

from swiglu.kernels.interface import ActivateBackward, Options, Plan, takes
from swiglu.kernels.triton.activation import gated_backward
from swiglu.kernels.triton.indexing import load_gate_up, plan_elementwise, pointers, vectors
from swiglu.kernels.triton.launch import operand_names
from swiglu.operands import unpacked


@triton.jit(do_not_specialize=["count"])
def swiglu_backward(
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,  # An output that is not wanted is None.
    d_up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    dy_strides: tl.tuple,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    d_gate_strides: tl.tuple,
    d_up_strides: tl.tuple,
    y_strides: tl.tuple,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    PAIRED: tl.constexpr,
    INT64: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    index, mask = vectors(count, VECTORS, INT64)
    dy = tl.load(pointers(dy_ptr, dy_strides, index, sizes, LANES, False), mask).to(tl.float32)
    gate, up = load_gate_up(gate_ptr, up_ptr, gate_strides, up_strides, index, mask, sizes, LANES, PAIRED)
    d_gate, d_up, y = gated_backward(dy, gate, up, ACT)
    if PAIRED:
        tl.store(pointers(d_gate_ptr, d_gate_strides, index, sizes, LANES, True), tl.interleave(d_gate, d_up), mask)
    else:
        if d_gate_ptr is not None:
            tl.store(pointers(d_gate_ptr, d_gate_strides, index, sizes, LANES, False), d_gate, mask)
        if d_up_ptr is not None:
            tl.store(pointers(d_up_ptr, d_up_strides, index, sizes, LANES, False), d_up, mask)
    if y_ptr is not None:
        tl.store(pointers(y_ptr, y_strides, index, sizes, LANES, False), y, mask)


@takes(*operand_names(swiglu_backward))
def plan_backward(operands: ActivateBackward, options: Options) -> Plan[ActivateBackward]:
    return plan_elementwise(swiglu_backward, operands, options, order=unpacked(operands, options.layout).first_output)
