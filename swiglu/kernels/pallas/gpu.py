"""y = act(gate) · up and its backward in Mosaic GPU. They move 6 and 10 bytes per element in bfloat16.

Each thread block (CTA) is one warpgroup of 128 threads, which moves one tile directly between global memory and
registers. Mosaic GPU has no masked loads, so a tile that would cross an edge is shifted back to end at that edge. Two
CTAs then write the same bits to the elements where their tiles overlap.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from swiglu.activation import Activation
from swiglu.kernels.pallas.activation import gated, gated_backward
from swiglu.kernels.pallas.ptx import approx_tanh, map_registers

THREADS = 128
BYTES = 16  # Each thread loads this many bytes from each operand. On an H100, 32 and 64 are no faster.
PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


class Tiling(NamedTuple):
    """Views y as a matrix of `shape`, cut into tiles. Each thread holds vectors of `lanes` adjacent elements."""

    shape: tuple[int, int]
    tile: tuple[int, int]
    lanes: int

    def registers(self, times: int = 1) -> Any:
        """Returns the register layout of a tile that is `times` as wide as y's."""
        return plgpu.Layout.WG_STRIDED((self.tile[0], times * self.tile[1]), vec_size=times * self.lanes)

    def window(self, offset: int, times: int) -> tuple[Any, Any]:
        """Returns this CTA's rows and columns in an array whose tiles are `times` as wide and start at `offset`."""
        (rows, width), (tile_rows, tile_width) = self.shape, self.tile
        program, across = lax.axis_index("tile"), jnp.int32(pl.cdiv(width, tile_width))
        row, column = lax.div(program, across) * tile_rows, lax.rem(program, across) * tile_width
        row, column = jnp.minimum(row, rows - tile_rows), jnp.minimum(column, width - tile_width)
        return pl.ds(row, tile_rows), pl.ds(times * column + offset, times * tile_width)

    def load(self, ref: Any, offset: int = 0, times: int = 1) -> Array:
        return plgpu.layout_cast(ref[self.window(offset, times)], self.registers(times)).astype(jnp.float32)

    def store(self, value: Array, ref: Any, offset: int = 0, times: int = 1) -> None:
        if ref is not None:
            ref[self.window(offset, times)] = value.astype(ref.dtype)


