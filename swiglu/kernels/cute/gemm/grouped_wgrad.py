"""An expert's wgrad: out[e] = Σ by_row[row]ᵀ · by_token[its token], over the rows of e's group.

Here the group is the GEMM's K, so both operands lie across it, and wgmma transposes them. One is gathered. The other is
loaded by TMA, and never past the group's end, since a neighbour's NaN times zero would still be NaN.
"""

from typing import Any, NamedTuple

from cutlass import Int32

from swiglu.kernels.cute.gemm import grouped_tiles, kernel, matrices, plain, scheduler, staging, tma
from swiglu.kernels.cute.gemm.grouped_scheduler import RaggedK
from swiglu.kernels.cute.gemm.loaders import MN_PIECE
from swiglu.kernels.cute.gemm.tiles import Tile
from swiglu.kernels.cute.launch import Arguments, CuteLauncher, Numbers
from swiglu.kernels.grouped import GroupedWgrad
from swiglu.kernels.interface import Plan, takes
from swiglu.kernels.launcher import sm_count


class Config(NamedTuple):
    tile: Tile
    transposed: bool  # The output is stored transposed, so the gathered operand gives its rows and not its columns.


def host(stream: Any, arguments: Arguments, numbers: Numbers, config: Config) -> None:
    rows, experts, m, n, tile = numbers["rows"], numbers["experts"], numbers["m"], numbers["n"], config.tile
    sorted_width, gathered_width = (n, m) if config.transposed else (m, n)
    by_row = matrices.matrix(arguments["by_row"], (sorted_width, rows), sorted_width, k_major=False)
    by_token = (
        matrices.matrix(arguments["by_token"], (rows, gathered_width), numbers["by_token stride"]),
        matrices.vector(arguments["tokens"], rows),
    )
    x, w, gathered = (by_token, by_row, "x") if config.transposed else (by_row, by_token, "weights")
    out = tma.storer(matrices.stack(arguments["out"], (m, n, experts), n, m * n), (staging.ROWS, plain.width(tile)))
    gemm = plain.gemm(arguments["out"].dtype, tile, MN_PIECE, k_major=False)
    gemm = gemm._replace(scheduler=RaggedK, x_k_major=False, gathered=gathered)
    offsets = matrices.vector(arguments["offsets"], experts + 1)
    sizes = Int32(m), Int32(n), scheduler.group_height(Int32(m), tile.tokens), offsets
    kernel.launch("swiglu_cute_grouped_wgrad", stream, numbers["blocks"], gemm, x, [w], out, sizes)


@takes(*GroupedWgrad._fields)
def plan_wgrad(t: GroupedWgrad) -> Plan[GroupedWgrad]:
    transposed = not t.out.is_contiguous()
    out = t.out.mT if transposed else t.out
    if not (matrices.is_k_major(out) and matrices.can_group(t.by_token, out, t.by_row)):
        return matrices.CANNOT_GROUP
    (experts, m, n), rows = out.shape, len(t.by_row)
    numbers = {"blocks": sm_count(out.device), "rows": rows, "experts": experts, "m": m, "n": n}
    config = Config(grouped_tiles.for_wgrad(m, n, rows / experts), transposed)
    return CuteLauncher(host, config, t, None, numbers | {"by_token stride": t.by_token.stride(0)})
