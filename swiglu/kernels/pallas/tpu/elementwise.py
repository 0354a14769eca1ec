"""y = act(gate) · up and its backward on a TPU's VPU. They move 6 and 10 bytes per element in bfloat16.

Pallas copies each block into VMEM while the kernel works on the one before. Past a ragged edge a block holds garbage,
which is computed on and never copied back.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from swiglu.activation import Activation
from swiglu.kernels.pallas import xla
from swiglu.kernels.pallas.activation import gated, gated_backward
from swiglu.kernels.pallas.tpu import blocks, chip
from swiglu.kernels.pallas.tpu.launch import deinterleave, interleave, itemsize, launch

# These count the arrays of y's size that a kernel can touch: gate, up and y, and in backward their gradients too.
OPERANDS = {"forward": 3, "backward": 6}


def forward(x: Array, x_up: Array | None, *, layout: str | None, activation: Activation, interpret: Any) -> list[Array]:
    def swiglu_forward(x_ref: Any, x_up_ref: Any, y_ref: Any) -> None:
        _store(y_ref, gated(*_load_gate_up(x_ref, x_up_ref, layout), activation))

    y = jax.ShapeDtypeStruct((x.shape[0], x.shape[1] // (2 if layout else 1)), x.dtype)
    block = choose_block("forward", x, layout)
    if block is None:  # Whole rows do not fit in VMEM, so XLA splits the halves first.
        return forward(*xla.split(x, x_up, layout), layout=None, activation=activation, interpret=interpret)
    return _launch(swiglu_forward, y, block, [x, x_up], [y], interpret)


def backward(
    dy: Array,
    x: Array,
    x_up: Array | None,
    *,
    layout: str | None,
    activation: Activation,
    wanted: tuple[bool, ...],
    interpret: Any,
) -> list[Array]:
    def swiglu_backward(dy_ref: Any, x_ref: Any, x_up_ref: Any, dx_ref: Any, dx_up_ref: Any, y_ref: Any) -> None:
        gate, up = _load_gate_up(x_ref, x_up_ref, layout)
        d_gate, d_up, y = gated_backward(dy_ref[...].astype(jnp.float32), gate, up, activation)
        if layout == "interleaved":
            _store(dx_ref, interleave(d_gate, d_up))
        elif layout:
            for half, gradient in zip(_halves(x_ref, layout), (d_gate, d_up), strict=True):
                _store(dx_ref, gradient, half)
        else:
            _store(dx_ref, d_gate)
            _store(dx_up_ref, d_up)
        _store(y_ref, y)

    block = choose_block("backward", x, layout)
    if block is None:  # Whole rows do not fit in VMEM, so XLA splits the halves first and packs their gradients after.
        d_gate, d_up, *y = backward(
            dy,
            *xla.split(x, x_up, layout),
            layout=None,
            activation=activation,
            wanted=(True, True, wanted[2]),
            interpret=interpret,
        )
        return list(compress((*xla.pack(d_gate, d_up, layout), *y), wanted))  # type: ignore[arg-type]
    outputs = [like if want else None for like, want in zip((x, x_up, dy), wanted, strict=True)]
    return _launch(swiglu_backward, dy, block, [dy, x, x_up], outputs, interpret)


def _halves(ref: Any, layout: str) -> tuple[slice, slice]:
    first, second = slice(ref.shape[1] // 2), slice(ref.shape[1] // 2, None)
    return (first, second) if layout == "gate_up" else (second, first)


def _load_gate_up(x_ref: Any, x_up_ref: Any, layout: str | None) -> tuple[Array, Array]:
    if layout == "interleaved":
        return deinterleave(x_ref[...].astype(jnp.float32))
    gate, up = (x_ref[:, half] for half in _halves(x_ref, layout)) if layout else (x_ref[...], x_up_ref[...])
    return gate.astype(jnp.float32), up.astype(jnp.float32)


def _store(ref: Any, value: Array, columns: slice = slice(None)) -> None:
    if ref is not None:
        ref[:, columns] = value.astype(ref.dtype)


def choose_block(name: str, x: Any, layout: str | None) -> tuple[int, int] | None:
    """Returns the block of y for kernel `name` on the target chip, or None if `x`'s packed halves are too wide."""
    preferred = blocks.elementwise_block(x.shape[0], x.shape[1] // (2 if layout else 1), itemsize(x), layout)
    return blocks.fit_elementwise(preferred, itemsize(x), layout, OPERANDS[name], chip.vmem_budget())


def _launch(
    kernel: Callable[..., None], y: Any, block: tuple[int, int], inputs: list[Any], outputs: list[Any], interpret: Any
) -> list[Array]:
    (tokens, width), (rows, columns) = y.shape, block

    def blocked(x: Any) -> tuple[Any, pl.BlockSpec]:
        times = 1 if x is None else x.shape[1] // width  # A packed operand's block is twice as wide as y's.
        return x, pl.BlockSpec((rows, times * columns), lambda i, j: (i, j))

    grid = pl.cdiv(tokens, rows), pl.cdiv(width, columns)
    return launch(kernel, grid, ("parallel",) * 2, [*map(blocked, inputs)], [*map(blocked, outputs)], interpret)