def tiling(x: Any, layout: str | None) -> Tiling | None:
    """Returns the tiling for an input with `x`'s shape and dtype, or None if it is smaller than one tile."""
    rows, width = x.shape[0], x.shape[1] // (2 if layout else 1)
    if layout in (None, "interleaved"):  # These layouts do not depend on where rows end, so the array is flattened.
        rows, width = 1, rows * width
    # A vector is at most 16 bytes, and must be aligned to its size.
    lanes = math.gcd(width, 16 // x.dtype.itemsize // (2 if layout == "interleaved" else 1))
    size = THREADS * BYTES // x.dtype.itemsize
    # A tile's row has at least 128 bytes. The tile that overlaps least is chosen below, and the widest wins a tie.
    tiles = [(size // w, w) for w in (size >> i for i in range(8)) if w * x.dtype.itemsize >= 128]
    # Mosaic GPU stores a tile of several rows only if the rows lie a multiple of 8 bytes apart.
    most_rows = rows if width * x.dtype.itemsize % 8 == 0 else 1
    tiles = [(r, w) for r, w in tiles if r <= min(rows, most_rows) and w <= width]
    tile = min(tiles, key=lambda t: pl.cdiv(rows, t[0]) * pl.cdiv(width, t[1]), default=None)
    return tile and Tiling((rows, width), tile, lanes)


def refusal(x: Any, layout: str | None) -> str | None:
    """Returns the reason why these kernels cannot run `x`, or None if they can."""
    # If no GPU is attached, this is an export, for which Mosaic GPU assumes Hopper.
    if not (capability := getattr(jax.devices()[0], "compute_capability", "9.0")).startswith("9."):
        return f"its GPU kernels are for Hopper, and this GPU's compute capability is {capability}"
    if x.size >= 2**31:
        return "its GPU kernels index with 32 bits, and the input has 2³¹ elements or more"
    if tiling(x, layout) is None:
        return f"its GPU kernels need one whole tile, of {THREADS * BYTES} bytes with at least 128 in a row"
    return None


def shuffle(mask: list[int], *arrays: Array, layout: Any, result: Any) -> Array:
    """Picks elements by `mask` from each vector of one array, or of two concatenated. No data leaves its thread."""

    def emit(*registers: ir.Value) -> ir.Value:
        return vector.shuffle(registers[0], registers[-1], mask)

    like = plgpu.ShapeDtypeStruct(result.to_mgpu().shape, arrays[0].dtype, result)
    return map_registers(emit, *arrays, layout=layout, result=like)


def _halves(t: Tiling, layout: str) -> tuple[int, int]:
    """Returns the columns at which gate and up start."""
    return (0, t.shape[1]) if layout == "gate_up" else (t.shape[1], 0)


def _load_gate_up(t: Tiling, x_ref: Any, x_up_ref: Any, layout: str | None) -> list[Array]:
    if layout is None:
        return [t.load(x_ref), t.load(x_up_ref)]
    if layout == "interleaved":
        pairs, masks = t.load(x_ref, times=2), (list(range(first, 2 * t.lanes, 2)) for first in (0, 1))
        return [shuffle(mask, pairs, layout=t.registers(2), result=t.registers()) for mask in masks]
    return [t.load(x_ref, offset) for offset in _halves(t, layout)]


def _launch(kernel: Callable[..., None], t: Tiling, inputs: list[Any], outputs: list[Any]) -> list[Array]:
    """Runs `kernel(*input_refs, *output_refs)`. `outputs` give only shapes and dtypes. Any operand may be None."""
    present, tree = jax.tree.flatten(inputs + outputs)
    rows, count = t.shape[0], len(jax.tree.leaves(inputs))
    results = plgpu.kernel(
        lambda *refs: kernel(*jax.tree.unflatten(tree, refs)),
        out_type=tuple(jax.ShapeDtypeStruct((rows, x.size // rows), x.dtype) for x in present[count:]),
        grid=(math.prod(map(pl.cdiv, t.shape, t.tile)),),
        grid_names=("tile",),
        kernel_name=kernel.__name__,
        compiler_params=PARAMS,
    )(*(x.reshape(rows, -1) for x in present[:count]))
    return [result.reshape(x.shape) for result, x in zip(results, present[count:], strict=True)]


def forward(x: Array, x_up: Array | None, *, layout: str | None, activation: Activation) -> list[Array]:
    t = tiling(x, layout)
    assert t

    def swiglu_forward(x_ref: Any, x_up_ref: Any, y_ref: Any) -> None:
        gate, up = _load_gate_up(t, x_ref, x_up_ref, layout)
        t.store(gated(gate, up, activation, partial(approx_tanh, layout=t.registers())), y_ref)

    y = jax.ShapeDtypeStruct((x.shape[0], x.shape[1] // (2 if layout else 1)), x.dtype)
    return _launch(swiglu_forward, t, [x, x_up], [y])


def backward(
    dy: Array, x: Array, x_up: Array | None, *, layout: str | None, activation: Activation, wanted: tuple[bool, ...]
) -> list[Array]:
    t = tiling(x, layout)
    assert t

    def swiglu_backward(dy_ref: Any, x_ref: Any, x_up_ref: Any, dx_ref: Any, dx_up_ref: Any, y_ref: Any) -> None:
        dy, (gate, up) = t.load(dy_ref), _load_gate_up(t, x_ref, x_up_ref, layout)
        *gradients, y = gated_backward(dy, gate, up, activation, partial(approx_tanh, layout=t.registers()))
        if layout == "interleaved":
            mask = [i + side * t.lanes for i in range(t.lanes) for side in (0, 1)]
            t.store(shuffle(mask, *gradients, layout=t.registers(), result=t.registers(2)), dx_ref, times=2)
        elif layout:
            for gradient, offset in zip(gradients, _halves(t, layout), strict=True):
                t.store(gradient, dx_ref, offset)
        else:
            t.store(gradients[0], dx_ref)
            t.store(gradients[1], dx_up_ref)
        t.store(y, y_ref)

    outputs = [like if want else None for like, want in zip((x, x_up, dy), wanted, strict=True)]
    return _launch(swiglu_backward, t, [dy, x, x_up], outputs)
