"""Which block computes which tile.

The grid is persistent: one block a multiprocessor, each with a fixed list of tiles. The blocks of a cluster take tiles
that lie one above the other, and so need the same weights. Such stacks are numbered down the columns of a band of
rows, so that those in flight at one time share tokens and weights in L2, and are dealt to the clusters like cards.
"""

from typing import NamedTuple

from cutlass import Constexpr, Uint32, cute


class Schedule(NamedTuple):
    """All in stacks."""

    rows: Uint32
    columns: Uint32
    band: Uint32


def count(schedule: Schedule, cluster: int) -> Uint32:
    """How many tiles this block has."""
    me, clusters = Uint32(cute.arch.block_idx()[0]) // cluster, Uint32(cute.arch.grid_dim()[0]) // cluster
    return (schedule.rows * schedule.columns - me + clusters - 1) // clusters


@cute.jit
def place(schedule: Schedule, cluster: Constexpr, i: Uint32) -> tuple[Uint32, Uint32]:
    """The row and column, counted in tiles, of this block's i-th tile."""
    block = Uint32(cute.arch.block_idx()[0])
    stack = block // cluster + i * (Uint32(cute.arch.grid_dim()[0]) // cluster)
    band, within = stack // (schedule.band * schedule.columns), stack % (schedule.band * schedule.columns)
    height = min(schedule.band, schedule.rows - band * schedule.band)
    row, column = band * schedule.band + within % height, within // height
    if band % 2 == 1:  # walk back, so that a band starts on the weights that the last one left in L2
        column = schedule.columns - 1 - column
    return row * cluster + block % cluster, column
