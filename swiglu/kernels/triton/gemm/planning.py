"""What the planners of the grouped GEMMs and of the plain dense one share."""

from typing import Any

import torch

from swiglu.kernels.interface import Plan, Refusal, nothing_to_do
from swiglu.kernels.triton.gemm.mainloop import uses_tf32
from swiglu.kernels.triton.gemm.tiles import Tile
from swiglu.kernels.triton.launch import TritonLauncher
from swiglu.kernels.triton.pdl import has_pdl


def plan_gemm(
    kernel: Any, tile: Tile, programs: int, operands: Any, layout: str | None, arguments: dict[str, Any]
) -> Plan[Any]:
    """Adds the tile to `arguments`, unless they say otherwise. In float32, each call follows torch's TF32 setting."""
    if programs == 0:
        return nothing_to_do
    if programs >= 2**31 or max(max(operand.shape) for operand in operands if operand is not None) >= 2**30:
        return Refusal("its kernel takes sizes below 2³⁰, and fewer than 2³¹ tiles")
    dtype, pdl = operands[0].dtype, has_pdl(operands[0].device)
    sizes = dict(BM=tile.m, BN=tile.n, BK=tile.k, SPLITS=tile.splits)
    arguments = dict(sizes, DECODE=tile.loader == "decode", PDL=pdl) | arguments

    def launcher(precision: str) -> TritonLauncher:
        constants = arguments | {"PRECISION": precision}
        return TritonLauncher(kernel, programs, operands, layout, constants, **tile.resources, launch_pdl=pdl)

    if dtype is not torch.float32:
        return launcher("ieee")
    ieee, tf32 = launcher("ieee"), launcher("tf32")  # Neither is compiled until it is called.
    return lambda operands: (tf32 if uses_tf32(dtype) else ieee)(operands)
