"""dy = d_out·Wd, with the activation's backward as its epilogue: d_gate, d_up and y again, in one pass.

dy never reaches memory. The epilogue still moves 10 bytes an element, which takes about as long as the product at a K
of 1400, so here it matters most that the other warpgroup multiplies meanwhile.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Constexpr, Float32, Int64, Uint32, cute, range_constexpr
from cutlass.cute import Tensor

from swiglu.activation import Activation
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated_backward
from swiglu.kernels.cute.gemm import mainloop, operands, staging, tiles
from swiglu.kernels.cute.launch import Launcher, Plan
from swiglu.layout import rows

WIDTH = staging.MOST_COLUMNS  # of a chunk, and of a piece of the weights


@cute.jit
def epilogue(activation: Constexpr, accumulator: Tensor, row: Uint32, column: Uint32, buffer: Any, sides: Any) -> None:
    gate, up, d_gate, d_up, y = sides
    slabs, across = cute.size(accumulator, mode=[1]), 2 * cute.size(accumulator, mode=[0]) // WIDTH
    lanes, edge = 8 if cutlass.const_expr(up is not None) else 4, gate.shape[1]
    prefetch(gate, up, row, column * across * WIDTH // lanes, slabs * 64, across * WIDTH // lanes)
    # Rounded as cuBLAS would round it, dy leaves half of the accumulator's registers to the loads.
    dy = cute.make_rmem_tensor(accumulator.shape, gate.element_type)
    dy.store(accumulator.load().to(gate.element_type))
    # A loop, since six copies of its body would crowd the instruction cache. Only the choice of registers is unrolled.
    for c in cutlass.range(Uint32(slabs * across), unroll=1):
        mine = staging.my_vectors(row + c // across * 64, (column * across + c % across) * WIDTH, WIDTH, lanes)
        loaded = [vectors.load_gate_up(gate, up, vectors.clamp(at, edge)) for at in mine]
        for j in range_constexpr(slabs * across):
            if c == j:
                staging.write(buffer, staging.chunk(dy, j // across, j % across * WIDTH, WIDTH))
        dys = staging.read(buffer, WIDTH, lanes)
        for i in range_constexpr(len(mine)):
            results = gated_backward(dys[i].to(Float32), *loaded[i], activation)
            if cute.elem_less(mine[i], edge):
                vectors.store_gate_up(d_gate, d_up, mine[i], results[0], results[1])
                vectors.store(y, mine[i], results[2])


def prefetch(gate: Tensor, up: Tensor | None, row: Uint32, vector: Uint32, height: int, across: int) -> None:
    """Ask for a tile of gate and up in L2, all at once, so that only the first chunk waits for memory."""
    lines = across // 8  # of 128 bytes, in a row
    for first in range(0, height * lines if PREFETCH[0] else 0, mainloop.GROUP):
        line = first + Uint32(cute.arch.thread_idx()[0]) % mainloop.GROUP
        at = vectors.clamp((vector + line % lines * 8, row + line // lines), gate.shape[1])
        for view in (gate, up):
            if view is not None:
                cute.arch.prefetch(view[None, at].iterator.llvm_ptr, cache_level="L2")


PREFETCH = [True]


class Form(NamedTuple):
    tile: tiles.Tile
    activation: Activation
    lanes: int
    prefetch: bool


def host(stream: Any, dtype: Any, addresses: Sequence[Any], numbers: Sequence[Int64], form: Form) -> None:
    m, n, k, h_stride, d_out_stride, w_stride = numbers[:6]
    d_out = operands.matrix(dtype, addresses[0], (m, k), d_out_stride)
    w_down = operands.matrix(dtype, addresses[1], (n, k), w_stride, k_major=False)
    h, dh = (operands.pair(dtype, addresses[i : i + 2], m, n, h_stride, form.lanes) for i in (2, 4))
    sides = *h, *dh, operands.side(dtype, addresses[6], m, n, n, form.lanes)
    product = mainloop.Product(form.tile, form.tile.n // WIDTH, False, functools.partial(epilogue, form.activation))
    mainloop.launch("swiglu_cute_down_backward", stream, product, d_out, [w_down], sides, numbers[6:])


def plan(
    layout: str | None,
    activation: Activation,
    may_decline: bool,
    d_out: torch.Tensor,
    w_down: torch.Tensor,
    *views: Any,
) -> Plan | None:
    d_out = rows(d_out)
    (m, k), n = d_out.shape, w_down.shape[1]
    h_stride, step = 2 * n if layout else n, 2 if layout == "interleaved" else 1
    if not (operands.suit(d_out, [w_down], n) and operands.dense(views[:4], step, h_stride)):
        return None
    if (tile := tiles.down_backward(m, n, k, operands.multiprocessors(d_out.device), may_decline)) is None:
        return None
    schedule = operands.schedule(tile, m, -(-n // tile.n), d_out.device)
    numbers = [m, n, k, h_stride, d_out.stride(0), w_down.stride(0), *schedule]
    return Plan(host, Form(tile, activation, 8 // step, PREFETCH[0]), numbers)


def down_backward(layout: str | None, activation: Activation, may_decline: bool) -> Callable[..., bool]:
    return Launcher(functools.partial(plan, layout, activation, may_decline), layout, pairs={2: -1, 4: -1})
