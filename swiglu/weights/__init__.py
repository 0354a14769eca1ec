"""A quantised weight with one truth: the original, in host memory, which the quantised buffers on the device follow.

The parameter is a tensor subclass with the original's shape and dtype, and the buffers' device. Every operation on it,
or on a view of it, arrives at `Followed.__torch_dispatch__`. A read gets the original. A write changes the original,
which is then quantised into the same buffers, so a CUDA graph that has their addresses stays valid. Only `F.linear`
and the fused kernels read the buffers.

A format is a subclass of `QuantizedWeight` that names its buffers, and says how to quantise and dequantise.
A `FrozenWeight` is one that the kernels take as a weight-only format, so gradients pass through it.
`PrequantizedWeight` is one that was never anything but quantised, so it has no original, and refuses to change.

`ExpandedWeight` is apart from all that: it lets the kernels read a frozen weight that another library has quantised.
"""

from swiglu.weights.expanded import ExpandedWeight
from swiglu.weights.fp8 import FP8Stack, FP8Weight, TransposedFP8Stack
from swiglu.weights.frozen import FrozenWeight
from swiglu.weights.mxfp4 import MXFP4Weight, TransposedMXFP4Weight
from swiglu.weights.operand import operand_of
from swiglu.weights.prequantized import PrequantizedWeight
from swiglu.weights.quantized import DTYPES, QuantizedWeight
from swiglu.weights.store import Store, despite_interrupts

__all__ = [
    "DTYPES",
    "ExpandedWeight",
    "FP8Stack",
    "FP8Weight",
    "FrozenWeight",
    "MXFP4Weight",
    "PrequantizedWeight",
    "QuantizedWeight",
    "Store",
    "TransposedFP8Stack",
    "TransposedMXFP4Weight",
    "despite_interrupts",
    "operand_of",
]
