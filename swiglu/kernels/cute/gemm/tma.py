"""TMA copies between a matrix in global memory and a swizzled box in shared memory."""

from typing import Any

from cutlass import Int64, Uint32, cute
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import cpasync, warpgroup

Copy = tuple[cute.CopyAtom, Tensor]  # A descriptor, and the matrix as coordinates.
EVICT_FIRST = 0x12F0000000000000  # This is the cache policy as `createpolicy` encodes it, from CUTLASS.


def swizzled(dtype: Any, shape: tuple[int, ...], k_major: bool = True, piece: int = 64) -> cute.ComposedLayout:
    """A layout that TMA can move, and that wgmma and stmatrix meet no bank conflict in.

    If it is not K-major, it is made of boxes that are `piece` elements wide.
    """
    kind = f"K_SW{shape[1] * dtype.width // 8}" if k_major else f"MN_SW{piece * dtype.width // 8}"
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[kind], dtype)
    return cute.tile_to_shape(atom, shape, order=(1, 0, 2)[: len(shape)])


def at(pointer: cute.Pointer, dtype: Any, layout: cute.ComposedLayout) -> Tensor:
    """A swizzled tensor in shared memory. The hardware swizzles addresses, so that part goes with the pointer."""
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype), layout.outer)


def loader(matrix: Tensor, box: tuple[int, int], k_major: bool = True) -> Copy:
    return _describe(cpasync.CopyBulkTensorTileG2SOp(), matrix, box, k_major)


def storer(matrix: Tensor, box: tuple[int, int]) -> Copy:
    return _describe(cpasync.CopyBulkTensorTileS2GOp(), matrix, box, True)


def _describe(operation: Any, matrix: Tensor, box: tuple[int, int], k_major: bool) -> Copy:
    layout = swizzled(matrix.element_type, box, k_major, piece=box[0])
    atom, coordinates = cpasync.make_tiled_tma_atom(operation, matrix, layout, box)
    return atom, coordinates


def clippable(matrix: Tensor) -> Tensor:
    """A matrix whose stores `clipped` can cut off at any row. The idea is from Triton's and quack's ragged tensors.

    TMA clips only at a descriptor's fixed edge. So the descriptor is a window as tall as the matrix, which lies just
    before it, and a third mode slides that window down until its edge is where a group ends. This is for stores alone:
    a load that is clipped faults if the window's own address is not mapped.
    """
    rows, stride = matrix.shape[0], matrix.stride[0]
    layout = cute.make_layout((*matrix.shape, rows + 1), stride=(*matrix.stride, stride))
    return cute.make_tensor(matrix.iterator + cute.assume(-Int64(rows) * stride, divby=8), layout)


def clipped(copy: Copy, row: Uint32, column: Uint32, end_row: Uint32) -> tuple[Uint32, ...]:
    """The corner in a `clippable` matrix from which a store drops `end_row` and all below it."""
    return row + Uint32(copy[1].shape[0]) - end_row, column, end_row


def load(copy: Copy, corner: Any, box: Tensor, barrier: cute.Pointer, evict_first: bool = False) -> None:
    """What lies past the matrix's edge arrives as zeros. `evict_first` tells L2 that it will not be read again."""
    here, there = _partition(copy, corner, box)
    cute.copy(copy[0], there, here, tma_bar_ptr=barrier, cache_policy=Int64(EVICT_FIRST) if evict_first else None)


def store(copy: Copy, corner: Any, box: Tensor) -> None:
    """What lies past the matrix's edge is dropped."""
    cute.copy(copy[0], *_partition(copy, corner, box))


def _partition(copy: Copy, corner: Any, box: Tensor) -> tuple[Tensor, Tensor]:
    onwards = cute.domain_offset(corner, copy[1])
    there = cute.local_tile(onwards, tuple(map(cute.size, box.shape)), (0,) * len(corner))
    return cpasync.tma_partition(copy[0], 0, cute.make_layout(1), *(cute.group_modes(t, 0, 2) for t in (box, there)))
