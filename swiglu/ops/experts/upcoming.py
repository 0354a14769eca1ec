"""Backward's GEMMs, planned before the first forward, so that they compile while forward's kernels do.

CuTe takes over a second for each. The plans made here are thrown away, so a wrong forecast costs only that overlap.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from swiglu.kernels import backends, grouped, interface
from swiglu.kernels.interface import Backend
from swiglu.kernels.launcher import is_hopper
from swiglu.ops.elementwise import Options
from swiglu.weight_only import shape_of, transposed

_seen: set[Hashable] = set()


def compile_backward(t: Any, o: Options) -> None:
    """`t` holds the whole layer's operands."""
    device, dtype = t.x.device, t.x.dtype
    if o.backend not in (None, "cute") or not is_hopper(device) or "cute" not in backends.defaults(device, dtype):
        return
    # Planning takes milliseconds, and batches of varying length would pay that at every step.
    key = device, dtype, o, t.w.dtype, t.w.shape, t.w.stride(), t.w_down.shape, t.index.numel().bit_length()
    if key not in _seen and all(operand.numel() for operand in t if operand is not None):
        _seen.add(key)
        for plan in _plan_backward(backends.BACKENDS["cute"].load(), t, o):
            if not isinstance(plan, interface.Refusal):
                plan.compile_ahead(device)


def _plan_backward(backend: Backend, t: Any, o: Options) -> list[Any]:
    """The plans, on meta tensors. The last to run comes first, since a worker is likeliest to finish that in time."""

    def empty(*shape: int, dtype: torch.dtype = t.x.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def like(stack: Tensor | None) -> Any:
        return None if stack is None else torch.empty_like(stack, device="meta")

    (out, width), hidden, rows = shape_of(t.w_down, t.w_down_scale)[1:], t.x.shape[-1], t.index.numel()
    w, w_down, scale, down_scale = map(like, (t.w, t.w_down, t.w_scale, t.w_down_scale))
    tokens, r = t.x.numel() // hidden, grouped.Routing(*[empty(rows, dtype=torch.int32)] * 6)
    x, d_out, y, h = empty(tokens, hidden), empty(tokens, out), empty(rows, width), empty(rows, 2 * width)
    where, plans = (r.offsets, r.tile_count, r.tiles), list[Any]()
    if t.w.requires_grad:
        plans.append(backend.grouped_wgrad(grouped.GroupedWgrad(h, x, w, r.offsets, r.tokens)))
    if t.x.requires_grad:
        dgrad = grouped.GroupedLinear(h, w.mT, empty(rows, hidden), *where, w_scale=transposed(scale))
        plans.append(backend.grouped_linear(dgrad, interface.Options(None, None, only_if_faster=o.backend is None)))
    if t.w_down.requires_grad:
        plans.append(backend.grouped_wgrad(grouped.GroupedWgrad(y, d_out, w_down.mT, r.offsets, r.tokens)))
    if any(operand.requires_grad for operand in (t.x, t.weights, t.w, t.b) if operand is not None):
        weights = empty(tokens, rows // tokens, dtype=t.weights.dtype)
        partials = empty(rows, grouped.partial_sums(width), dtype=torch.float32) if t.weights.requires_grad else None
        outputs = h, None, y if t.w_down.requires_grad else None, partials
        gemm = grouped.GroupedDownBackward(d_out, w_down, h, None, weights, *outputs, *where, r.slots, r.tokens)
        gemm = gemm._replace(w_down_scale=down_scale)
        plans.append(backend.grouped_down_backward(gemm, interface.Options(o.activation, o.layout)))
    return plans
