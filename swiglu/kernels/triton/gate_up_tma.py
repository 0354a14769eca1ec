"""y = act(x·Wgᵀ + bg) · (x·Wuᵀ + bu) on Hopper: 4·M·N·K FLOPs, and no pre-activation in memory unless it is asked for.

One program a multiprocessor walks the tiles of y. Each step loads a block of both weights with one TMA copy and feeds
them to one wide product, whose accumulator is split into gate and up at the end. Two accumulators would need two
products a step, and ptxas then makes every tensor-core instruction wait for the one before it.

Both weights fit one descriptor, [2, N, K], whose outer stride is the distance from one to the other. That holds for
stacked weights, interleaved ones and separate allocations alike, so nothing is repacked.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from swiglu.kernels.triton.epilogue import epilogue, halves
from swiglu.kernels.triton.tiles import Tile, tile_corner
from swiglu.layout import rows


@triton.jit(do_not_specialize=["M"])
def swiglu_gate_up_tma(
    x: tl.tensor,
    w: tl.tensor,
    b_gate_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    y: tl.tensor,
    h_gate: tl.tensor,
    h_up: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    b_strides: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    UP_FIRST: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    # flatten=True pipelines across tiles: the next tile's first blocks arrive during this one's epilogue.
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0), flatten=True):
        row, col = tile_corner(tile, M, N, BM, BN)
        gate, up = tma_product(x, w, row, col, K, BM, BN, BK, UP_FIRST)
        epilogue(gate, up, row, col, M, N, b_gate_ptr, b_up_ptr, b_strides, y, h_gate, h_up, None, None, ACT)


@triton.jit
def tma_product(
    x: tl.tensor,
    w: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    K: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    UP_FIRST: tl.constexpr,
    FP8_RUN: tl.constexpr = None,  # how many FP8 terms the tensor cores may sum before adding them in float32
) -> tuple[tl.tensor, ...]:
    """The gate and up tiles whose corner is (row, col)."""
    acc = tl.zeros((BM, 2 * BN), tl.float32)
    for k in range(tl.cdiv(K, BK)):
        tokens, both = x.load([row, k * BK]), w.load([0, col, k * BK]).reshape(2 * BN, BK)
        acc = tl.dot(tokens, both.T, acc, max_num_imprecise_acc=FP8_RUN)
    gate, up = halves(acc)
    if UP_FIRST:
        gate, up = up, gate
    return gate, up


def descriptor(t: Tensor, block_rows: int, block_columns: int, spread: int = 1) -> TensorDescriptor:
    """For `t` with one row a token. `spread=2` takes in the elements between those of an interleaved view."""
    t = rows(t)
    return TensorDescriptor(t, [t.shape[0], t.shape[1] * spread], [t.stride(0), 1], [block_rows, block_columns])


def both_weights(w_gate: Tensor, w_up: Tensor, tile: Tile, up_first: bool) -> TensorDescriptor:
    first, second = (w_up, w_gate) if up_first else (w_gate, w_up)  # a stride cannot be negative
    distance = (second.data_ptr() - first.data_ptr()) // first.element_size()
    return TensorDescriptor(first, [2, *first.shape], [distance, first.stride(0), 1], [2, tile.n, tile.k])


def describe(tile: Tile, up_first: bool, interleaved: bool, *tensors: Any) -> list[Any]:
    """The kernel's first arguments."""
    x, w_gate, w_up, b_gate, b_up, y, h, h_up = tensors
    if h is not None:
        h = descriptor(h, tile.m, tile.n, 2 if interleaved else 1)
        h_up = None if interleaved else descriptor(h_up, tile.m, tile.n)
    w = both_weights(w_gate, w_up, tile, up_first)
    return [descriptor(x, tile.m, tile.k), w, b_gate, b_up, descriptor(y, tile.m, tile.n), h, h_up]
