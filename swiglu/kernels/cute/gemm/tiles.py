"""The tile sizes of the Hopper products, and which one a shape gets.

The costs were fitted to bfloat16 times on an H100, at 72 to 16384 tokens and widths from 1024 → 3072 to 5120 → 13824.
"""

from typing import NamedTuple

STEP_BYTES = 128  # along K: the widest row that a swizzle covers
SHARED_BYTES = 227 * 1024
DECODING = 64  # up to so many tokens, Triton's decode kernel is 4 to 8% faster


class Tile(NamedTuple):
    m: int  # the tokens in one warpgroup's accumulator
    n: int  # its columns, gate and up together
    stages: int
    turns: bool  # the two warpgroups take tiles in turn, in place of half of each tile

    @property
    def tokens(self) -> int:
        """In a block's tile."""
        return self.m if self.turns else 2 * self.m

    @property
    def stage_bytes(self) -> int:
        return (self.tokens + self.n) * STEP_BYTES

    @property
    def ring_bytes(self) -> int:
        """The stages, and two barriers for each."""
        return self.stages * (self.stage_bytes + 16)

    @property
    def spare_bytes(self) -> int:
        """What that leaves each of the eight consumer warps, in whole KiB."""
        return (SHARED_BYTES - self.ring_bytes) // 8 // 1024 * 1024

    def cover(self, m: int, n: int) -> int:
        """How many tiles a product of m tokens and n columns takes."""
        return -(-m // self.tokens) * -(-n // self.n)


class Cost(NamedTuple):
    """Microseconds of a multiprocessor's time."""

    step: float  # for each step along K
    tile: float  # for each tile besides
    once: float  # for starting, and the last epilogue


GATE_UP = {
    Tile(128, 192, 4, True): Cost(0.44, 0.0, 8.5),
    Tile(128, 160, 5, True): Cost(0.372, 0.0, 8.2),
    Tile(64, 224, 4, False): Cost(0.51, 1.2, 7.0),
    Tile(64, 128, 8, True): Cost(0.25, 0.0, 6.5),
}
DOWN_BACKWARD = {
    Tile(128, 192, 4, True): Cost(0.45, 1.0, 14),
    Tile(64, 128, 8, True): Cost(0.25, 0.3, 8),
}
# The float32 total takes a second accumulator, so a warpgroup's tile is half the size.
FP8 = {
    Tile(64, 192, 5, False): Cost(0.5, 1.5, 7),
    Tile(64, 128, 6, False): Cost(0.4, 1.0, 7),
}


def gate_up(m: int, n: int, k: int, multiprocessors: int, may_decline: bool) -> Tile | None:
    """For an [m, k] input and two [n, k] weights."""
    return None if may_decline and m <= DECODING else _fastest(GATE_UP, m, 2 * n, 2 * k, multiprocessors)[1]


def down_backward(m: int, n: int, k: int, multiprocessors: int, may_decline: bool) -> Tile | None:
    return _fastest(DOWN_BACKWARD, m, n, 2 * k, multiprocessors)[1]


def flex_gate_up(m: int, n: int, k: int, multiprocessors: int) -> Tile:
    return _fastest(FP8, m, 2 * n, k, multiprocessors)[1]


def _fastest(table: dict[Tile, Cost], m: int, n: int, k_bytes: int, multiprocessors: int) -> tuple[float, Tile]:
    def time(tile: Tile, cost: Cost) -> float:
        waves = -(-tile.cover(m, n) // multiprocessors)
        return cost.once + with_memory(waves * (cost.step * k_bytes / STEP_BYTES + cost.tile), n * k_bytes)

    return min((time(*entry), entry[0]) for entry in table.items())


def with_memory(compute: float, weight_bytes: int) -> float:
    """A smooth maximum of the time to compute and the time to read the weights at 3 TB/s."""
    return (compute**4 + (weight_bytes / 3e6) ** 4) ** 0.25
