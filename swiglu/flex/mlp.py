"""A gated MLP with FP8 weights, for inference."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swiglu import backends
from swiglu.activation import Activation, resolve
from swiglu.flex import checks, measured
from swiglu.flex.delayed import DelayedScale
from swiglu.flex.functional import gate_up, quantize
from swiglu.flex.measured import E4M3
from swiglu.flex.state import FixedDtypes
from swiglu.flex.tensor import FlexTensor
from swiglu.layout import rows
from swiglu.recognise import Found, recognise

ALIGNMENT = 16  # FP8 products want both sides of a weight to be multiples of this
FEW_TOKENS = 256  # up to here launches count: measuring each token's scale takes fewer than keeping a history


class FlexMLP(FixedDtypes):
    """A gated MLP in e4m3, with one scale for each row of each weight. Make one with `from_module`.

    By default each token's scales are measured, so nothing is clipped, and no token can change another's result.

    Args:
        hidden_size: A multiple of 16.
        intermediate_size: It is padded with zeros to a multiple of 16.
        delayed: Predict one scale for all of y from earlier calls, which saves y's trip through memory in bfloat16.
            It clips when y outgrows the prediction. Calls of up to 256 tokens are measured all the same.
    """

    gate_up_weight: Tensor
    gate_up_scale: Tensor
    gate_up_bias: Tensor | None
    down_weight: Tensor
    down_scale: Tensor
    down_bias: Tensor | None
    one: Tensor

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        activation: str | Activation = "silu",
        delayed: bool | DelayedScale = False,
        backend: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if hidden_size % ALIGNMENT:
            raise ValueError(f"FP8 products need a hidden size that is a multiple of {ALIGNMENT}, not {hidden_size}")
        backends.check(backend)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation, self.backend = resolve(activation), backend
        width = intermediate_size + -intermediate_size % ALIGNMENT
        for name, shape in (("gate_up", (2 * width, hidden_size)), ("down", (hidden_size, width))):
            self.register_buffer(f"{name}_weight", torch.zeros(shape, dtype=E4M3, device=device))
            self.register_buffer(f"{name}_scale", torch.ones(shape[0], 1, dtype=torch.float32, device=device))
            zeros = torch.zeros(shape[0], dtype=torch.float32, device=device)
            self.register_buffer(f"{name}_bias", zeros if bias else None)
        self.register_buffer("one", torch.ones((), dtype=torch.float32, device=device), persistent=False)
        self.delayed = (DelayedScale() if delayed is True else delayed).to(zeros.device) if delayed else None

    @classmethod
    def from_module(
        cls,
        mlp: nn.Module,
        *,
        activation: str | Activation | None = None,
        delayed: bool | DelayedScale = False,
        backend: str | None = None,
    ) -> Self:
        """The FP8 form of a `GatedMLP`, or of an MLP like Llama's or Phi-3's, which is left as it is.

        Raises ValueError unless it computes a gated MLP of plain `nn.Linear` layers, with `activation` if given.
        """
        return cls._from_weights(recognise(mlp, activation), delayed, backend).train(mlp.training)

    @classmethod
    @torch.no_grad()
    def _from_weights(cls, found: Found, delayed: bool | DelayedScale, backend: str | None) -> Self:
        (hidden, width), device = found.w_down.shape, found.w_down.device
        bias = any(b is not None for b in (found.b_gate, found.b_up, found.b_down))
        new = cls(hidden, width, bias, activation=found.activation, delayed=delayed, backend=backend, device=device)
        padding = new.down_weight.shape[1] - width
        gate_and_up = torch.cat([F.pad(w, (0, 0, 0, padding)) for w in (found.w_gate, found.w_up)])
        new.gate_up_weight, new.gate_up_scale = quantize(gate_and_up, per_row=True, backend=backend)
        new.down_weight, new.down_scale = quantize(F.pad(found.w_down, (0, padding)), per_row=True, backend=backend)
        if new.gate_up_bias is not None and new.down_bias is not None:
            parts = *new.gate_up_bias.view(2, -1)[:, :width], new.down_bias
            for part, b in zip(parts, (found.b_gate, found.b_up, found.b_down), strict=True):
                if b is not None:
                    part.copy_(b)
        return new

    def forward(self, x: Tensor) -> Tensor:
        checks.tensor("an FP8 MLP's input", x, checks.WIDE)
        if x.shape[-1:] != (self.hidden_size,) or x.device != self.down_weight.device:
            raise ValueError(
                f"x has shape {tuple(x.shape)} on {x.device}, "
                f"but this MLP takes [..., {self.hidden_size}] on {self.down_weight.device}"
            )
        tokens, w, b = rows(x), FlexTensor(self.gate_up_weight, self.gate_up_scale), self.gate_up_bias
        if tokens.shape[0] > FEW_TOKENS and self.delayed is not None:
            y, actual_scale, _ = gate_up(
                quantize(tokens, per_row=True, backend=self.backend),
                w,
                b,
                layout="gate_up",
                activation=self.activation,
                expected_scale=self.delayed.expected_scale,
                backend=self.backend,
            )
            self.delayed.update(actual_scale)
        else:
            y = measured.gate_up(tokens, w, b, self.activation, self.backend)
        return self._down(y).to(x.dtype).view(x.shape)

    def _down(self, y: FlexTensor) -> Tensor:
        count, w, bias = y.data.shape[0], FlexTensor(self.down_weight, self.down_scale), self.down_bias
        if not (y.data.is_cuda and y.data.numel()) or self.backend == "torch":
            with torch.autocast(y.data.device.type, enabled=False):
                return F.linear(y.dequantize(), w.dequantize(), bias)
        # This K is the long one, so `use_fast_accum` stays off: it would cost accuracy, and gain 4% of the MLP.
        if count > FEW_TOKENS:
            scales = y.scale.expand(count, 1).contiguous(), w.scale.T
            bias = None if bias is None else bias.bfloat16()
            return torch._scaled_mm(y.data, w.data.T, *scales, bias, out_dtype=torch.bfloat16)
        # For few tokens torch's product with row scales takes half as long again as the one with single scales.
        if count == 1:
            out = torch._scaled_mm(y.data, w.data.T, y.scale.view(()), self.one, out_dtype=torch.bfloat16)
        else:
            out = torch._scaled_mm(y.data, w.data.T, self.one, self.one, out_dtype=torch.bfloat16).mul_(y.scale)
        out.mul_(w.scale.T)
        return out if bias is None else out.add_(bias)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self.one = self.down_scale.new_ones(())  # in case the module was made on the meta device

    def extra_repr(self) -> str:
        return f"{self.hidden_size} → {self.intermediate_size}, activation={self.activation}, backend={self.backend!r}"
