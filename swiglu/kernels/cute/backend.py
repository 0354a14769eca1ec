"""The `cute` back end."""

from swiglu.kernels.cute.elementwise import backward, forward
from swiglu.kernels.cute.gemm.down_backward import down_backward
from swiglu.kernels.cute.gemm.flex_gate_up import flex_gate_up
from swiglu.kernels.cute.gemm.gate_up import gate_up

__all__ = ["backward", "down_backward", "flex_gate_up", "forward", "gate_up"]
