"""The gated activation and its derivative, on float32 arrays. Every Pallas kernel calls these, and so does plain JAX.

They keep to the operations that both Mosaic compilers lower, which rules out `erfc` and `jax.nn.sigmoid`.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from swiglu.activation import GELU_CUBIC, GELU_LINEAR, Activation

# A kernel may pass in the hardware's approximate tanh. Without one, `approx=True` computes the exact form.
Tanh = Callable[[Array], Array] | None


def gated(gate: Array, up: Array, a: Activation, tanh: Tanh = None) -> Array:
    """Returns y = act(gate) · (up + up_offset), after the clamps."""
    g, u = _clamped(gate, up, a)
    value, _ = _value_and_slope(g, a, tanh)  # The compiler removes the unused derivative.
    return value * u


def gated_backward(dy: Array, gate: Array, up: Array, a: Activation, tanh: Tanh = None) -> tuple[Array, Array, Array]:
    """Returns the gradients of gate and up, and y recomputed."""
    g, u = _clamped(gate, up, a)
    value, slope = _value_and_slope(g, a, tanh)
    d_gate, d_up = slope * u * dy, value * dy
    if a.limit is not None:
        d_gate = jnp.where(gate > a.limit, 0.0, d_gate)
        d_up = jnp.where(jnp.abs(up) > a.limit, 0.0, d_up)
    return d_gate, d_up, value * u


def _clamped(gate: Array, up: Array, a: Activation) -> tuple[Array, Array]:
    if a.limit is not None:
        limit = float(a.limit)
        # A comparison with NaN is false, so NaN passes through the clamps.
        gate = jnp.where(gate > limit, limit, gate)
        up = jnp.where(up > limit, limit, jnp.where(up < -limit, -limit, up))
    return gate, up + a.up_offset if a.up_offset else up


def _value_and_slope(g: Array, a: Activation, tanh: Tanh) -> tuple[Array, Array]:
    if a.name == "relu":
        value = jnp.where(g < 0, 0.0, g)
        return value, jnp.where(g > 0, 1.0, value)  # Where g > 0 is false, `value` is zero or g's NaN.
    if a.name == "gelu":
        cdf = 0.5 + 0.5 * lax.erf(g * math.sqrt(0.5))
        return g * cdf, cdf + g * jnp.exp(-0.5 * g * g) * (1 / math.sqrt(2 * math.pi))
    # SiLU and tanh-GELU are both g·σ(z), whose derivative is σ(z) + g·z′·σ′(z).
    if a.name == "gelu_tanh":
        z, g_dz = g * (GELU_LINEAR + GELU_CUBIC * g * g), g * (GELU_LINEAR + 3 * GELU_CUBIC * g * g)
    else:
        z = g_dz = g * a.alpha
    if a.approx and tanh:
        t = tanh(0.5 * z)
        s, ds = 0.5 + 0.5 * t, 0.25 - 0.25 * t * t
    else:
        e = jnp.exp(-jnp.abs(z))  # The exponent is never positive, so this cannot overflow.
        larger = 1 / (1 + e)  # This is the larger of σ(z) and σ(−z).
        s, ds = jnp.where(z < 0, e * larger, larger), e * larger * larger
    return g * s, s + g_dz * ds
