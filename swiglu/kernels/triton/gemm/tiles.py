"""The tiles of the Triton GEMMs, and which one a shape gets. `kernels/costs.py` holds what they cost."""

from typing import NamedTuple

from triton import cdiv

from swiglu.kernels import costs
from swiglu.kernels.costs import Problem, Unfused
from swiglu.mxfp4 import BLOCK


class Tile(NamedTuple):
    loader: str  # "tma", "pointers" or "decode"
    m: int  # Tokens.
    n: int  # The accumulator's columns, which in the gate-up GEMM are gate and up together.
    k: int
    warps: int
    stages: int
    splits: int = 1  # If this is more, it is the number of warps, and each takes steps of its own along K.

    @property
    def name(self) -> str:
        return f"triton {self.loader} {self.m}x{self.n}x{self.k}"

    @property
    def resources(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    @property
    def footprint(self) -> tuple[int, int]:
        return self.m, self.n

    def beside_adapter(self, rank: int) -> "Tile":
        """A persistent kernel's stages are never idle, so one has to make room for an adapter's operands."""
        return self._replace(stages=self.stages - 1) if rank and self.loader == "tma" else self


# These fit 99 KiB of shared memory, the least that a GPU of compute capability 8.0 or newer gives a program.
DECODE = (Tile("decode", 16, 64, 128, 4, 4), Tile("decode", 32, 64, 128, 4, 4), Tile("decode", 64, 64, 128, 4, 3))
POINTERS = Tile("pointers", 128, 128, 64, 8, 3)
FLOAT32 = Tile("pointers", 32, 64, 32, 4, 3)

GATE_UP = (Tile("tma", 128, 256, 64, 8, 4), Tile("tma", 128, 128, 64, 8, 6), Tile("tma", 64, 128, 128, 4, 4))
# Accumulator promotion takes a second accumulator, for which a tile of 256 columns has no registers. It also waits for
# the tensor cores after every step, which favours long steps.
GATE_UP_FP8 = (Tile("tma", 128, 128, 256, 8, 3), Tile("tma", 128, 128, 128, 8, 6), Tile("tma", 64, 128, 256, 4, 4))
DOWN_BACKWARD = (Tile("tma", 128, 256, 64, 8, 4),)
GROUPED_ON_HOPPER = Tile("pointers", 128, 256, 64, 8, 4)

# The tiles for quantised weights were tuned on MXFP4. With a few tokens, the decoded weights stay in registers.
QUANTIZED_GEMV = (
    Tile("decode", 8, 32, 128, 2, 3, splits=2),
    Tile("decode", 8, 32, 128, 8, 3, splits=8),
    Tile("decode", 16, 32, 128, 2, 3, splits=2),
    Tile("decode", 16, 32, 64, 8, 4, splits=8),
)
# With more, or for Wᵀ, they pass through shared memory. Each thread then decodes whole blocks, whereas wgmma's layout
# in registers would have it fetch single bytes. The largest tile comes first.
QUANTIZED_SHORT = Tile("pointers", 64, 128, 64, 8, 3)
QUANTIZED = (POINTERS, QUANTIZED_SHORT, Tile("pointers", 64, 64, 128, 4, 3), Tile("pointers", 64, 32, 128, 4, 4))
QUANTIZED_SMALL_GROUPS = QUANTIZED_SHORT._replace(warps=4)
# Hopper has room for this one, where so many tokens share a weight that those single bytes cost less than the stores.
QUANTIZED_TALL = Tile("decode", 256, 128, 64, 8, 3)


def gate_up(problem: Problem, itemsize: int, tma: bool, rival: Unfused | None) -> Tile | None:
    """The fastest tile for the gate-up GEMM, or None if `rival` is given and is faster."""
    if itemsize <= 2 and problem.m <= DECODE[-1].m:
        return _for_itemsize(next(tile for tile in DECODE if problem.m <= tile.m), itemsize)
    if itemsize <= 2 and tma:
        return costs.fastest(problem, GATE_UP if itemsize == 2 else GATE_UP_FP8, rival)
    return None if rival else without_tma(itemsize)


def grouped(rows: int, experts: int, columns: int, itemsize: int, wide: bool) -> Tile:
    """The tile for a GEMM of each expert's rows and its weights. `wide` allows one that only Hopper has room for.

    A group that outgrows a short tile reads its weights again, so the tile is to hold twice the average group.
    """
    if itemsize == 2 and (short := [tile for tile in DECODE if 2 * rows <= tile.m * experts]):
        return short[0]
    return grouped_tall(columns, itemsize, wide)


def quantized(tokens: float, transposed: bool) -> list[Tile]:
    """The tiles that suit a GEMM of so many tokens and a quantised weight. Each has more warps in all than the last."""
    if not transposed and (short := [tile for tile in QUANTIZED_GEMV if tokens <= tile.m]):
        return [tile for tile in short if tile.m == short[0].m]
    # Triton 3.6 fails to compile a tile of Wᵀ that is only one block wide.
    return [tile for tile in QUANTIZED if (tile.m <= 64 or tokens > 64) and not (transposed and tile.n == BLOCK)]


def dense_quantized(tokens: int, columns: int, transposed: bool, sm_count: int, wide: bool) -> Tile:
    """The first tile that gives nearly every SM a program, or eight warps of a GEMV. Failing that, it is the last."""
    is_tall = wide and not transposed and tokens >= 2 * QUANTIZED_TALL.m
    for tile in [QUANTIZED_TALL] * is_tall + quantized(tokens, transposed):
        if cdiv(tokens, tile.m) * cdiv(columns, tile.n) >= 0.9 * sm_count * (8 // tile.warps if tile.splits > 1 else 1):
            break
    return tile


def grouped_quantized(rows: int, experts: int, transposed: bool) -> Tile:
    """As in `grouped`, the tile is to hold twice the average group. But forward's short one need only hold it once."""
    tile = quantized(2 * rows / experts, transposed)[0]
    is_small = tile.splits == 1 and not transposed and rows <= QUANTIZED_SMALL_GROUPS.m * experts
    return QUANTIZED_SMALL_GROUPS if is_small else tile


def grouped_tall(columns: int, itemsize: int, wide: bool) -> Tile:
    return GROUPED_ON_HOPPER if wide and itemsize == 2 and columns > POINTERS.n else without_tma(itemsize)


def without_tma(itemsize: int) -> Tile:
    return FLOAT32 if itemsize == 4 else _for_itemsize(POINTERS, itemsize)


def _for_itemsize(tile: Tile, itemsize: int) -> Tile:
    """A step of FP8 takes twice as many elements as one of 16 bits, so that it moves the same bytes."""
    return tile._replace(k=tile.k * 2 // itemsize)
