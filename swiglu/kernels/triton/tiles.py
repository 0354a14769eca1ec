"""Which gate-up kernel runs a shape, with which tile, and in what order the tiles are visited.

The tables were measured on an H100, in bfloat16, at 1 to 8192 tokens and seven widths from 896 → 4864 to 8192 → 28672.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from swiglu.kernels.costs import with_memory

GROUP = tl.constexpr(16)


class Tile(NamedTuple):
    kernel: str
    m: int  # tokens
    n: int  # columns of y; the product is twice as wide
    k: int
    warps: int
    stages: int

    def cover(self, m: int, n: int) -> int:
        """How many tiles an [m, n] output takes."""
        return triton.cdiv(m, self.m) * triton.cdiv(n, self.n)

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# These fit 99 KiB of shared memory, the least that a GPU of compute capability 8.0 or newer gives a program.
DECODE = (Tile("decode", 16, 32, 128, 4, 4), Tile("decode", 32, 32, 128, 4, 4), Tile("decode", 64, 32, 128, 4, 3))
POINTERS = Tile("pointers", 128, 64, 64, 8, 3)
FLOAT32 = Tile("pointers", 32, 32, 32, 4, 3)

# Microseconds that a multiprocessor spends on a tile: for each 1000 of K, and once.
TMA = {
    Tile("tma", 128, 128, 64, 8, 4): (10.13, 1.57),
    Tile("tma", 128, 64, 64, 8, 6): (7.0, 0.75),
    Tile("tma", 64, 64, 128, 4, 4): (3.48, 0.61),
}
FP8_SUMMING = Tile("tma", 128, 64, 256, 8, 3)  # it waits for the tensor cores after every step, so steps are long
DOWN_BACKWARD = Tile("tma", 128, 256, 64, 8, 4)  # its n is the whole product's


def choose(m: int, n: int, k: int, itemsize: int, tma: bool, multiprocessors: int) -> Tile:
    """The fastest of our kernels for an [m, k] input and two [n, k] weights."""
    if itemsize == 4:
        return FLOAT32
    if itemsize == 1:  # FP8 moves as many bytes, and takes as long, as 16 bits with half the K
        tile = choose(m, n, k // 2, 2, tma, multiprocessors)
        return tile._replace(k=2 * tile.k)
    if m <= DECODE[-1].m:
        return next(tile for tile in DECODE if m <= tile.m)
    return min(TMA, key=lambda tile: _fused_time(tile, m, n, k, multiprocessors)) if tma else POINTERS


def beats_cublas(tile: Tile, m: int, n: int, k: int, multiprocessors: int, separate: bool) -> bool:
    """Whether `tile` is faster than cuBLAS followed by the elementwise kernel.

    TMA tiles are not, where their last wave leaves many multiprocessors idle: cuBLAS has more sizes to choose from.
    """
    if tile.kernel != "tma":
        return tile.kernel == "decode"
    unfused = (12.8 if separate else 8.4) + with_memory(0.49e-8 * m * n * k * 132 / multiprocessors, 4 * n * k)
    return _fused_time(tile, m, n, k, multiprocessors) < 0.98 * (unfused + 2.16e-6 * m * n)


def down_backward_beats_cublas(m: int, n: int, k: int, multiprocessors: int) -> bool:
    """Nothing overlaps this kernel's epilogue, so it saves little more than dy's trip through memory."""
    fused = triton.cdiv(DOWN_BACKWARD.cover(m, n), multiprocessors) * (10.13 * k / 1000 + 15.5)
    return fused < 0.253e-8 * m * n * k * 132 / multiprocessors + 4.0e-6 * m * n


def _fused_time(tile: Tile, m: int, n: int, k: int, multiprocessors: int) -> float:
    waves = triton.cdiv(tile.cover(m, n), multiprocessors)
    per_k, once = TMA[tile]
    return 6.3 + with_memory(waves * (per_k * k / 1000 + once), 4 * n * k)


@triton.jit
def tile_corner(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Tiles are numbered down the columns of a band of GROUP tile rows, so those in flight share blocks in L2."""
    tiles_a_band = tl.cdiv(N, BN) * GROUP
    band, within = tile // tiles_a_band, tile % tiles_a_band
    height = tl.minimum(GROUP, tl.cdiv(M, BM) - band * GROUP)
    return (band * GROUP + within % height) * BM, within // height * BN
