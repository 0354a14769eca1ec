"""TMA copies between a matrix in global memory and a swizzled box in shared memory."""

from typing import Any

from cutlass import cute
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import cpasync, warpgroup

Copy = tuple[cute.CopyAtom, Tensor]  # A descriptor, and the matrix as coordinates.


def swizzled(dtype: Any, shape: tuple[int, ...], k_major: bool = True) -> cute.ComposedLayout:
    """A layout that TMA can move, and that wgmma and stmatrix meet no bank conflict in."""
    kind = f"K_SW{shape[1] * dtype.width // 8}" if k_major else "MN_SW128"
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
    layout = swizzled(matrix.element_type, box, k_major)
    atom, coordinates = cpasync.make_tiled_tma_atom(operation, matrix, layout, box)
    return atom, coordinates


def load(copy: Copy, corner: Any, box: Tensor, barrier: cute.Pointer) -> None:
    """What lies past the matrix's edge arrives as zeros."""
    here, there = _partition(copy, corner, box)
    cute.copy(copy[0], there, here, tma_bar_ptr=barrier)


def store(copy: Copy, corner: Any, box: Tensor) -> None:
    """What lies past the matrix's edge is dropped."""
    cute.copy(copy[0], *_partition(copy, corner, box))
    cute.arch.cp_async_bulk_commit_group()


def _partition(copy: Copy, corner: Any, box: Tensor) -> tuple[Tensor, Tensor]:
    there = cute.local_tile(cute.domain_offset(corner, copy[1]), tuple(map(cute.size, box.shape)), (0, 0))
    return cpasync.tma_partition(copy[0], 0, cute.make_layout(1), *(cute.group_modes(t, 0, 2) for t in (box, there)))
