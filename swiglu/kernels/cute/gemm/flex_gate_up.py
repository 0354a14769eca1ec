"""The gate-up product on FP8 tensor cores, with an epilogue that scales, activates, measures and quantises.

`flex/ops.py` describes the operands. The float32 total takes a second accumulator, so the two warpgroups share a tile,
and nothing hides the epilogue. Its scales are therefore asked for before the product starts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute import Tensor, TensorSSA, where

from swiglu.activation import Activation
from swiglu.flex.ops import Format
from swiglu.flex.tensor import TINY
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated
from swiglu.kernels.cute.gemm import kernel, operands, staging, tiles, tma
from swiglu.kernels.cute.gemm.mainloop import Product
from swiglu.kernels.cute.gemm.scheduler import Place
from swiglu.kernels.cute.launch import DTYPES, Launcher, Plan
from swiglu.layout import rows, split

WIDTH = 32  # of a chunk
INFINITY = 0x7F800000  # as an integer. Magnitudes compare as their bits do, and NaN lies above this


class Form(NamedTuple):
    tile: tiles.Tile
    activation: Activation
    format: Format
    q_dtype: torch.dtype
    b_dtype: torch.dtype


def prologue(form: Form, accumulator: Tensor, place: Place, sides: Any) -> tuple[Any, ...]:
    x_scale, columns, scale, q, largest = sides
    mine = [place.row + staging.first_row() + staging.lane() // 4 + below for below in (0, 8)]
    my_rows = [(x_scale[vectors.clamp(row, x_scale.shape)], Int32(row < x_scale.shape)) for row in mine]
    loaded = [None if c is None else staging.load_columns(c, place.column, form.tile.n // 2) for c in columns]
    return my_rows, loaded, None if scale is None else scale[0], q, largest


def epilogue(form: Form, accumulator: Tensor, place: Place, buffer: cute.Pointer, prepared: Any) -> None:
    my_rows, (gate_scale, up_scale, b_gate, b_up), scale, q, largest = prepared
    half, limit, dtype = form.tile.n // 2, form.format.max, DTYPES[form.q_dtype]
    outbox = staging.Outbox(buffer, form.tile.spare_bytes)
    row_scale, exists = (by_row(pair) for pair in zip(*my_rows, strict=True))
    inverse, most = None if scale is None else 1.0 / scale, Int32(0)

    def real(first: int, side: int, scales: Any, bias: Any) -> TensorSSA:
        h = staging.chunk(accumulator, 0, side + first, WIDTH).load() * staging.spread(scales, first, WIDTH) * row_scale
        return h if bias is None else h + staging.spread(bias, first, WIDTH)

    for first in range(0, half, WIDTH):
        y = result = gated(real(first, 0, gate_scale, b_gate), real(first, half, up_scale, b_up), form.activation)
        if inverse is None:
            y = y.to(dtype).to(Float32)  # the scale has to fit what is stored
        else:
            result = y * inverse
            if form.format.saturate and dtype.width == 16:  # the conversion to FP8 saturates by itself
                result = where(result > limit, limit, where(result < -limit, -limit, result))
        outbox.send(q, place.row, place.column + first, result.to(dtype))
        size = y.bitcast(Int32) & (exists * 0x7FFFFFFF)  # past the last column y is zero, since the scales are
        size = where(size < INFINITY, size, 0) if inverse is None else size
        most = functools.reduce(cutlass.max, (size[i] for i in range(WIDTH // 2)), most)
    if largest is not None:
        report(largest, most, limit)


def by_row(pair: Sequence[Any]) -> TensorSSA:
    """A value for each of this thread's two rows, in the accumulator's layout."""
    values = cute.make_rmem_tensor(WIDTH // 2, pair[0].dtype)
    for i in range(WIDTH // 2):
        values[i] = pair[i // 2 % 2]
    return values.load()


@cute.jit
def report(largest: Tensor, most: Int32, limit: Constexpr) -> None:
    """One atomic a warp. A maximum comes out the same in any order."""
    most = cutlass.min(cute.arch.warp_redux_sync(most, "max"), INFINITY)
    if cute.arch.lane_idx() == 0:
        scale = most.bitcast(Float32) / limit + TINY
        cute.arch.atomic_max(largest.iterator, scale.bitcast(Int32), sem="relaxed", scope="gpu")


def host(stream: Any, dtype: Any, addresses: Sequence[Any], numbers: Sequence[Int64], form: Form) -> None:
    x, x_scale, w, w_scale, b, scale, _, q, largest, _ = addresses
    (blocks, m, n, k, x_scale_stride), tile = numbers[:5], form.tile

    def halves(address: Int64 | None, at: int) -> list[tuple[Int64 | None, Int64]]:
        return [(None if address is None else address + offset, numbers[at]) for offset in numbers[at + 1 : at + 3]]

    weights = [operands.matrix(dtype, address, (n, k), stride) for address, stride in halves(w, 5)]
    scales = [operands.vector(Float32, address, n, stride) for address, stride in halves(w_scale, 8)]
    biases = [operands.vector(DTYPES[form.b_dtype], address, n, stride) for address, stride in halves(b, 11)]
    sides = (
        operands.vector(Float32, x_scale, m, x_scale_stride),
        (*scales, *biases),
        operands.vector(Float32, scale, 1, 1),
        tma.storer(operands.matrix(DTYPES[form.q_dtype], q, (m, n), n), (staging.ROWS, WIDTH)),
        operands.vector(Int32, largest, 1, 1),
    )
    ends = functools.partial(epilogue, form), functools.partial(prologue, form)
    product = Product(dtype, tile, 2, tile.n // 2, True, tile.spare_bytes, *ends)
    kernel.launch(
        "swiglu_cute_flex_gate_up", stream, blocks, product, operands.matrix(dtype, x, (m, k), k), weights, sides
    )


def plan(layout: str, activation: Activation, format: Format, *tensors: Any) -> Plan | None:
    """None for all but the usual call, which leaves decoding and the rarer options to the Triton kernel."""
    x, x_scale, w, w_scale, b, _, live, q, _, checksum = tensors
    usual = live is checksum is None and x.dtype == w.dtype and (format.saturate or q.element_size() == 2)
    if not (usual and all(t.is_contiguous() for t in (x, x_scale, q)) and q.data_ptr() % 16 == 0):
        return None
    (m, k), n, multiprocessors = rows(x).shape, q.shape[-1], operands.multiprocessors(x.device)
    if m <= tiles.DECODING or not operands.suit(rows(x), split(w, layout, 0), n):
        return None

    def halves(t: torch.Tensor | None) -> list[int]:
        """The stride of the gate's and the up's rows, and how many bytes into `t` each starts."""
        if t is None or t.numel() == 1:
            return [0, 0, 0]
        views = split(t, layout, 0)
        return [views[0].stride(0), *(view.data_ptr() - t.data_ptr() for view in views)]

    tile = tiles.flex_gate_up(m, n, k, multiprocessors)
    numbers = [min(tile.cover(m, 2 * n), multiprocessors), m, n, k, int(x_scale.numel() > 1)]
    form = Form(tile, activation, format, q.dtype, torch.float32 if b is None else b.dtype)
    return Plan(host, form, [*numbers, *halves(w), *halves(w_scale), *halves(b)])


def flex_gate_up(layout: str, activation: Activation, format: Format) -> Callable[..., bool]:
    return Launcher(functools.partial(plan, layout, activation, format), None, pairs={})
