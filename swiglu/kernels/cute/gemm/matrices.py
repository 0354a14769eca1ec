"""What the GEMMs ask of their operands, and how these become CuTe tensors."""

from collections.abc import Sequence

import torch
from cutlass import Int32, Int64, cute

from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.launch import Argument
from swiglu.kernels.interface import Refusal
from swiglu.kernels.launcher import is_hopper
from swiglu.layout import addressable

CANNOT_IMPLEMENT = Refusal("its GEMM needs a Hopper, 8 or 16 bits, sizes from 1 to 2³⁰, and contiguous, aligned rows")


def can_implement(x: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    """Whether the main loop can multiply x, and TMA can move x and the other matrices."""
    return (
        x.element_size() <= 2
        and is_hopper(x.device)
        and all(0 < min(t.shape) <= max(t.shape) < 2**30 and addressable(t) for t in (x, *others))
    )


def matrix(argument: Argument, shape: tuple[Int64, Int64], stride: Int64, k_major: bool = True) -> cute.Tensor:
    """A matrix for TMA. Its second mode is the contiguous one, unless `k_major` is False."""
    aligned = 128 // argument.dtype.width
    stride = cute.assume(stride, divby=aligned)
    layout = cute.make_layout(tuple(map(Int32, shape)), stride=(stride, 1) if k_major else (1, stride))
    return cute.make_tensor(vectors.pointer(*argument, aligned), layout)


def vector(argument: Argument | None, size: Int64, stride: Int64) -> cute.Tensor | None:
    """A bias, or scales."""
    if argument is None:
        return None
    return cute.make_tensor(vectors.pointer(*argument), cute.make_layout(Int32(size), stride=stride))
