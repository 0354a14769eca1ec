"""FP8 for inference, as flexpoint tensors: FP8 data, and a float32 scale that stays on the device.

The scheme of expected and actual scales follows OpenAI's `triton_kernels`.
"""

from swiglu.flex.delayed import DelayedScale
from swiglu.flex.functional import gate_up, quantize, swiglu
from swiglu.flex.mlp import FlexMLP
from swiglu.flex.tensor import FlexResult
from swiglu.formats import FlexTensor

__all__ = ["DelayedScale", "FlexMLP", "FlexResult", "FlexTensor", "gate_up", "quantize", "swiglu"]
