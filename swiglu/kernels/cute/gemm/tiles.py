"""The tile sizes of the Hopper products, and which one a shape gets.

The costs were fitted to bfloat16 times on an H100, at 72 to 16384 tokens and widths from 1024 → 3072 to 5120 → 13824.
"""

from typing import NamedTuple

from swiglu.kernels.costs import with_memory

STEP_BYTES = 128  # along K: the widest row that a swizzle covers
SHARED_BYTES = 227 * 1024
DECODING = 64  # up to so many tokens, Triton's decode kernel is the faster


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


# The widest tile loads the fewest bytes for its FLOPs. The others are for filling the last wave.
GATE_UP = {
    Tile(128, 192, 5, True): Cost(0.493, 0.05, 6.7),
    Tile(128, 160, 5, True): Cost(0.413, 0.0, 6.6),
    Tile(128, 128, 6, True): Cost(0.338, 0.0, 6.3),
    Tile(64, 224, 4, False): Cost(0.583, 0.37, 6.3),
    Tile(64, 128, 8, True): Cost(0.207, 0.0, 6.0),
}
DOWN_BACKWARD = {
    Tile(128, 192, 4, True): Cost(0.442, 7.36, 5.3),
    Tile(64, 256, 5, True): Cost(0.361, 3.82, 5.2),
    Tile(64, 192, 6, True): Cost(0.303, 1.78, 6.4),
    Tile(64, 128, 8, True): Cost(0.226, 1.40, 6.2),
}
# The float32 total takes a second accumulator, so a warpgroup's tile is half the size.
FP8 = {
    Tile(64, 192, 5, False): Cost(0.496, 1.46, 6.4),
    Tile(64, 128, 6, False): Cost(0.335, 1.23, 6.2),
}


def gate_up(m: int, n: int, k: int, multiprocessors: int, may_decline: bool) -> Tile | None:
    """For an [m, k] input and two [n, k] weights."""
    return None if may_decline and m <= DECODING else _fastest(GATE_UP, m, 2 * n, 2 * k, multiprocessors)[1]


def down_backward(m: int, n: int, k: int, multiprocessors: int, may_decline: bool) -> Tile | None:
    """For an [m, k] gradient and a [k, n] weight. cuBLAS has more tiles, which can outweigh dy's trip to memory."""
    fused, tile = _fastest(DOWN_BACKWARD, m, n, 2 * k, multiprocessors)
    unfused = 8.9 + with_memory(2.7e-9 * m * n * k * 132 / multiprocessors, 2 * n * k) + 2.84e-6 * m * n
    return None if may_decline and unfused < fused else tile


def flex_gate_up(m: int, n: int, k: int, multiprocessors: int) -> Tile:
    return _fastest(FP8, m, 2 * n, k, multiprocessors)[1]


def _fastest(table: dict[Tile, Cost], m: int, n: int, k_bytes: int, multiprocessors: int) -> tuple[float, Tile]:
    def time(tile: Tile, cost: Cost) -> float:
        waves = -(-tile.cover(m, n) // multiprocessors)
        return cost.once + with_memory(waves * (cost.step * k_bytes / STEP_BYTES + cost.tile), n * k_bytes)

    return min((time(*entry), entry[0]) for entry in table.items())
