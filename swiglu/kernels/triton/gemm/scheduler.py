"""Rasterisation: the order in which the output's tiles are computed."""

import triton
import triton.language as tl

GROUP_M = tl.constexpr(16)


@triton.jit
def tile_coordinate(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Tiles are numbered down the columns of a group of GROUP_M tile rows, so those in flight share blocks in L2."""
    tiles_per_group = tl.cdiv(N, BN) * GROUP_M
    group, within = tile // tiles_per_group, tile % tiles_per_group
    height = tl.minimum(GROUP_M, tl.cdiv(M, BM) - group * GROUP_M)
    return (group * GROUP_M + within % height) * BM, within // height * BN
