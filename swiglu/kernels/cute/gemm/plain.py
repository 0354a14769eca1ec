"""The epilogue of a GEMM that only rounds its accumulator and stores it."""

import functools
import itertools
from typing import Any

from cutlass import cute
from cutlass.cute import Tensor

from swiglu.kernels.cute.gemm import staging, tma
from swiglu.kernels.cute.gemm.mainloop import Gemm
from swiglu.kernels.cute.gemm.scheduler import TileCoordinate
from swiglu.kernels.cute.gemm.staging import SLAB
from swiglu.kernels.cute.gemm.tiles import Tile


def width(tile: Tile) -> int:
    """A chunk's columns. It takes whole cache lines if the warp's buffer has room for two such chunks."""
    return 64 if tile.spare_bytes >= 4 * staging.SLOT_BYTES else 32


def epilogue(
    tile: Tile, dtype: Any, accumulator: Tensor, coordinate: TileCoordinate, buffer: cute.Pointer, out: tma.Copy
) -> None:
    columns = width(tile)
    outbox = staging.Outbox(buffer, tile.spare_bytes, coordinate, slot_bytes=staging.ROWS * columns * dtype.width // 8)
    for slab, first in itertools.product(range(tile.m // SLAB), range(0, tile.n, columns)):
        values = staging.chunk(accumulator, slab, first, columns).load().to(dtype)
        outbox.send(out, coordinate.row + SLAB * slab, coordinate.column + first, values)


def gemm(dtype: Any, tile: Tile, piece: int, k_major: bool) -> Gemm:
    store = functools.partial(epilogue, tile, dtype)
    return Gemm(dtype, tile, matrices=1, piece=piece, k_major=k_major, buffer_bytes=tile.spare_bytes, epilogue=store)
