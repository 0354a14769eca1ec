"""The flexpoint operators. Each writes to outputs that its caller has allocated.

A back end takes part by having functions of these names, from `(layout, activation, Format)` to a launcher that takes
the op's tensors, and returns False to leave them to the next back end. Common to them:

- `q` is the output, y / `scale` in the format's dtype.
- `largest` is raised to max|y| / MAX + 1e-30, and `checksum` is added to.
- With no `scale`, the call measures one: `largest` then ignores NaN and inf, and `q`, if given, is y unscaled.
- Only the first `live` rows are read and counted. `q`'s others are left alone, or zeroed if the format says so.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from swiglu import backends
from swiglu.activation import Activation
from swiglu.flex.tensor import FP8
from swiglu.ops.operator import Operator, Run


class Format(NamedTuple):
    dtype: torch.dtype  # whose largest value is MAX
    saturate: bool
    zero_rest: bool

    @property
    def max(self) -> float:
        return torch.finfo(self.dtype).max


def _operator(name: str, tensors: str) -> Operator:
    def prepare(x: Tensor, *args: Any) -> Run:
        activation: Activation
        *_, activation, layout, backend, dtype, saturate, zero_rest = args
        launch = backends.first_willing(name, backend, x, layout, activation, Format(dtype, saturate, zero_rest))
        if backend != "torch" and (dtype in FP8 or x.dtype in FP8):
            require_fp8(x.device)

        def run(*tensors: Tensor | None) -> None:
            if not launch(*tensors):
                raise RuntimeError(f"backend={backend!r} has no {name} kernel for this call: use 'triton' or None")

        return run

    return Operator(
        name,
        tensors=tensors,
        options="str? layout, str? backend, ScalarType dtype, bool saturate, bool zero_rest",
        returns="()",
        prepare=prepare,
        allocate=lambda *args: None,
        gradient=None,
    )


def require_fp8(device: torch.device) -> None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise RuntimeError(
            f"{torch.cuda.get_device_name(device)} has no FP8: it has compute capability {capability[0]}."
            f"{capability[1]}, and FP8 needs 8.9 (Ada, Hopper) or newer. backend='torch' emulates it, slowly"
        )


_OUTPUTS = "Tensor? scale, Tensor? live, Tensor(a!)? q, Tensor(b!)? largest, Tensor(c!)? checksum"

# y is the gated activation of a packed x, or x itself if there is no layout.
swiglu = _operator("flex_swiglu", f"Tensor x, Tensor? x_scale, {_OUTPUTS}")
gate_up = _operator("flex_gate_up", f"Tensor x, Tensor x_scale, Tensor w, Tensor w_scale, Tensor? b, {_OUTPUTS}")
# Each row of x by a scale of its own: the one given, or else one that is measured and written to `measured`.
rows = _operator("flex_rows", "Tensor x, Tensor? scale, Tensor(a!) q, Tensor(b!)? measured")
