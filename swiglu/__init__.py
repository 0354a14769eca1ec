"""Fast SwiGLU, and its GELU and ReLU relatives, for PyTorch."""

from swiglu import flex, nn, reference
from swiglu.activation import Activation
from swiglu.functional import experts, gate_up, gate_up_packed, mlp, mlp_packed, swiglu, swiglu_packed
from swiglu.lora import LoRA
from swiglu.mxfp4 import MXFP4
from swiglu.patching import patch, unpatch
from swiglu.patching.loading import mxfp4_config

__version__ = "0.3.0"

__all__ = [
    "MXFP4",
    "Activation",
    "LoRA",
    "experts",
    "flex",
    "gate_up",
    "gate_up_packed",
    "mlp",
    "mlp_packed",
    "mxfp4_config",
    "nn",
    "patch",
    "reference",
    "swiglu",
    "swiglu_packed",
    "unpatch",
]
