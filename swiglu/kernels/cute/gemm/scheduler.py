"""Rasterisation: which thread block computes which tile.

The grid is persistent: one block per SM, to which tiles are dealt like cards. They are numbered down the columns of a
group of `group_m` tile rows, so that those in flight at one time share tokens and weights in L2.
"""

from typing import NamedTuple

from cutlass import Constexpr, Uint32, cute

GROUP_TOKENS = 1024  # A group has about this many tokens.


class TileCoordinate(NamedTuple):
    """Where a tile starts, in elements of the output."""

    row: Uint32
    column: Uint32
    # A tile that would cross an edge is moved back to end at it, and so overlaps the one before. TMA would fill in
    # zeros, but ragged shapes then measured up to 60% slower. These say where the tile's own part starts.
    own_row: Uint32
    own_column: Uint32


def count(shape: tuple[Uint32, Uint32], tile: tuple[int, int]) -> Uint32:
    """How many tiles this block has, of an output of this shape."""
    block, blocks = Uint32(cute.arch.block_idx()[0]), Uint32(cute.arch.grid_dim()[0])
    rows, columns = _in_tiles(shape, tile)
    return (rows * columns - block + blocks - 1) // blocks


@cute.jit
def coordinate(shape: tuple[Uint32, Uint32], tile: Constexpr, i: Uint32) -> TileCoordinate:
    """Returns where this block's i-th tile starts."""
    rows, columns = _in_tiles(shape, tile)
    number = Uint32(cute.arch.block_idx()[0]) + i * Uint32(cute.arch.grid_dim()[0])
    # Every group reads all the weights again, which a short last one could not hide, so the groups are made equal.
    nominal = GROUP_TOKENS // tile[0]
    groups = max((rows + nominal // 2) // nominal, Uint32(1))
    group_m = (rows + groups - 1) // groups
    group, within = number // (group_m * columns), number % (group_m * columns)
    height = min(rows - group * group_m, group_m)
    row, column = group * group_m + within % height, within // height
    if group % 2 == 1:  # Go back, so that a group starts on the weights that the last one left in L2.
        column = columns - 1 - column
    row, column = row * tile[0], column * tile[1]
    last_row, last_column = max(shape[0], tile[0]) - tile[0], max(shape[1], tile[1]) - tile[1]
    last_column = (last_column + 7) // 8 * 8  # A TMA store starts on a 16-byte boundary, even if the width is odd.
    return TileCoordinate(min(row, last_row), min(column, last_column), row, column)


def _in_tiles(shape: tuple[Uint32, Uint32], tile: tuple[int, int]) -> list[Uint32]:
    return [(size + side - 1) // side for size, side in zip(shape, tile, strict=True)]
