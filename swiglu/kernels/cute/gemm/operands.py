"""What the two products ask of their operands, and how these reach the kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Int32, Int64, cute

from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.gemm import tiles
from swiglu.kernels.cute.gemm.tiles import Tile
from swiglu.layout import addressable


def multiprocessors(device: torch.device) -> int:
    """How many a Hopper has, and 0 for any other GPU. Tensors that are only compiled for stand for an H100."""
    if device.type != "cuda":
        return 132
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count if properties.major == 9 else 0


def suit(x: torch.Tensor, weights: Sequence[torch.Tensor], n: int) -> bool:
    """Whether the main loop can multiply these, for an output that is n wide."""
    return (
        x.element_size() == 2
        and multiprocessors(x.device) > 0
        and n % 8 == 0
        and 0 < min(n, *x.shape) <= max(n, *x.shape) < 2**30
        and all(map(addressable, (x, *weights)))
    )


def dense(views: Sequence[torch.Tensor | None], step: int, row_stride: int) -> bool:
    """Whether each view that is given has aligned rows this far apart, and elements `step` apart."""
    for i, view in enumerate(views):
        if view is not None:
            want = torch.empty((*view.shape[:-1], row_stride), device="meta").stride()[:-1]
            if any(n > 1 and s != w for n, s, w in zip(view.shape, view.stride(), (*want, step), strict=True)):
                return False
            if view.data_ptr() % 16 != i % step * view.element_size():
                return False
    return True


def schedule(tile: Tile, m: int, columns: int, device: torch.device) -> list[int]:
    """The number of blocks, then a `Schedule`."""
    stacks = -(-m // (tile.tokens * tile.cluster))
    clusters = min(stacks * columns, multiprocessors(device) // tile.cluster)
    return [clusters * tile.cluster, stacks, columns, tiles.BAND]


def matrix(dtype: Any, address: Int64, shape: tuple[Int64, Int64], stride: Int64, k_major: bool = True) -> cute.Tensor:
    """An operand of the main loop, as (tokens or columns, K)."""
    stride = cute.assume(stride, divby=8)
    layout = cute.make_layout(tuple(map(Int32, shape)), stride=(stride, 1) if k_major else (1, stride))
    return cute.make_tensor(vectors.pointer(dtype, address, 8), layout)


def side(dtype: Any, address: Int64 | None, m: Int64, n: Int64, stride: Int64, lanes: Any) -> cute.Tensor | None:
    """An operand of an epilogue, as (lanes, (vector, row))."""
    if address is None:
        return None
    across = Int32(n) // (lanes[1] if isinstance(lanes, tuple) else lanes)
    return vectors.view(dtype, address, lanes, (across, Int32(m)), (cute.size(lanes), stride))


def pair(dtype: Any, addresses: Sequence[Any], m: Int64, n: Int64, stride: Int64, lanes: int) -> tuple[Any, Any]:
    """Gate and up. With 4 lanes they are interleaved, and 16 bytes hold four pairs."""
    if lanes == 4:
        return side(dtype, addresses[0], m, n, stride, (2, 4)), None
    return side(dtype, addresses[0], m, n, stride, lanes), side(dtype, addresses[1], m, n, stride, lanes)
