"""dy = d_out·Wd, with the activation's backward as its epilogue: d_gate, d_up and y again, in one pass.

dy never reaches memory. The epilogue still moves 10 bytes an element, which takes about as long as the product at a K
of 1400, so here it matters most that the other warpgroup multiplies meanwhile. Each chunk of dy is read back from the
warp's buffer as whole vectors, and from there on the epilogue is the elementwise kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute, range_constexpr
from cutlass.cute import Tensor

from swiglu.activation import Activation
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated_backward
from swiglu.kernels.cute.gemm import kernel, operands, staging, tiles
from swiglu.kernels.cute.gemm.mainloop import Product
from swiglu.kernels.cute.gemm.scheduler import Place
from swiglu.kernels.cute.launch import Launcher, Plan
from swiglu.layout import are_dense, rows

WIDTH = 64  # of a chunk, and of a piece of the weights: 128 bytes


class Form(NamedTuple):
    tile: tiles.Tile
    activation: Activation
    lanes: int  # 4 if gate and up are interleaved, since 16 bytes then hold four pairs, and otherwise 8


@cute.jit
def epilogue(form: Constexpr, accumulator: Tensor, place: Place, buffer: cute.Pointer, sides: Any) -> None:
    gate, up, d_gate, d_up, y = sides
    across, chunks = form.tile.n // WIDTH, form.tile.n // WIDTH * form.tile.m // 64
    # Rounded as cuBLAS would round it, dy leaves half of the accumulator's registers to the loads.
    dy = cute.make_rmem_tensor(accumulator.shape, gate.element_type)
    dy.store(accumulator.load().to(gate.element_type))
    coming = fetch(gate, up, my_vectors(form, place, Uint32(0)))
    # A loop, since six copies of its body would crowd the instruction cache. Only the choice of registers is unrolled.
    for c in cutlass.range(Uint32(chunks), unroll=1):
        here = coming
        if c + 1 < chunks:  # the next chunk's loads fly while this one is computed
            coming = fetch(gate, up, my_vectors(form, place, c + 1))
        cute.arch.sync_warp()
        for j in range_constexpr(chunks):
            if c == j:
                staging.write(buffer, staging.chunk(dy, j // across, j % across * WIDTH, WIDTH).load())
        cute.arch.sync_warp()
        box = staging.as_vectors(staging.box(buffer, gate.element_type, WIDTH), form.lanes)
        dys, mine = [vectors.load(box, at) for at in within(form.lanes)], my_vectors(form, place, c)
        for i in range_constexpr(len(mine)):
            results = gated_backward(dys[i].to(Float32), *vectors.gate_and_up(here[i]), form.activation)
            # Only in the tile's own part: the gradients may replace gate and up, so the rest may be those already.
            own = (mine[i][0] >= place.own_column // form.lanes) & (mine[i][1] >= place.own_row)
            if own & cute.elem_less(mine[i], gate.shape[1]):
                vectors.store_gate_up(d_gate, d_up, mine[i], results[0], results[1])
                vectors.store(y, mine[i], results[2])


def within(lanes: int) -> list[tuple[Uint32, Uint32]]:
    """The (vector, row) of each of this thread's vectors in its warp's rows of a chunk."""
    across, lane = WIDTH // lanes, staging.lane()
    return [(lane % across, first + lane // across) for first in range(0, staging.ROWS, 32 // across)]


def my_vectors(form: Form, place: Place, c: Uint32) -> list[tuple[Uint32, Uint32]]:
    """The same in the whole matrix, for a tile's c-th chunk."""
    across = form.tile.n // WIDTH
    row, column = place.row + c // across * 64 + staging.first_row(), place.column + c % across * WIDTH
    return [(column // form.lanes + vector, row + r) for vector, r in within(form.lanes)]


def fetch(gate: Tensor, up: Tensor | None, places: list[Any]) -> list[Any]:
    return [vectors.load_pair(gate, up, vectors.clamp(at, gate.shape[1])) for at in places]


def host(stream: Any, dtype: Any, addresses: Sequence[Any], numbers: Sequence[Int64], form: Form) -> None:
    blocks, m, n, k, h_stride, d_out_stride, w_stride = numbers
    d_out = operands.matrix(dtype, addresses[0], (m, k), d_out_stride)
    w_down = operands.matrix(dtype, addresses[1], (n, k), w_stride, k_major=False)

    def side(address: Int64 | None, lanes: Any, stride: Int64) -> Tensor | None:
        sizes, strides = (Int32(n) // form.lanes, Int32(m)), (cute.size(lanes), stride)
        return None if address is None else vectors.view(dtype, address, lanes, sizes, strides)

    if form.lanes == 8:
        h_and_dh = [side(address, 8, h_stride) for address in addresses[2:6]]
    else:
        h_and_dh = [side(addresses[2], (2, 4), h_stride), None, side(addresses[4], (2, 4), h_stride), None]
    sides = *h_and_dh, side(addresses[6], form.lanes, n)
    product = Product(dtype, form.tile, 1, WIDTH, False, staging.ROWS * WIDTH * 2, functools.partial(epilogue, form))
    kernel.launch("swiglu_cute_down_backward", stream, blocks, product, d_out, [w_down], sides)


def plan(
    layout: str | None, activation: Activation, may_decline: bool, d_out: Any, w_down: Any, *views: torch.Tensor | None
) -> Plan | None:
    d_out = rows(d_out)
    (m, k), n, multiprocessors = d_out.shape, w_down.shape[1], operands.multiprocessors(d_out.device)
    h_stride, step = 2 * n if layout else n, 2 if layout == "interleaved" else 1
    aligned = all(view is not None and view.data_ptr() % 16 == 0 for view in views[:4:step])
    if not (operands.suit(d_out, [w_down], n) and aligned and are_dense(views[:4], layout)):
        return None
    if (tile := tiles.down_backward(m, n, k, multiprocessors, may_decline)) is None:
        return None
    numbers = [min(tile.cover(m, n), multiprocessors), m, n, k, h_stride, d_out.stride(0), w_down.stride(0)]
    return Plan(host, Form(tile, activation, 8 // step), numbers)


def down_backward(layout: str | None, activation: Activation, may_decline: bool) -> Callable[..., bool]:
    return Launcher(functools.partial(plan, layout, activation, may_decline), layout, pairs={2: -1, 4: -1})
