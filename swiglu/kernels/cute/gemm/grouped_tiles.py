"""The tiles of the grouped GEMMs. The host cannot know the groups' sizes, so it chooses by their mean.

Each table gives its tiles' time per element of the output, relative to the first, as measured on an H100. A tile that
overhangs the output pays for its whole area. Where groups are rows, a tile has the 128 that the sort cuts them into.
"""

import math

from swiglu.kernels.cute.gemm.tiles import QUANTIZED_PING_PONG, Tile

_NARROW, _COOPERATIVE = Tile(128, 128, 6, ping_pong=True), Tile(64, 256, 4, ping_pong=False)
_WIDE, _TALL = Tile(128, 192, 5, ping_pong=True), Tile(192, 128, 5, ping_pong=True)

SMALL_GROUPS = {_NARROW._replace(streams=True): 1.0}  # Memory is the limit, and narrow tiles end more evenly.
MEDIUM_GROUPS = {_WIDE._replace(stages=4): 1.0, _COOPERATIVE: 1.07, _NARROW: 1.2}
LARGE_GROUPS = {_WIDE: 1.0, _COOPERATIVE: 1.07, _NARROW: 1.2}
LONG_K = {_COOPERATIVE: 1.0, _WIDE: 1.0}  # The epilogue that ping-pong would hide is then a small share.
DOWN_BACKWARD = {_WIDE._replace(stages=4): 1.0, _NARROW: 1.2}  # A fifth stage would take the L1 that its loads need.
SHORT_WGRAD, LONG_WGRAD = {_WIDE: 1.0, _TALL: 0.93}, {_WIDE: 1.0, _TALL: 1.03}
LARGEST_COPY = 2**34  # So many elements take 32 GiB, which is too much to spend on speed.


def are_tiny(mean_rows: float) -> bool:
    """Whether Triton's tile of 16 rows is faster than any of these."""
    return mean_rows < 4


def for_groups(n: int, mean_rows: float, multiple: int = 1) -> Tile:
    """The tile for so many columns, among those whose width is a multiple of `multiple`."""
    table = SMALL_GROUPS if mean_rows <= 64 else MEDIUM_GROUPS if mean_rows <= 384 else LARGE_GROUPS
    return _fastest({tile: cost for tile, cost in table.items() if tile.n % multiple == 0}, 1, n)


def for_linear(n: int, k: int, mean_rows: float) -> Tile:
    return _fastest(LONG_K, 1, n) if k >= 8192 and mean_rows > 64 else for_groups(n, mean_rows)


def gathers_first(rows: int, n: int, k: int, experts: int) -> bool:
    """Whether a sorted copy pays. Each column of tiles gathers a row again, and TMA's loads cost L2 less."""
    return n >= 8192 and rows > 384 * experts and rows * k < LARGEST_COPY


def for_down_backward(n: int, is_quantized: bool) -> Tile:
    """Its epilogue is long, so it takes a ping-pong tile, which hides that."""
    return QUANTIZED_PING_PONG if is_quantized else _fastest(DOWN_BACKWARD, 1, n)


def for_wgrad(m: int, n: int, mean_rows: float) -> Tile:
    return _fastest(SHORT_WGRAD if mean_rows <= 768 else LONG_WGRAD, m, n)


def _fastest(table: dict[Tile, float], m: int, n: int) -> Tile:
    def area(tile: Tile) -> int:
        return math.ceil(m / tile.tokens) * tile.tokens * math.ceil(n / tile.n) * tile.n

    return min(table, key=lambda tile: table[tile] * area(tile))
