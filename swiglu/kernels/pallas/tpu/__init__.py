"""The TPU kernels. Each launcher takes the arguments of the same function in `xla.py`, plus `interpret`."""

from swiglu.kernels.pallas.tpu.elementwise import backward, choose_block, forward
from swiglu.kernels.pallas.tpu.gate_up import gate_up

__all__ = ["backward", "choose_block", "forward", "gate_up"]
