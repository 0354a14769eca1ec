"""dy = d_out·Wd on Hopper, with the activation's backward as its epilogue: d_gate, d_up and y again, in one pass.

dy never reaches memory, which leaves two reads and three writes per element where the separate kernels make seven.
"""

import triton
import triton.language as tl

from swiglu.kernels import costs
from swiglu.kernels.interface import DownBackward, Options, Plan, Refusal, rank_of, takes
from swiglu.kernels.triton.activation import constant, gated_backward
from swiglu.kernels.triton.gemm import tiles
from swiglu.kernels.triton.gemm.epilogue import alternate, halves
from swiglu.kernels.triton.gemm.mainloop import adapter_steps, adapter_tile
from swiglu.kernels.triton.gemm.scheduler import tile_coordinate
from swiglu.kernels.triton.launch import TritonLauncher, describe, is_hopper, operand_names
from swiglu.layout import addressable, are_dense, rows
from swiglu.operands import unpacked


@triton.jit(do_not_specialize=["M"])
def swiglu_down_backward(
    d_out: tl.tensor,
    w_down: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    d_up_ptr: tl.tensor,
    y_ptr: tl.tensor,  # This is None if y is not wanted.
    u_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    h_stride: tl.tensor,  # This leads from row to row in gate, up and their gradients.
    RANK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PAIRED: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0), flatten=True):
        row, col = tile_coordinate(tile, M, N, BM, BN)
        acc = tl.zeros((BM, BN), tl.float32)
        if RANK > 0:
            cols = col + tl.arange(0, BN)
            adapter = adapter_tile(u_ptr, row + tl.arange(0, BM), M, factor_ptr + cols, cols < N, N, RANK)
            acc = adapter_steps(acc, adapter, RANK, False, None)
        for k in range(tl.cdiv(K, BK)):
            acc = tl.dot(d_out.load([row, k * BK]), w_down.load([k * BK, col]), acc)
        # Rounded as cuBLAS would round it, the tile leaves enough registers to finish it a quarter at a time.
        left, right = halves(acc.to(d_out.dtype))
        quarters = halves(left) + halves(right)
        for i in tl.static_range(4):
            backward_epilogue(
                quarters[i].to(tl.float32), None, gate_ptr, up_ptr, d_gate_ptr, d_up_ptr, y_ptr,
                row, col + i * (BN // 4), M, N, h_stride, PAIRED, ACT,
            )  # fmt: skip


@triton.jit
def backward_epilogue(
    dy: tl.tensor,
    scale: tl.tensor,  # This is None, or has a routing weight for each row, which multiplies all that is stored.
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    d_up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    h_stride: tl.tensor,
    PAIRED: tl.constexpr,
    ACT: tl.constexpr,
) -> tl.tensor:
    """Store d_gate, d_up and y for the block of dy at (row, col). Returns y, which is undefined outside the matrix."""
    h_row, y_row = tl.cast(row, tl.int64) * h_stride, tl.cast(row, tl.int64) * N
    h_at, h_mask = offsets(row, col, M, N, h_stride, dy.shape[0], dy.shape[1], 2 if PAIRED else 1)
    gate = tl.load(gate_ptr + h_row + h_at, h_mask)
    if PAIRED:
        gate, up = alternate(gate)
    else:
        up = tl.load(up_ptr + h_row + h_at, h_mask)
    d_gate, d_up, y = gated_backward(dy if scale is None else dy * scale, gate.to(tl.float32), up.to(tl.float32), ACT)
    if PAIRED:
        tl.store(d_gate_ptr + h_row + h_at, tl.interleave(d_gate, d_up), h_mask)
    else:
        tl.store(d_gate_ptr + h_row + h_at, d_gate, h_mask)
        tl.store(d_up_ptr + h_row + h_at, d_up, h_mask)
    if y_ptr is not None:
        y_at, y_mask = offsets(row, col, M, N, N, dy.shape[0], dy.shape[1], 1)
        tl.store(y_ptr + y_row + y_at, y if scale is None else y * scale, y_mask)
    return y


@triton.jit
def offsets(
    row: tl.tensor,
    col: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A block's offsets from the start of its first row, and its mask, with SPREAD elements for each column."""
    down, across = tl.arange(0, ROWS)[:, None], col * SPREAD + tl.arange(0, COLUMNS * SPREAD)[None, :]
    return down * stride + across, (row + down < M) & (across < N * SPREAD)


@takes(*operand_names(swiglu_down_backward))
def plan_down_backward(operands: DownBackward, options: Options) -> Plan[DownBackward]:
    t, problem = unpacked(operands, options.layout), costs.down_backward_problem(operands)
    m, (k, n) = problem.m, t.w_down.shape
    if not (is_hopper(t.d_out.device) and t.d_out.element_size() == 2):
        return Refusal("its kernel needs a Hopper, and 16 bits")
    if not 0 < min(m, n, k) <= max(m, k, 2 * n * tiles.DOWN_BACKWARD[0].m) < 2**30:
        return Refusal("a size is zero, or is too large for 32-bit offsets within a tile")
    # Triton can tell that the rows of gate and up are aligned only if the width is a multiple of 16.
    aligned = n % 16 == 0 and t.d_out.is_contiguous() and addressable(rows(t.d_out)) and addressable(t.w_down)
    if not (aligned and are_dense((t.gate, t.up, t.d_gate, t.d_up), options.layout)):
        return Refusal("its kernel needs contiguous, aligned rows")
    if (tile := costs.fastest(problem, tiles.DOWN_BACKWARD, costs.rival(options))) is None:
        return costs.SLOWER
    arguments = dict(
        d_out=describe("d_out", t.d_out, tile.m, tile.k),
        w_down=describe("w_down", t.w_down, tile.k, tile.n),
        M=m,
        N=n,
        K=k,
        h_stride=2 * n if options.layout else n,
        RANK=rank_of(t),
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        PAIRED=options.layout == "interleaved",
        ACT=constant(options.activation),
    )
    programs, resources = (
        min(costs.tile_count(tile, problem), problem.sm_count),
        tile.beside_adapter(rank_of(t)).resources,
    )
    return TritonLauncher(swiglu_down_backward, programs, operands, options.layout, arguments, **resources)
