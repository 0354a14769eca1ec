"""All that is assumed of bitsandbytes, which is never imported here. A layer that differs is called as a module.

`Linear4bit` casts its input to its compute dtype, multiplies with the weight expanded in that dtype, and casts the
result back to the input's dtype.
"""

import copy
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swiglu.modules import PLAIN_TENSORS, WeightAndBias, has_own_forward, written_in
from swiglu.torch_internals import has_global_hook, is_hooked, weight_and_bias
from swiglu.weights import DTYPES, ExpandedWeight

_LAYERS, _FUNCTIONS = "bitsandbytes.nn.modules", "bitsandbytes.functional"
_CLASSES = ("Linear4bit", "LinearNF4", "LinearFP4")

FEW_TOKENS = 64  # Up to this many on an H100, bitsandbytes may decode the weight inside a GEMM of its own.


def is_four_bit(layer: nn.Module) -> bool:
    """Whether this is bitsandbytes' own class for a 4-bit linear layer, and not a subclass."""
    return type(layer).__module__ == _LAYERS and type(layer).__name__ in _CLASSES


def is_worth_expanding(x: Tensor, layer: nn.Module) -> bool:
    """Whether to stand in for 4-bit layers in this call. Inference and few tokens are left to bitsandbytes' kernels.

    In training the answer must not depend on whether gradients are on. A reentrant checkpoint runs once without them
    and once with them, and both passes have to draw the same dropout masks.
    """
    if _LAYERS not in sys.modules or type(x) is not Tensor or x.is_nested or x.dtype not in DTYPES:
        return False
    if _autocast_dtype(x) not in (None, x.dtype) and x.dtype != torch.float32:
        return False  # PEFT would promote the sum of two 16-bit dtypes to float32.
    return x.shape[:-1].numel() > FEW_TOKENS and (torch.is_grad_enabled() or getattr(layer, "training", False))


def four_bit_linear(layer: Any) -> WeightAndBias | None:
    """The weight and bias, if calling `layer` is `F.linear` on them between two casts."""
    if not is_four_bit(layer) or is_hooked(layer) or has_global_hook():
        return None
    if written_in(type(layer).forward) != _LAYERS or not has_own_forward(layer):
        return None
    dtype, (packed, bias) = getattr(layer, "compute_dtype", None), weight_and_bias(layer)
    # A layer's first call settles a compute dtype that was left open, and converts a bias for good. An optimiser's
    # state has to be made after that.
    is_settled = getattr(layer, "compute_type_is_set", False) and dtype in DTYPES
    if not is_settled or (bias is not None and bias.requires_grad and bias.dtype != dtype):
        return None
    return expanded_parameters(layer) if _can_expand(layer, packed) else None


def expanded_parameters(layer: Any) -> WeightAndBias:
    """`four_bit_linear` without its checks. Both tensors have the dtype that the GEMM will run in."""
    packed, bias = weight_and_bias(layer)
    dtype = _autocast_dtype(packed) or layer.compute_dtype
    # bitsandbytes expands to the state's dtype, which is the one that the weight had before it was quantised.
    state = copy.copy(_quant_state(layer, packed))
    state.dtype = dtype
    make = partial(sys.modules[_FUNCTIONS].dequantize_4bit, packed.data, state)
    return ExpandedWeight(make, state.shape, None, dtype, packed.device), None if bias is None else bias.to(dtype)


def _autocast_dtype(like: Tensor) -> torch.dtype | None:
    kind = like.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _quant_state(layer: nn.Module, packed: Tensor) -> Any:
    """FSDP replaces the parameter with one that has lost its state, so the layer keeps that too."""
    state = getattr(packed, "quant_state", None)
    return getattr(layer, "quant_state", None) if state is None else state


def _can_expand(layer: Any, packed: Tensor) -> bool:
    """Whether the whole weight is here, quantised and frozen, and not repacked for the CPU's inference kernel."""
    is_plain = type(packed) in PLAIN_TENSORS or type(packed) is getattr(sys.modules[_LAYERS], "Params4bit", None)
    state, shape = _quant_state(layer, packed), (layer.out_features, layer.in_features)
    if not is_plain or packed.requires_grad or packed.is_meta or getattr(state, "shape", None) != shape:
        return False
    is_whole = packed.shape[1:] == (1,) and 2 * packed.nbytes == shape[0] * shape[1]
    is_repacked = getattr(state, "packing_format_for_cpu", False)
    return is_whole and not is_repacked and hasattr(sys.modules.get(_FUNCTIONS), "dequantize_4bit")
