"""How a patched module hands a quantised parameter to the kernels."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from swiglu.torch_internals import is_exporting
from swiglu.weight_only import Quantized
from swiglu.weights.fp8 import FP8Weight
from swiglu.weights.frozen import FrozenWeight


def operand_of(weight: FP8Weight | FrozenWeight) -> Any:
    """`weight.operand()`, except that a compiled graph gets the two buffers as inputs of its own.

    Dynamo records a call of a tensor's method, so the subclass would be the graph's input, and torch would unwrap it in
    Python at every call. An exported program does need the parameter, and the method refuses one that is being trained.
    """
    if is_dynamo_compiling() and not is_exporting() and not (torch.is_grad_enabled() and weight.requires_grad):
        return Quantized(*[getattr(weight, name) for name in type(weight).BUFFERS])
    return weight.operand()
