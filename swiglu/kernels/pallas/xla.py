"""The operators in plain JAX, for XLA to fuse. The kernels' launchers take the same arguments.

The inputs are matrices with one row per token. `swiglu/layout.py` explains the pairs `(x, x_up)`.
"""

from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp
from jax import Array, lax

from swiglu.activation import Activation
from swiglu.kernels.pallas.activation import gated, gated_backward


def split(x: Array, x_up: Array | None, layout: str | None) -> tuple[Array, Array]:
    """Returns gate and up, whether they came separately or packed along the last dimension."""
    if x_up is not None:
        return x, x_up
    width = x.shape[-1] // 2
    if layout == "interleaved":
        return x[..., 0::2], x[..., 1::2]
    return (x[..., :width], x[..., width:]) if layout == "gate_up" else (x[..., width:], x[..., :width])


def pack(gate: Array, up: Array, layout: str | None) -> tuple[Array, Array | None]:
    """Packs two matrices into `layout`. This is the inverse of `split`."""
    if layout is None:
        return gate, up
    if layout == "interleaved" and gate.size:
        # JAX differentiates strided slices into these pads. With `jnp.stack`, backward takes twice as long on an H100.
        zero = jnp.zeros((), gate.dtype)
        return lax.pad(gate, zero, [(0, 0, 0), (0, 1, 1)]) + lax.pad(up, zero, [(0, 0, 0), (1, 0, 1)]), None
    return jnp.concatenate((gate, up) if layout == "gate_up" else (up, gate), -1), None


def _upcast(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _gated(gate: Array, up: Array, activation: Activation) -> Array:
    return gated(_upcast(gate), _upcast(up), activation).astype(gate.dtype)


@_gated.defjvp
def _(activation: Activation, inputs: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's automatic derivative would not agree with the kernels at ReLU's kink or on NaN.
    gate, up = map(_upcast, inputs)
    by_gate, by_up, _ = gated_backward(jnp.ones_like(gate), gate, up, activation)
    tangent = by_gate * _upcast(tangents[0]) + by_up * _upcast(tangents[1])
    return _gated(*inputs, activation), tangent.astype(inputs[0].dtype)


def forward(x: Array, x_up: Array | None, *, layout: str | None, activation: Activation) -> list[Array]:
    """Returns [y]."""
    return [_gated(*split(x, x_up, layout), activation)]


def backward(
    dy: Array, x: Array, x_up: Array | None, *, layout: str | None, activation: Activation, wanted: tuple[bool, ...]
) -> list[Array]:
    """Returns those of [dx, dx_up, y] whose entry in `wanted` is true."""
    gate, up = split(x, x_up, layout)
    results = gated_backward(_upcast(dy), _upcast(gate), _upcast(up), activation)
    d_gate, d_up, y = (result.astype(x.dtype) for result in results)
    return [t for t in compress((*pack(d_gate, d_up, layout), y), wanted) if t is not None]


def project(
    x: Array, w: Array, w_up: Array | None, b: Array | None, b_up: Array | None, *, layout: str | None
) -> tuple[Array, Array]:
    """Returns the pre-activations, gate and up."""

    def linear(w: Array, b: Array | None) -> Array:
        # The upcast makes the bias's gradient, a sum over all tokens, accumulate in float32.
        return x @ w.T if b is None else (_upcast(x @ w.T) + _upcast(b)[None]).astype(x.dtype)

    return split(linear(w, b), None if w_up is None else linear(w_up, b_up), layout)


def gate_up(
    x: Array, w: Array, *rest: Array | None, layout: str | None, activation: Activation, keep: bool
) -> list[Array]:
    """Returns [y], or with `keep` [y, gate, up]. It takes the same arrays as `project`."""
    h = project(x, w, *rest, layout=layout)
    return [_gated(*h, activation), *(h if keep else ())]
