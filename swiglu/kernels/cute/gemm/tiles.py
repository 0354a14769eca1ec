"""The tile sizes of the Hopper products, and which one a shape gets."""

from typing import NamedTuple

K_STEP = 64  # 128 bytes, the widest row that a swizzle covers


class Tile(NamedTuple):
    m: int  # the tokens in one warpgroup's accumulator
    n: int  # its columns, gate and up together
    stages: int
    cluster: int  # blocks that work on different tokens, and share each load of the weights
    turns: bool  # the two warpgroups take tiles in turn, in place of half of each tile

    @property
    def tokens(self) -> int:
        """In a block's tile."""
        return self.m if self.turns else 2 * self.m

    @property
    def stage_bytes(self) -> int:
        return (self.tokens + self.n) * K_STEP * 2


BAND = 8


def gate_up(m, n, k, multiprocessors, may_decline):
    return Tile(128, 192, 5, 2, True)


def down_backward(m, n, k, multiprocessors, may_decline):
    return Tile(128, 192, 5, 2, True)
