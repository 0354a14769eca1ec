"""An adapter's skinny GEMMs on one wide matrix, dense or grouped. Their time is that of reading that matrix.

The projection sums along a row, and the wgrad down a column, so each has programs of its own. They share a launch, in
which an expert's programs of both kinds are neighbours, so that what one has read may still be in L2 for the other.
"""

import itertools
from typing import Any

import triton
import triton.language as tl

from swiglu.kernels.grouped import TILE_ROWS, Routing, most_tiles
from swiglu.kernels.interface import Plan, Refusal, takes
from swiglu.kernels.launcher import sm_count
from swiglu.kernels.lora import Skinny
from swiglu.kernels.triton.activation import as_constant
from swiglu.kernels.triton.gemm.epilogue import store
from swiglu.kernels.triton.gemm.mainloop import accumulate
from swiglu.kernels.triton.gemm.planning import plan_gemm
from swiglu.kernels.triton.gemm.tiles import Tile
from swiglu.kernels.triton.pdl import await_predecessor

MOST_RANKS = 64  # A program takes at most this many, and a higher rank has more programs.
# A program reads about this many bytes in the time that the host takes to call cuBLAS.
BYTES_PER_CALL = 2**20


@triton.jit
def swiglu_lora_skinny(
    wide_ptr: tl.tensor,
    wide_up_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    factor_up_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    routing_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    weighted_ptr: tl.tensor,
    d_factor_ptr: tl.tensor,
    d_factor_up_ptr: tl.tensor,
    tile_count_at: tl.tensor,  # These four say where the parts of the flat routing start.
    tiles_at: tl.tensor,
    slots_at: tl.tensor,
    tokens_at: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    experts: tl.tensor,
    projections: tl.tensor,  # Each expert has this many programs for the projection, and then those for the wgrad.
    wgrads: tl.tensor,
    RANK: tl.constexpr,
    GATHERS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    WGRAD: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_predecessor(PDL)
    RANK_BLOCKS: tl.constexpr = (RANK + BN - 1) // BN
    program, first_rank = tl.program_id(0) // RANK_BLOCKS, tl.program_id(0) % RANK_BLOCKS * BN
    expert, turn = program // (projections + wgrads), program % (projections + wgrads)
    tokens_ptr = None
    if GATHERS:
        tokens_ptr = routing_ptr + tokens_at

    if projected_ptr is not None:
        owner, row, end = row_tile(routing_ptr, tile_count_at, tiles_at, expert, turn, experts, M, BM)
        if (turn < projections) & (row < end):
            rows, ranks = row + tl.arange(0, BM), first_rank + tl.arange(0, BN)
            live, real = rows < end, ranks < RANK
            left, right = starts(tokens_ptr, rows, end, N), (owner.to(tl.int64) * RANK + ranks) * N
            acc = accumulate(wide_ptr + left, live, 1, factor_ptr + right, real, 1, N, BK, False, PRECISION)
            if wide_up_ptr is not None:
                acc += accumulate(wide_up_ptr + left, live, 1, factor_up_ptr + right, real, 1, N, BK, False, PRECISION)
            store(projected_ptr, (RANK, 1), acc, row, first_rank, end, RANK)
            if weighted_ptr is not None:
                slots = tl.load(routing_ptr + slots_at + rows, live, other=0)
                weights = tl.load(weights_ptr + slots, live).to(tl.float32)
                store(weighted_ptr, (RANK, 1), acc * weights[:, None], row, first_rank, end, RANK)

    group, col = (0, M), (turn - projections) * WGRAD.k
    if routing_ptr is not None:
        group = tl.load(routing_ptr + expert), tl.load(routing_ptr + expert + 1)
    if d_factor_ptr is not None:
        out_ptr = d_factor_ptr + expert.to(tl.int64) * RANK * N
        wgrad(narrow_ptr, wide_ptr, tokens_ptr, out_ptr, group, first_rank, col, N, RANK, BN, WGRAD, PRECISION)
        col -= tl.cdiv(N, WGRAD.k) * WGRAD.k
    if d_factor_up_ptr is not None:
        wgrad(narrow_ptr, wide_up_ptr, None, d_factor_up_ptr, group, first_rank, col, N, RANK, BN, WGRAD, PRECISION)


@triton.jit
def row_tile(
    routing_ptr: tl.tensor,
    tile_count_at: tl.tensor,
    tiles_at: tl.tensor,
    share: tl.tensor,
    turn: tl.tensor,
    shares: tl.tensor,
    M: tl.tensor,
    BM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The expert, the first row and the end of the group of a projection's tile. A surplus program gets no rows.

    The tiles are dealt out in equal shares, one for each expert, so a share's tiles lie near that expert's rows.
    """
    if routing_ptr is None:
        return share, turn * BM, M
    else:
        count = tl.load(routing_ptr + tile_count_at).to(tl.int64)
        tile = (share * count // shares + turn).to(tl.int32)
        entry, exists = routing_ptr + tiles_at + 4 * tile, tile < (share + 1) * count // shares
        first_tile, start = tl.load(entry + 1, exists, other=0), tl.load(entry + 2, exists, other=0)
        return tl.load(entry, exists, other=0), start + (tile - first_tile) * BM, tl.load(entry + 3, exists, other=0)


@triton.jit
def starts(tokens_ptr: tl.tensor, rows: tl.tensor, end: tl.tensor, N: tl.tensor) -> tl.tensor:
    """Where these rows start in the wide matrix, which has a row for each token if their tokens are given."""
    return (rows if tokens_ptr is None else tl.load(tokens_ptr + rows, rows < end, other=0)).to(tl.int64) * N


@triton.jit
def wgrad(
    narrow_ptr: tl.tensor,
    wide_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    out_ptr: tl.tensor,
    group: tl.tuple,
    first_rank: tl.tensor,
    col: tl.tensor,  # The program has another job if this lies outside the matrix.
    N: tl.tensor,
    RANK: tl.constexpr,
    BN: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A tile of narrowᵀ · wide over a group. Both are masked, since zero times another group's NaN would be NaN."""
    ROWS: tl.constexpr = TILE.m
    COLUMNS: tl.constexpr = TILE.k
    STAGES: tl.constexpr = TILE.stages
    if (col >= 0) & (col < N):
        start, end = group
        ranks, cols = (first_rank + tl.arange(0, BN))[:, None], (col + tl.arange(0, COLUMNS))[None, :]
        acc = tl.zeros((BN, COLUMNS), tl.float32)
        for row in tl.range(start, end, ROWS, num_stages=STAGES):
            rows = row + tl.arange(0, ROWS)
            live, sources = rows < end, starts(tokens_ptr, rows, end, N)
            narrow = tl.load(
                narrow_ptr + rows.to(tl.int64)[None, :] * RANK + ranks, live[None, :] & (ranks < RANK), 0.0
            )
            wide = tl.load(wide_ptr + sources[:, None] + cols, live[:, None] & (cols < N), 0.0)
            acc = tl.dot(narrow, wide, acc, input_precision=PRECISION)
        store(out_ptr, (N, 1), acc, first_rank, col, RANK, N)


def _tiles(rank: int, mean_rows: float | None, itemsize: int) -> tuple[Tile, Tile]:
    """Those of the projection and the wgrad, in which m counts rows, n ranks, and k the wide matrix's columns.

    A dense matrix, which has no `mean_rows`, gives few programs, so each takes thin tiles and long steps.
    """
    n = min(MOST_RANKS, triton.next_power_of_2(rank))
    if mean_rows is None:
        step = (256 if n <= 32 else 128) * 2 // itemsize
        return Tile("pointers", 32, n, step, 4, 4), Tile("pointers", step, n, 32, 4, 4)
    m, k = (64, 128) if mean_rows <= 192 else (128, 64)
    return Tile("pointers", TILE_ROWS, n, 128 // itemsize, 4, 4), Tile("pointers", m * 2 // itemsize, n, k, 4, 3)


@takes(*Skinny._fields)
def plan_skinny(operands: Skinny, gathers: bool, only_if_faster: bool) -> Plan[Skinny]:
    wide, rows, (rank, n) = operands.wide, operands.rows, operands.factor.shape[-2:]
    experts, dense, itemsize = operands.factor.shape[:-2].numel(), operands.routing is None, wide.element_size()
    project, wgrad = _tiles(rank, None if dense else rows / experts, itemsize)
    if gathers:  # Triton divides the stages between the load of the tokens and that of their rows.
        wgrad = wgrad._replace(stages=2 * wgrad.stages - 1)
    tiles = triton.cdiv(rows, project.m) if dense else triton.cdiv(most_tiles(rows, experts), experts)
    projections = 0 if operands.projected is None else tiles
    wgrads = triton.cdiv(n, wgrad.k) * sum(each is not None for each in (operands.d_factor, operands.d_factor_up))
    if dense and only_if_faster:
        columns = n if operands.wide_up is None else 2 * n
        longest_program = max(bool(projections) * project.m * columns, bool(wgrads) * rows * wgrad.k) * itemsize
        if rank > MOST_RANKS or longest_program > BYTES_PER_CALL + rows * columns * itemsize / sm_count(wide.device):
            return Refusal("cuBLAS is faster at a high rank, and where it takes split-K to fill the GPU")

    arguments: dict[str, Any] = dict(M=rows, N=n, experts=experts, projections=projections, wgrads=wgrads)
    arguments |= dict(RANK=rank, GATHERS=gathers, WGRAD=as_constant(wgrad._asdict()))
    if not dense:
        ends = itertools.accumulate(Routing.sizes(rows, experts))
        arguments |= {f"{part}_at": start for part, start in zip(Routing._fields[1:], ends, strict=False)}
    programs = experts * (projections + wgrads) * triton.cdiv(rank, project.n)
    return plan_gemm(swiglu_lora_skinny, project, programs, operands, None, arguments)
