"""out = x·Wᵀ + b for a quantised weight, which cuBLAS cannot read: 2·M·N·K FLOPs.

32 weights take 17 bytes in MXFP4, and 32 in FP8. It is the down projection, and with the weight transposed it is dgrad.
"""

import triton
import triton.language as tl

from swiglu.kernels.interface import Linear, Plan, rank_of, takes
from swiglu.kernels.launcher import sm_count
from swiglu.kernels.triton.gemm import tiles, weight_only
from swiglu.kernels.triton.gemm.epilogue import add_bias, store
from swiglu.kernels.triton.gemm.mainloop import accumulate, adapter_tile
from swiglu.kernels.triton.gemm.planning import plan_gemm
from swiglu.kernels.triton.gemm.scheduler import tile_coordinate
from swiglu.kernels.triton.launch import is_hopper, operand_names
from swiglu.kernels.triton.pdl import await_predecessor
from swiglu.layout import rows
from swiglu.weight_only import is_transposed


@triton.jit(do_not_specialize=["M"])
def swiglu_linear(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    u_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    scale_strides: tl.tuple,
    b_stride: tl.tensor,
    RANK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    DECODE: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_predecessor(PDL)
    row, col = tile_coordinate(tl.program_id(0), M, N, BM, BN)
    tokens, cols = (row + tl.arange(0, BM)).to(tl.int64), col + tl.arange(0, BN)
    w_rows, w_mask, w_scales = weight_only.locate(
        w_ptr, w_strides[0], w_scale_ptr, scale_strides, col, N, BN, TRANSPOSED
    )
    adapter = None
    if RANK > 0:
        adapter = adapter_tile(u_ptr, tokens, M, factor_ptr + cols, cols < N, N, RANK)
    acc = accumulate(
        x_ptr + tokens * x_strides[0], tokens < M, x_strides[1], w_rows, w_mask, w_strides[1],
        K, BK, DECODE, PRECISION, TRANSPOSED, adapter, RANK, w_scales, SPLITS,
    )  # fmt: skip
    if addend_ptr is not None:
        acc += tl.load(addend_ptr + tokens[:, None] * N + cols, (tokens < M)[:, None] & (cols < N), other=0.0)
    store(out_ptr, (N, 1), add_bias(acc, b_ptr, b_stride, col, N), row, col, M, N)


@takes(*operand_names(swiglu_linear))
def plan_linear(operands: Linear) -> Plan[Linear]:
    x, n, transposed = rows(operands.x), operands.out.shape[-1], is_transposed(operands.w, operands.w_scale)
    if refusal := weight_only.refusal(x, (operands.w, operands.w_scale)):
        return refusal
    tile = tiles.dense_quantized(len(x), n, transposed, sm_count(x.device), wide=is_hopper(x.device))
    arguments = dict(
        M=len(x),
        N=n,
        K=x.shape[1],
        x_strides=x.stride(),
        w_strides=operands.w.stride(),
        scale_strides=operands.w_scale.stride(),
        b_stride=None if operands.b is None else operands.b.stride(0),
        RANK=rank_of(operands),
        TRANSPOSED=transposed,
    )
    return plan_gemm(
        swiglu_linear, tile, triton.cdiv(len(x), tile.m) * triton.cdiv(n, tile.n), operands, None, arguments
    )
