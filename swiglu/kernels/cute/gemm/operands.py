"""What the products ask of their operands, and how these reach the kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Int32, Int64, cute

from swiglu.kernels.cute import vectors
from swiglu.layout import addressable


def multiprocessors(device: torch.device) -> int:
    """How many a Hopper has, and 0 for any other GPU. Tensors that are only compiled for stand for an H100."""
    if device.type != "cuda":
        return 132
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count if properties.major == 9 else 0


def suit(x: torch.Tensor, weights: Sequence[torch.Tensor], n: int) -> bool:
    """Whether the main loop can multiply these, into an output that is n wide and has aligned rows."""
    return (
        x.element_size() <= 2
        and multiprocessors(x.device) > 0
        and n * x.element_size() % 16 == 0
        and 0 < min(n, *x.shape) <= max(n, *x.shape) < 2**30
        and all(map(addressable, (x, *weights)))
    )


def matrix(dtype: Any, address: Int64, shape: tuple[Int64, Int64], stride: Int64, k_major: bool = True) -> cute.Tensor:
    """For TMA. Its second mode is the contiguous one, unless `k_major` is False."""
    aligned = 128 // dtype.width
    stride = cute.assume(stride, divby=aligned)
    layout = cute.make_layout(tuple(map(Int32, shape)), stride=(stride, 1) if k_major else (1, stride))
    return cute.make_tensor(vectors.pointer(dtype, address, aligned), layout)


def vector(dtype: Any, address: Int64 | None, size: Int64, stride: Int64) -> cute.Tensor | None:
    """A bias, or scales."""
    if address is None:
        return None
    return cute.make_tensor(vectors.pointer(dtype, address), cute.make_layout(Int32(size), stride=stride))
