"""The gated activation and its derivative, on a thread's float32 values. Every CuTe kernel calls these.

They are plain Python, run while a kernel is traced, so a kernel holds only the branches that its activation takes.
"""

import math
from collections.abc import Callable

from cutlass import Float32, cute
from cutlass.cute import TensorSSA, where

from swiglu.activation import GELU_CUBIC, GELU_LINEAR, Activation

LOG2_E = math.log2(math.e)


def gated(gate: TensorSSA, up: TensorSSA, a: Activation) -> TensorSSA:
    """y = act(gate) · (up + up_offset), after the clamps."""
    g, u = clamped(gate, up, a)
    value, _ = value_and_slope(g, a)  # The compiler drops what only the slope needs.
    return value * u


def gated_backward(dy: TensorSSA, gate: TensorSSA, up: TensorSSA, a: Activation) -> tuple[TensorSSA, ...]:
    """The gradients of gate and up, and y again, which costs one more multiplication."""
    g, u = clamped(gate, up, a)
    value, slope = value_and_slope(g, a)
    d_gate, d_up = slope * u * dy, value * dy
    if a.limit is not None:
        d_gate = where(gate > float(a.limit), 0.0, d_gate)
        d_up = where(cute.math.abs(up) > float(a.limit), 0.0, d_up)
    return d_gate, d_up, value * u


def clamped(gate: TensorSSA, up: TensorSSA, a: Activation) -> tuple[TensorSSA, ...]:
    if a.limit is not None:
        limit = float(a.limit)
        # A comparison with NaN is false, so NaN passes.
        gate = where(gate > limit, limit, gate)
        up = where(up > limit, limit, where(up < -limit, -limit, up))
    return gate, up + float(a.up_offset) if a.up_offset else up


def value_and_slope(g: TensorSSA, a: Activation) -> tuple[TensorSSA, ...]:
    if a.name == "relu":
        value = where(g < 0.0, 0.0, g)
        return value, where(g > 0.0, 1.0, value)  # Elsewhere the slope is zero, or the NaN that came in.
    if a.name == "gelu":
        cdf = 0.5 + 0.5 * cute.math.erf(g * math.sqrt(0.5))
        density = approximate(cute.math.exp2, g * g * (-0.5 * LOG2_E), ftz=True) * (2 * math.pi) ** -0.5
        return g * cdf, cdf + g * density
    # The other two are g·σ(z), whose slope is σ(z) + g·z′·σ′(z).
    if a.name == "gelu_tanh":
        z, g_dz = g * (GELU_LINEAR + GELU_CUBIC * g * g), g * (GELU_LINEAR + 3 * GELU_CUBIC * g * g)
    else:
        z = g_dz = g * float(a.alpha)
    s, ds = sigmoid_and_slope(z, a)
    return g * s, s + g_dz * ds


def sigmoid_and_slope(z: TensorSSA, a: Activation) -> tuple[TensorSSA, ...]:
    if a.approx:
        t = approximate(cute.math.tanh, 0.5 * z)
        return 0.5 + 0.5 * t, 0.25 - 0.25 * t * t
    if a.alpha == 1:
        e = approximate(cute.math.exp2, z * -LOG2_E, ftz=True)
        s = approximate(cute.math.rcp, 1.0 + e, ftz=True)
        return s, s * where(z < 0.0, 1.0 - s, e * s)  # Each form of σ(−z) is used where it is accurate.
    # The form above gives zero below z = −87, where a bfloat16 result still has digits, and gpt-oss gets there at
    # gate −51. This one has nothing that overflows, and keeps subnormals.
    e = approximate(cute.math.exp2, cute.math.abs(z) * -LOG2_E)
    larger = approximate(cute.math.rcp, 1.0 + e, ftz=True)
    return where(z < 0.0, e * larger, larger), e * larger * larger


def approximate(function: Callable[..., Float32], x: TensorSSA, **flags: bool) -> TensorSSA:
    """The hardware's one-instruction form of `function`, which takes one value at a time. `ftz` flushes subnormals."""
    result = cute.make_rmem_tensor(x.shape, Float32)
    for i in range(cute.size(x.shape)):
        result[i] = function(x[i], approx=True, **flags)
    return result.load()
