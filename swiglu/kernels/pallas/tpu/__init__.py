"""The TPU kernels. Each launcher takes its twin's arguments in `xla.py`, and `pallas_call`'s `interpret`."""

from swiglu.kernels.pallas.tpu.elementwise import backward, choose_block, forward
from swiglu.kernels.pallas.tpu.gate_up import gate_up

__all__ = ["backward", "choose_block", "forward", "gate_up"]
