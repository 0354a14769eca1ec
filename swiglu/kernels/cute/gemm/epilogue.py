"""The gate-up GEMM's epilogue: scale, bias, save the pre-activations, activate, amax and quantise.

This is plain Python, run while the kernel is traced, so a step whose operands are None leaves no instruction behind.
The left half of the accumulator is gate and the right half up, and a thread holds the same places in both. Or their
columns alternate, and a thread's two neighbouring columns are a gate and its up.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.cute import Tensor, TensorSSA, where

from swiglu.activation import Activation
from swiglu.formats import TINY
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated
from swiglu.kernels.cute.gemm import matrices, staging, tma
from swiglu.kernels.cute.gemm.scheduler import TileCoordinate
from swiglu.kernels.cute.gemm.staging import SLAB
from swiglu.kernels.cute.gemm.tiles import Tile
from swiglu.kernels.interface import Quantization

INFINITY = 0x7F800000  # Magnitudes compare as their bits do. These are the bits of inf, and those of NaN are larger.


class Config(NamedTuple):
    """What is compiled in."""

    tile: Tile
    activation: Activation
    paired: bool  # The pre-activations are wanted, and interleaved.
    quantization: Quantization | None
    alternating: bool = False  # Interleaved weights were loaded as one matrix, whose columns are gate and up by turns.
    rank: int = 0

    @property
    def width(self) -> int:
        """A chunk's columns. Pairs fill a slot with half as many, and two of the activations need the registers.

        A row of FP8 takes 32, since TMA swizzles no fewer than 32 bytes.
        """
        crowded = self.paired or self.alternating or self.activation.name == "gelu" or self.activation.alpha != 1
        return math.gcd(self.tile.n // 2, 16 if crowded and not self.quantization else 32)


class Operands(NamedTuple):
    y: tma.Copy
    h: Sequence[tma.Copy]  # It has gate and up, or one copy for both if they are paired, or nothing.
    biases: Sequence[Tensor | None]  # These and the weights' scales are the gate's, and then the up's.
    w_scales: Sequence[Tensor | None]
    x_scale: Tensor | None
    y_scale: Tensor | None
    actual_scale: Tensor | None


class Prefetched(NamedTuple):
    """What the prologue has loaded into registers, beside the operands."""

    operands: Operands
    biases: Sequence[Any] = (None, None)  # These and the weights' scales come from `staging.load_columns`.
    w_scales: Sequence[Any] = (None, None)
    rows: Sequence[tuple[Float32, Int32]] = ()  # The scale of each of this thread's rows, and whether the row exists.
    y_scale: Float32 | None = None


def prologue(config: Config, accumulator: Tensor, coordinate: TileCoordinate, flat: tuple[Any, ...]) -> Prefetched:
    operands, half, slabs = Operands(*flat), config.tile.n // 2, range(config.tile.m // SLAB)
    columns = config.tile.n if config.alternating else half  # Alternating columns have one bias between them.

    def load_columns(vector: Tensor | None) -> Any:
        if vector is None:
            return None
        return staging.load_columns(matrices.of_expert(vector, coordinate.expert), coordinate.column, columns)

    if (x_scale := operands.x_scale) is None:
        # With nothing to scale, the sum can start from the biases, for which a large tile's epilogue has no registers.
        for side, bias in enumerate(operands.biases):
            if bias is not None:
                values = staging.spread(load_columns(bias), 0, columns)
                for slab in slabs:
                    staging.chunk(accumulator, slab, side * half, columns).store(values)
        return Prefetched(operands)
    # Nothing hides the epilogue of a cooperative tile, so its loads are started before the main loop.
    first_row = coordinate.row + staging.first_row() + staging.lane() // 4
    my_rows = [first_row + SLAB * slab + below for slab in slabs for below in (0, 8)]
    return Prefetched(
        operands,
        rows=[(x_scale[vectors.clamp(row, x_scale.shape)], Int32(row < x_scale.shape)) for row in my_rows],
        w_scales=[load_columns(scales) for scales in operands.w_scales],
        biases=[load_columns(bias) for bias in operands.biases],
        y_scale=None if operands.y_scale is None else operands.y_scale[0],
    )


def epilogue(
    config: Config,
    dtype: Any,
    accumulator: Tensor,
    coordinate: TileCoordinate,
    buffer: cute.Pointer,
    loaded: Prefetched,
) -> None:
    """`dtype` is that of the outputs. Where tiles overlap, both store the same bits."""
    operands, half, width = loaded.operands, config.tile.n // 2, config.width
    outbox = staging.Outbox(buffer, config.tile.spare_bytes, coordinate)
    factor, amax = None if loaded.y_scale is None else 1.0 / loaded.y_scale, Int32(0)
    for first, slab in itertools.product(range(0, half, width), range(config.tile.m // SLAB)):
        row, column = coordinate.row + SLAB * slab, coordinate.column + first
        if config.alternating:
            pairs = staging.chunk(accumulator, slab, 2 * first, 2 * width).load()
            for copy in operands.h:
                outbox.send(copy, row, column + first, pairs.to(dtype))
            y = gated(*vectors.gate_and_up([pairs]), config.activation)
            outbox.send(operands.y, row, coordinate.column // 2 + first, y.to(dtype), neighbours=1)
            continue
        my_rows = loaded.rows[2 * slab : 2 * slab + 2]
        gate_and_up = []
        for side in (0, 1):
            h = staging.chunk(accumulator, slab, side * half + first, width).load()
            if my_rows:
                h = h * staging.spread(loaded.w_scales[side], first, width) * by_row([x for x, _ in my_rows], width)
            if loaded.biases[side] is not None:
                h = h + staging.spread(loaded.biases[side], first, width)
            gate_and_up.append(h)
        if config.paired:
            outbox.send(operands.h[0], row, 2 * column, vectors.interleave(*gate_and_up).to(dtype), neighbours=4)
        else:
            for copy, values in zip(operands.h, gate_and_up, strict=False):
                outbox.send(copy, row, column, values.to(dtype))
        stored, measured = quantize(gated(gate_and_up[0], gate_and_up[1], config.activation), factor, dtype, config)
        outbox.send(operands.y, row, column, stored)
        if operands.actual_scale is not None:
            # Past the last column y is zero, since the scales are. Past the last row it has to be left out.
            exists = by_row([exists for _, exists in my_rows], width)
            amax = update_amax(amax, measured.bitcast(Int32) & (exists * 0x7FFFFFFF), finite_only=factor is None)
    if operands.actual_scale is not None and config.quantization:
        report(operands.actual_scale, amax, config.quantization.max)


def by_row(pair: Sequence[Any], width: int) -> TensorSSA:
    """A value for each of this thread's two rows, laid out as a chunk of the accumulator is."""
    values = cute.make_rmem_tensor(width // 2, pair[0].dtype)
    for i in range(width // 2):
        values[i] = pair[i // 2 % 2]
    return values.load()


def quantize(y: TensorSSA, factor: Float32 | None, dtype: Any, config: Config) -> tuple[TensorSSA, TensorSSA]:
    """What to store, and the values whose amax counts. A scale that is yet to be chosen has to fit what is stored."""
    if factor is None or config.quantization is None:
        stored = y.to(dtype)
        return stored, stored.to(Float32)
    scaled, limit = y * factor, config.quantization.max
    if config.quantization.saturate and dtype.width == 16:  # The conversion to FP8 saturates by itself.
        scaled = where(scaled > limit, limit, where(scaled < -limit, -limit, scaled))
    return scaled.to(dtype), y


def update_amax(amax: Int32, magnitudes: TensorSSA, finite_only: bool) -> Int32:
    if finite_only:
        magnitudes = where(magnitudes < INFINITY, magnitudes, 0)
    return functools.reduce(cutlass.max, (magnitudes[i] for i in range(cute.size(magnitudes.shape))), amax)


@cute.jit
def report(actual_scale: Tensor, amax: Int32, limit: Constexpr) -> None:
    """Each warp makes one atomic. A maximum comes out the same in any order."""
    amax = cutlass.min(cute.arch.warp_redux_sync(amax, "max"), INFINITY)
    if cute.arch.lane_idx() == 0:
        scale = amax.bitcast(Float32) / limit + TINY
        as_integer = cute.recast_ptr(actual_scale.iterator, dtype=Int32)
        cute.arch.atomic_max(as_integer, scale.bitcast(Int32), sem="relaxed", scope="gpu")
