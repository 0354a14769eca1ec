"""y = act(x·Wgᵀ + bg) · (x·Wuᵀ + bu): 4·M·N·K FLOPs, and no pre-activation in memory unless it is asked for.

The left half of the accumulator is gate and the right half up, and a thread holds the same places in both.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cutlass import Int64, cute
from cutlass.cute import Tensor

from swiglu.activation import Activation
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated
from swiglu.kernels.cute.gemm import kernel, operands, staging, tiles, tma
from swiglu.kernels.cute.gemm.mainloop import Product
from swiglu.kernels.cute.gemm.scheduler import Place
from swiglu.kernels.cute.launch import Launcher, Plan
from swiglu.layout import rows


class Form(NamedTuple):
    tile: tiles.Tile
    activation: Activation
    paired: bool  # the pre-activations are wanted, and interleaved

    @property
    def width(self) -> int:
        """Of a chunk. Pairs fill a slot with half the columns, and two activations need the registers."""
        narrow = self.paired or self.activation.name == "gelu" or self.activation.alpha != 1
        return math.gcd(self.tile.n // 2, 16 if narrow else 32)


def prologue(form: Form, accumulator: Tensor, place: Place, sides: Any) -> Any:
    """The sum starts from the biases, which the epilogue would have no registers for."""
    (biases, outputs), half = sides, form.tile.n // 2
    for side, bias in enumerate(biases):
        if bias is not None:
            values = staging.spread(staging.load_columns(bias, place.column, half), 0, half)
            for slab in range(form.tile.m // 64):
                staging.chunk(accumulator, slab, side * half, half).store(values)
    return outputs


def epilogue(form: Form, dtype: Any, accumulator: Tensor, place: Place, buffer: cute.Pointer, outputs: Any) -> None:
    """Where tiles overlap, both store the same bits."""
    (y, h), half, width = outputs, form.tile.n // 2, form.width
    outbox = staging.Outbox(buffer, form.tile.spare_bytes)
    for first, slab in itertools.product(range(0, half, width), range(form.tile.m // 64)):
        row, column = place.row + 64 * slab, place.column + first
        pair = [staging.chunk(accumulator, slab, side + first, width).load() for side in (0, half)]
        if form.paired:
            outbox.send(h[0], row, 2 * column, vectors.interleave(*pair).to(dtype), neighbours=4)
        else:
            for copy, values in zip(h, pair, strict=False):
                outbox.send(copy, row, column, values.to(dtype))
        outbox.send(y, row, column, gated(pair[0], pair[1], form.activation).to(dtype))


def host(stream: Any, dtype: Any, addresses: Sequence[Any], numbers: Sequence[Int64], form: Form) -> None:
    (blocks, m, n, k, h_stride, *strides), tile = numbers, form.tile
    x, *weights = (operands.matrix(dtype, addresses[i], (n if i else m, k), strides[i]) for i in range(3))
    biases = tuple(operands.vector(dtype, addresses[i], n, strides[i]) for i in (3, 4))

    def output(address: Int64, stride: Int64, spread: int = 1) -> tma.Copy:
        box = staging.ROWS, spread * form.width
        return tma.storer(operands.matrix(dtype, address, (m, spread * n), stride), box)

    h = (
        [output(addresses[6], h_stride, 2)]
        if form.paired
        else [output(a, h_stride) for a in addresses[6:] if a is not None]
    )
    ends = functools.partial(epilogue, form, dtype), functools.partial(prologue, form)
    product = Product(dtype, tile, 2, tile.n // 2, True, tile.spare_bytes, *ends)
    sides = biases, (output(addresses[5], n), tuple(h))
    kernel.launch("swiglu_cute_gate_up", stream, blocks, product, x, weights, sides)


def plan(layout: str | None, activation: Activation, may_decline: bool, x: torch.Tensor, *views: Any) -> Plan | None:
    x, (w_gate, w_up, b_gate, b_up, _, h, _) = rows(x), views
    (m, k), n, multiprocessors = x.shape, w_gate.shape[0], operands.multiprocessors(x.device)
    if not operands.suit(x, (w_gate, w_up), n):
        return None
    if (tile := tiles.gate_up(m, n, k, multiprocessors, may_decline)) is None:
        return None
    strides = [0 if t is None else t.stride(0) for t in (x, w_gate, w_up, b_gate, b_up)]
    numbers = [min(tile.cover(m, 2 * n), multiprocessors), m, n, k, 2 * n if layout else n, *strides]
    return Plan(host, Form(tile, activation, layout == "interleaved" and h is not None), numbers)


def gate_up(layout: str | None, activation: Activation, may_decline: bool) -> Callable[..., bool]:
    # The pairs are the weights, the biases and the pre-activations.
    return Launcher(functools.partial(plan, layout, activation, may_decline), layout, pairs={1: 0, 3: 0, 6: -1})
