"""The FP8 format. Saved files name this class."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from swiglu.formats import FlexTensor, quantize_weight
from swiglu.weights.quantized import QuantizedWeight
from swiglu.weights.store import Buffers


class FP8Weight(QuantizedWeight):
    """An [out, in] weight in e4m3 with per-channel scales."""

    BUFFERS = ("fp8_data", "fp8_scale")

    fp8_data: Tensor
    fp8_scale: Tensor

    @classmethod
    def quantize(cls, values: Tensor) -> Buffers:
        return quantize_weight(values)

    def operand(self) -> FlexTensor:
        """The buffers, as `mlp_fp8` takes them. This is on decoding's path, so it makes no call into torch."""
        if not is_compiling() and (store := self.store) is not None and store.original is not self.original:
            self._own_store()
        return FlexTensor(self.fp8_data, self.fp8_scale)

    def dequantize(self) -> Tensor:
        data, scale = self.operand()
        # Every e4m3 value is exact in 16 bits, and `mul_` computes in float32, so this rounds only once.
        return data[:, : self.shape[1]].to(self.dtype).mul_(scale)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_grad_enabled() and self.requires_grad:
            raise RuntimeError("a quantised weight is for inference: call the model under torch.no_grad()")
        return F.linear(x, self.dequantize(), bias)
