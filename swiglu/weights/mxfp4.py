"""The MXFP4 format. Saved files name these classes."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from swiglu.mxfp4 import BLOCK, MXFP4
from swiglu.weights.expanded import ExpandedWeight, hidden_from_hooks
from swiglu.weights.quantized import QuantizedWeight
from swiglu.weights.store import Buffers

# A parameter has this attribute if `patch` froze it, and nobody has set its `requires_grad` since.
FROZEN_BY_PATCH = "frozen_by_swiglu"

_SETS_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


class MXFP4Weight(QuantizedWeight):
    """A frozen [..., out, in] weight in MXFP4. Gradients pass through it to the input."""

    BUFFERS = ("blocks", "scales")
    TRANSPOSED: ClassVar[bool] = False

    blocks: Tensor
    scales: Tensor

    @classmethod
    def can_quantize(cls, values: Tensor) -> bool:
        return super().can_quantize(values) and cls.input_width(values) % BLOCK == 0

    @classmethod
    def input_width(cls, values: Tensor) -> int:
        return values.shape[-2 if cls.TRANSPOSED else -1]

    @classmethod
    def quantize(cls, values: Tensor) -> Buffers:
        return MXFP4.quantize(values.mT if cls.TRANSPOSED else values)

    def operand(self) -> MXFP4:
        """The buffers, as the functions take them. They are [..., out, in] even if this tensor is transposed."""
        self.check_frozen()
        return self._buffers()

    def _buffers(self) -> MXFP4:
        if not is_compiling() and self.store is not None:
            self._own_store()
        return MXFP4(self.blocks, self.scales)

    def check_frozen(self) -> None:
        if torch.is_grad_enabled() and self.requires_grad:
            raise RuntimeError("an MXFP4 weight cannot be trained: set its requires_grad to False, and add an adapter")

    def dequantize(self) -> Tensor:
        values = self._buffers().dequantize(self.dtype)
        return values.mT if self.TRANSPOSED else values

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self.check_frozen()
        if is_compiling() or not (torch.is_grad_enabled() and x.requires_grad):
            return F.linear(x, self.dequantize(), bias)
        # Backward expands the weight again, or a training step would hold all of the model's in 16 bits.
        weight = ExpandedWeight(self.dequantize, self.shape, None, self.dtype, self.device)
        with hidden_from_hooks(weight):
            return F.linear(x, weight, bias)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _SETS_REQUIRES_GRAD:  # PEFT freezes the whole model, and `unpatch` must not undo that.
            vars(args[0]).pop(FROZEN_BY_PATCH, None)
        return super().__torch_function__(function, types, args, kwargs)


class TransposedMXFP4Weight(MXFP4Weight):
    """A stack that is stored as [experts, in, out], as gpt-oss's and Llama 4's are."""

    TRANSPOSED = True
