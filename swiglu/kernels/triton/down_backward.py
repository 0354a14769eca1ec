"""dy = d_out·Wd on Hopper, with the activation's backward as its epilogue: d_gate, d_up and y again, in one pass.

dy never reaches memory, which leaves two reads and three writes an element where the separate kernels make seven.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from swiglu.activation import Activation
from swiglu.kernels.triton import tiles
from swiglu.kernels.triton.activation import constant, gated_backward
from swiglu.kernels.triton.epilogue import halves
from swiglu.kernels.triton.gate_up_tma import descriptor
from swiglu.kernels.triton.launch import Launcher, Plan, gpu
from swiglu.kernels.triton.tiles import tile_corner
from swiglu.layout import addressable, are_dense, rows


@triton.jit(do_not_specialize=["M"])
def swiglu_down_backward(
    d_out: tl.tensor,
    w_down: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    d_up_ptr: tl.tensor,
    y_ptr: tl.tensor,  # None if y is not wanted
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    h_stride: tl.tensor,  # from row to row, in gate, up and their gradients
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PAIRED: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0), flatten=True):
        row, col = tile_corner(tile, M, N, BM, BN)
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(K, BK)):
            acc = tl.dot(d_out.load([row, k * BK]), w_down.load([k * BK, col]), acc)
        # Rounded as cuBLAS would round it, the tile leaves enough registers to finish it a quarter at a time.
        left, right = halves(acc.to(d_out.dtype))
        quarters = halves(left) + halves(right)
        h_row, y_row = tl.cast(row, tl.int64) * h_stride, tl.cast(row, tl.int64) * N
        for i in tl.static_range(4):
            h_at, h_mask = offsets(row, col + i * (BN // 4), M, N, h_stride, BM, BN // 4, 2 if PAIRED else 1)
            gate = tl.load(gate_ptr + h_row + h_at, h_mask)
            if PAIRED:
                gate, up = tl.split(tl.reshape(gate, (BM, BN // 4, 2)))
            else:
                up = tl.load(up_ptr + h_row + h_at, h_mask)
            d_gate, d_up, y = gated_backward(quarters[i].to(tl.float32), gate.to(tl.float32), up.to(tl.float32), ACT)
            if PAIRED:
                tl.store(d_gate_ptr + h_row + h_at, tl.interleave(d_gate, d_up), h_mask)
            else:
                tl.store(d_gate_ptr + h_row + h_at, d_gate, h_mask)
                tl.store(d_up_ptr + h_row + h_at, d_up, h_mask)
            if y_ptr is not None:
                y_at, y_mask = offsets(row, col + i * (BN // 4), M, N, N, BM, BN // 4, 1)
                tl.store(y_ptr + y_row + y_at, y, y_mask)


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


def down_backward(layout: str | None, activation: Activation, may_decline: bool) -> Launcher:
    return Launcher(functools.partial(_plan, layout, activation, may_decline), layout, pairs={2: -1, 4: -1})


def _plan(
    layout: str | None, activation: Activation, may_decline: bool, d_out: Tensor, w_down: Tensor, *views: Tensor | None
) -> Plan | None:
    m, (k, n), tile = d_out.shape[:-1].numel(), w_down.shape, tiles.DOWN_BACKWARD
    hopper, multiprocessors = gpu(d_out.device)
    h_stride, step = 2 * n if layout else n, 2 if layout == "interleaved" else 1
    if (
        not (
            hopper
            and d_out.element_size() == 2
            and 0 < min(m, n, k) <= max(m, k, n * 2 * tile.m) < 2**30
            and n % 16 == 0  # or Triton cannot tell that the rows of h are aligned
            and d_out.is_contiguous()
            and addressable(rows(d_out))
            and addressable(w_down)
            and are_dense(views[:4], layout)
        )
        or (may_decline and not tiles.down_backward_beats_cublas(m, n, k, multiprocessors))
    ):
        return None

    def describe(d_out: Tensor, w_down: Tensor, *views: Tensor | None) -> list[TensorDescriptor | Tensor | None]:
        return [descriptor(d_out, tile.m, tile.k), descriptor(w_down, tile.k, tile.n), *views]

    args = m, n, k, h_stride, tile.m, tile.n, tile.k, step == 2, constant(activation)
    return Plan(swiglu_down_backward, min(tile.cover(m, n), multiprocessors), *args, describe=describe, **tile.options)
