"""Rasterisation: which thread block computes which tile.

The grid is persistent: one block per SM, to which tiles are dealt like cards. They are numbered down the columns of a
group of `group_m` tile rows, so that those in flight at one time share tokens and weights in L2.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Uint32, cute


class Grid(NamedTuple):
    """The output, and how its tiles are grouped."""

    m: Uint32
    n: Uint32
    group_m: Uint32


class TileCoordinate(NamedTuple):
    """Where a tile starts, in elements of the output."""

    row: Uint32
    column: Uint32
    # A tile that would cross an edge is moved back to end at it, and so overlaps the one before. TMA would fill in
    # zeros, but ragged shapes then measured up to 60% slower. These say where the tile's own part starts.
    own_row: Uint32
    own_column: Uint32


def group_height(m: Int32, tile_tokens: int) -> Int32:
    """The host works this out. Groups are equal, since a short last one could not hide its read of all the weights.

    Measured on an H100, a group of many more tiles than these no longer stays in L2.
    """
    nominal, rows = 8 if tile_tokens > 64 else 11, (m + tile_tokens - 1) // tile_tokens
    groups = cutlass.max((rows + nominal // 2) // nominal, 1)
    return (rows + groups - 1) // groups


def count(grid: Grid, tile: tuple[int, int]) -> Uint32:
    """How many tiles this block has."""
    block, blocks = Uint32(cute.arch.block_idx()[0]), Uint32(cute.arch.grid_dim()[0])
    rows, columns = _in_tiles(grid, tile)
    return (rows * columns - block + blocks - 1) // blocks


@cute.jit
def coordinate(grid: Grid, tile: Constexpr, i: Uint32) -> TileCoordinate:
    """Returns where this block's i-th tile starts."""
    rows, columns = _in_tiles(grid, tile)
    number = Uint32(cute.arch.block_idx()[0]) + i * Uint32(cute.arch.grid_dim()[0])
    group_m = grid.group_m
    group, within = number // (group_m * columns), number % (group_m * columns)
    height = min(rows - group * group_m, group_m)
    row, column = group * group_m + within % height, within // height
    if group % 2 == 1:  # Go back, so that a group starts on the weights that the last one left in L2.
        column = columns - 1 - column
    row, column = row * tile[0], column * tile[1]
    last_row, last_column = max(grid.m, tile[0]) - tile[0], max(grid.n, tile[1]) - tile[1]
    last_column = (last_column + 7) // 8 * 8  # A TMA store starts on a 16-byte boundary, even if the width is odd.
    return TileCoordinate(min(row, last_row), min(column, last_column), row, column)


def _in_tiles(grid: Grid, tile: tuple[int, int]) -> list[Uint32]:
    return [(size + side - 1) // side for size, side in zip((grid.m, grid.n), tile, strict=True)]
