"""y = act(x·Wgᵀ + bg) · (x·Wuᵀ + bu): 4·M·N·K FLOPs, and no pre-activation in memory unless it is asked for.

The left half of the accumulator is gate and the right half up, and a thread holds the same places in both.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute
from cutlass.cute import Tensor, TensorSSA

from swiglu.activation import Activation
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated
from swiglu.kernels.cute.gemm import mainloop, operands, staging, tiles
from swiglu.kernels.cute.launch import Launcher, Plan
from swiglu.layout import rows


def epilogue(activation: Activation, accumulator: Tensor, row: Uint32, column: Uint32, buffer: Any, sides: Any) -> None:
    b_gate, b_up, y, h_gate, h_up = sides
    half, lanes = cute.size(accumulator, mode=[0]), y.shape[0]  # a thread holds 2 rows of a quarter of the columns
    width = staging.chunk_width(half)

    def as_vectors(values: TensorSSA) -> list[TensorSSA]:
        staging.write(buffer, values)
        return staging.read(buffer, width, lanes)

    for first in range(0, half, width):
        start = column * half + first
        for slab in range(cute.size(accumulator, mode=[1])):
            gate = biased(staging.chunk(accumulator, slab, first, width), b_gate, start)
            up = biased(staging.chunk(accumulator, slab, half + first, width), b_up, start)
            mine = staging.my_vectors(row + 64 * slab, start, width, lanes)
            if h_gate is not None:
                for at, gates, ups in zip(mine, as_vectors(gate), as_vectors(up), strict=True):
                    if_inside(at, y, vectors.store_gate_up, (h_gate, h_up, at, gates, ups))
            for at, values in zip(mine, as_vectors(gated(gate, up, activation)), strict=True):
                if_inside(at, y, vectors.store, (y, at, values))


def biased(values: TensorSSA, bias: Tensor | None, start: Uint32) -> TensorSSA:
    if bias is None:
        return values
    terms = cute.make_rmem_tensor(values.shape, Float32)
    for i, column in enumerate(staging.my_columns(2 * cute.size(values.shape))):
        terms[i] = bias[vectors.clamp(start + column, bias.shape)].to(Float32)
    return values + terms.load()


@cute.jit
def if_inside(at: Any, y: Tensor, store: Constexpr, arguments: Any) -> None:
    if cute.elem_less(at, y.shape[1]):
        store(*arguments)


class Form(NamedTuple):
    tile: tiles.Tile
    activation: Activation
    lanes: int


def host(stream: Any, dtype: Any, addresses: Sequence[Any], numbers: Sequence[Int64], form: Form) -> None:
    m, n, k, h_stride, *strides = numbers[:9]
    x, *weights = (operands.matrix(dtype, addresses[i], (n if i else m, k), strides[i]) for i in range(3))
    biases = [
        None if a is None else cute.make_tensor(vectors.pointer(dtype, a), cute.make_layout(Int32(n), stride=stride))
        for a, stride in zip(addresses[3:5], strides[3:], strict=True)
    ]
    y = operands.side(dtype, addresses[5], m, n, n, form.lanes)
    sides = *biases, y, *operands.pair(dtype, addresses[6:], m, n, h_stride, form.lanes)
    product = mainloop.Product(form.tile, 1, True, functools.partial(epilogue, form.activation))
    mainloop.launch("swiglu_cute_gate_up", stream, product, x, weights, sides, numbers[9:])


def plan(layout: str | None, activation: Activation, may_decline: bool, x: torch.Tensor, *views: Any) -> Plan | None:
    x, (w_gate, w_up, b_gate, b_up, _, h, _) = rows(x), views
    (m, k), n = x.shape, w_gate.shape[0]
    if not operands.suit(x, (w_gate, w_up), n):
        return None
    if (tile := tiles.gate_up(m, n, k, operands.multiprocessors(x.device), may_decline)) is None:
        return None
    strides = [0 if t is None else t.stride(0) for t in (x, w_gate, w_up, b_gate, b_up)]
    schedule = operands.schedule(tile, m, -(-2 * n // tile.n), x.device)
    lanes = 4 if layout == "interleaved" and h is not None else 8
    return Plan(host, Form(tile, activation, lanes), [m, n, k, 2 * n if layout else n, *strides, *schedule])


def gate_up(layout: str | None, activation: Activation, may_decline: bool) -> Callable[..., bool]:
    # The pairs are the weights, the biases and the pre-activations.
    return Launcher(functools.partial(plan, layout, activation, may_decline), layout, pairs={1: 0, 3: 0, 6: -1})
