"""`FlexMLP`'s first half with every token's scales measured: quantise x, multiply, and quantise y.

It calls the operators themselves. The public functions would check each step's arguments, and `flex.gate_up` would
spend two more launches on a scale that is not needed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swiglu.activation import Activation
from swiglu.flex import ops
from swiglu.flex.tensor import FlexTensor
from swiglu.ops.inference import Shortcut
from swiglu.ops.operator import Operator, Run

E4M3 = torch.float8_e4m3fn


def gate_up(x: Tensor, w: FlexTensor, b: Tensor | None, activation: Activation, backend: str | None) -> FlexTensor:
    """`x` is a matrix, and `w` is packed as "gate_up"."""
    tensors = x, *w, b
    if run := _shortcut.find(tensors, activation, (backend,), lambda *args: None):
        return run(*tensors)

    def through_op(op: Operator, dtype: torch.dtype, a: Activation, *options: Any) -> Run:
        return lambda *operands: op(operands, a, options)

    return _compose(through_op, x.dtype, activation, backend)(*tensors)


def _prepare(x: Tensor, w: Tensor, w_scale: Tensor, b: Any, activation: Activation, backend: str | None) -> Run:
    # A flexpoint operator is prepared from its first tensor's dtype and device alone.
    return _compose(
        lambda op, dtype, *rest: op.prepare(x.new_empty(0, dtype=dtype), *rest), x.dtype, activation, backend
    )


def _compose(bind: Callable[..., Run], dtype: torch.dtype, activation: Activation, backend: str | None) -> Run:
    """`bind(operator, its first tensor's dtype, activation, *options)` says how each step is called."""
    for_x, for_y = (bind(ops.rows, d, activation, None, backend, E4M3, True, False) for d in (dtype, torch.bfloat16))
    product = bind(ops.gate_up, E4M3, activation, "gate_up", backend, torch.bfloat16, False, False)

    def run(x: Tensor, w: Tensor, w_scale: Tensor, b: Tensor | None) -> FlexTensor:
        y = x.new_empty((x.shape[0], w.shape[0] // 2), dtype=torch.bfloat16)
        product(*_quantised(for_x, x), w, w_scale, b, None, None, y, None, None)
        return _quantised(for_y, y)

    return run


def _quantised(by_rows: Run, x: Tensor) -> FlexTensor:
    q, scale = x.new_empty(x.shape, dtype=E4M3), x.new_empty((x.shape[0], 1), dtype=torch.float32)
    by_rows(x, None, q, scale)
    return FlexTensor(q, scale)


_shortcut = Shortcut(_prepare)
