"""The tiles of the Hopper GEMMs. `kernels/costs.py` holds what they cost, and picks one for a shape."""

from typing import NamedTuple

from swiglu.kernels import costs
from swiglu.kernels.costs import STEP_BYTES, Problem

SHARED_BYTES = 227 * 1024
DECODE_TOKENS = 64  # Up to this many tokens, Triton's decode kernel is the faster.


class Tile(NamedTuple):
    m: int  # The tokens in one warpgroup's accumulator.
    n: int  # Its columns, gate and up together.
    stages: int
    ping_pong: bool  # The two warpgroups take tiles in turn. Otherwise they are cooperative, and share each tile.
    streams: bool = False  # No other tile is likely to read the same weights, so L2 is told not to keep them.
    codes_bytes: int = 0  # Quantised weights wait in this much shared memory to be decoded.

    @property
    def name(self) -> str:
        return f"cute {self.tokens}x{self.n} {'ping-pong' if self.ping_pong else 'cooperative'}"

    @property
    def tokens(self) -> int:
        """The tokens in a thread block's tile."""
        return self.m if self.ping_pong else 2 * self.m

    @property
    def footprint(self) -> tuple[int, int]:
        return self.tokens, self.n

    @property
    def stage_bytes(self) -> int:
        return (self.tokens + self.n) * STEP_BYTES

    @property
    def ring_bytes(self) -> int:
        """The shared memory of the stages, of two barriers for each, and of the decoder."""
        return self.stages * (self.stage_bytes + 16) + self.codes_bytes

    @property
    def spare_bytes(self) -> int:
        """The shared memory that the ring leaves each of the eight consumer warps, in whole KiB."""
        return (SHARED_BYTES - self.ring_bytes) // 8 // 1024 * 1024

    def blocks(self, problem: Problem) -> int:
        return min(costs.tile_count(self, problem), problem.sm_count)


# The widest tile loads the fewest bytes for its FLOPs. The others are for filling the last wave.
GATE_UP = (
    Tile(128, 192, 5, ping_pong=True),
    Tile(128, 160, 5, ping_pong=True),
    Tile(128, 128, 6, ping_pong=True),
    Tile(64, 256, 5, ping_pong=True),
    Tile(64, 224, 4, ping_pong=False),
    Tile(64, 128, 8, ping_pong=True),
)
# Accumulator promotion takes a second accumulator, so a warpgroup's tile is half the size.
GATE_UP_FP8 = (Tile(64, 192, 5, ping_pong=False), Tile(64, 128, 6, ping_pong=False))
DOWN_BACKWARD = (
    Tile(128, 192, 4, ping_pong=True),
    Tile(128, 128, 6, ping_pong=True),
    Tile(64, 256, 5, ping_pong=True),
    Tile(64, 192, 6, ping_pong=True),
    Tile(64, 128, 8, ping_pong=True),
)

# These leave registers for a warpgroup that decodes. Each has its relative time per element of the output.
QUANTIZED_PING_PONG = Tile(128, 128, 5, ping_pong=True, codes_bytes=20 * 1024)
QUANTIZED = {Tile(128, 128, 4, ping_pong=False, codes_bytes=10 * 1024): 1.0, QUANTIZED_PING_PONG: 1.15}
# Up to here in MXFP4, and always in FP8, `weight_only/` and then the elementwise kernel are faster.
UNFUSED_QUANTIZED_TOKENS = 512


def for_quantized(problem: Problem, is_fp8: bool) -> Tile:
    """The tile whose last wave ends first. FP8's codes need more room than the cooperative tile has."""

    def time(tile: Tile) -> float:
        return costs.work(tile, problem).waves * tile.tokens * tile.n * QUANTIZED[tile]

    return QUANTIZED_PING_PONG if is_fp8 else min(QUANTIZED, key=time)
