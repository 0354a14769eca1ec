"""out[e] = Σ by_row[row]ᵀ · by_token[its token] over e's group: 2·rows·M·N FLOPs.

Here K runs over the group, so each step gathers other rows. One program sums the whole group, in order.
"""

import triton
import triton.language as tl

from swiglu.kernels.grouped import GroupedWgrad
from swiglu.kernels.interface import Plan, takes
from swiglu.kernels.triton.gemm import tiles
from swiglu.kernels.triton.gemm.epilogue import store
from swiglu.kernels.triton.gemm.planning import plan_gemm
from swiglu.kernels.triton.gemm.scheduler import tile_coordinate
from swiglu.kernels.triton.launch import is_hopper, operand_names
from swiglu.kernels.triton.pdl import await_predecessor


@triton.jit
def swiglu_grouped_wgrad(
    by_row_ptr: tl.tensor,
    by_token_ptr: tl.tensor,
    out_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    by_token_strides: tl.tuple,
    out_strides: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_predecessor(PDL)
    tiles_per_expert = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    expert = tl.program_id(0) // tiles_per_expert
    row, col = tile_coordinate(tl.program_id(0) % tiles_per_expert, M, N, BM, BN)
    ms, ns = (row + tl.arange(0, BM))[:, None], (col + tl.arange(0, BN))[None, :]
    by_row_columns, by_token_columns = by_row_ptr + ms, by_token_ptr + ns.to(tl.int64) * by_token_strides[1]
    end = tl.load(offsets_ptr + expert + 1)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(tl.load(offsets_ptr + expert), end, BK):
        rows = start + tl.arange(0, BK)
        live = rows < end
        tokens = tl.load(tokens_ptr + rows, live, other=0).to(tl.int64)
        # Both sides are masked, since zero times another group's NaN would be NaN.
        left = tl.load(by_row_columns + rows.to(tl.int64)[None, :] * M, live[None, :] & (ms < M), other=0.0)
        right = tl.load(by_token_columns + tokens[:, None] * by_token_strides[0], live[:, None] & (ns < N), other=0.0)
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    store(out_ptr + expert.to(tl.int64) * out_strides[0], (out_strides[1], out_strides[2]), acc, row, col, M, N)


@takes(*operand_names(swiglu_grouped_wgrad))
def plan_grouped_wgrad(operands: GroupedWgrad) -> Plan[GroupedWgrad]:
    by_token, (experts, m, n) = operands.by_token, operands.out.shape
    tile = tiles.grouped_tall(n, by_token.element_size(), wide=is_hopper(by_token.device))
    # Triton divides the stages between the load of the tokens and the load of their rows.
    tile = tile._replace(stages=2 * tile.stages - 1)
    arguments = dict(M=m, N=n, by_token_strides=by_token.stride(), out_strides=operands.out.stride())
    programs = experts * triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n)
    return plan_gemm(swiglu_grouped_wgrad, tile, programs, operands, None, arguments)
