"""SwiGLU for JAX, on Pallas kernels. It works under `jit`, `grad`, `vmap` and `shard_map`.

`backend="pallas"` runs a kernel (on a CPU, interpreted) or raises an error that says why it cannot. `"xla"` is plain
JAX. None takes the kernel where there is one, and plain JAX elsewhere.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from swiglu.activation import Activation, resolve
from swiglu.kernels.pallas import xla
from swiglu.kernels.pallas.dispatch import call
from swiglu.layout import Layout
from swiglu.layout import check as check_layout
from swiglu.ops.checks import halves, weight_shape

__all__ = ["gate_up", "gate_up_packed", "swiglu", "swiglu_packed"]

BACKENDS = ("pallas", "xla")
DTYPES = ("bfloat16", "float16", "float32", "float64")


def swiglu(gate: Array, up: Array, *, activation: str | Activation = "silu", backend: str | None = None) -> Array:
    """Returns act(gate) · up, elementwise, computed in float32 and rounded once.

    Args:
        gate: What the activation is applied to, of any shape.
        up: What multiplies the result. It has the gate's shape and dtype.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"pallas"`, `"xla"` for plain JAX, or None for the kernel where there is one.
    """
    _check(backend, gate=gate, up=up)
    _check_shape("up", up, "gate", gate, gate.shape)
    return _run((gate, up), None, resolve(activation), backend)


def swiglu_packed(
    x: Array, *, layout: Layout, activation: str | Activation = "silu", backend: str | None = None
) -> Array:
    """Returns `swiglu` of the gate and up that share the last dimension of `x`: [..., 2n] to [..., n].

    Args:
        x: Gate and up, [..., 2n].
        layout: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the gate at even indices.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"pallas"`, `"xla"` for plain JAX, or None for the kernel where there is one.
    """
    _check(backend, x=x)
    _check_packed("x", x, -1, layout)
    return _run((x, None), layout, resolve(activation), backend)


def gate_up(
    x: Array,
    w_gate: Array,
    w_up: Array,
    b_gate: Array | None = None,
    b_up: Array | None = None,
    *,
    activation: str | Activation = "silu",
    backend: str | None = None,
) -> Array:
    """Returns `swiglu(x @ w_gate.T + b_gate, x @ w_up.T + b_up)`. Weights are [out, in], the transpose of Flax's.

    Args:
        x: The input, [..., in]. All the arrays have one dtype.
        w_gate: The gate's weight, [out, in].
        w_up: Up's weight, of the same shape.
        b_gate: The gate's bias, [out], or None.
        b_up: Up's bias, [out], or None.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"pallas"`, `"xla"` for plain JAX, or None for the kernel where there is one.
    """
    _check(backend, x=x, w_gate=w_gate, w_up=w_up, b_gate=b_gate, b_up=b_up)
    _check_linear(x, "w_gate", w_gate, b_gate=b_gate, b_up=b_up)
    _check_shape("w_up", w_up, "w_gate", w_gate, w_gate.shape)
    return _run((x, w_gate, w_up, b_gate, b_up), None, resolve(activation), backend)


def gate_up_packed(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    layout: Layout,
    activation: str | Activation = "silu",
    backend: str | None = None,
) -> Array:
    """Returns `gate_up` for one weight [2·out, in] and bias [2·out], packed along their first dimension.

    Args:
        x: The input, [..., in]. All the arrays have one dtype.
        w: The weights of gate and up, [2·out, in].
        b: Their biases, [2·out], or None.
        layout: The order of the rows of `w` and `b`: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the gate at even
            indices.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"pallas"`, `"xla"` for plain JAX, or None for the kernel where there is one.
    """
    _check(backend, x=x, w=w, b=b)
    _check_linear(x, "w", w, b=b)
    _check_packed("w", w, 0, layout)
    return _run((x, w, None, b, None), layout, resolve(activation), backend)


def _check(backend: str | None, **arrays: Any) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: expected one of {BACKENDS}, or None to have it chosen")
    first_name, first = next(iter(arrays.items()))
    for name, x in arrays.items():
        if x is None and name.startswith("b"):
            continue
        if not isinstance(x, (Array, np.ndarray)):
            raise TypeError(f"{name} must be a jax.Array, but is a {type(x).__name__}")
        if x.dtype.name not in DTYPES:
            raise TypeError(f"{name} is {x.dtype}, but must be one of {DTYPES}")
        if jnp.result_type(x) != jnp.result_type(first):
            raise TypeError(f"{first_name} is {first.dtype} but {name} is {x.dtype}")


def _check_shape(name: str, x: Array | None, other_name: str, other: Array, shape: tuple[int, ...]) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{other_name} has shape {other.shape} but {name} has shape {x.shape}: expected {shape}")


def _check_packed(name: str, x: Array, axis: int, layout: str) -> None:
    check_layout(layout)
    halves(name, x, axis)


def _check_linear(x: Array, name: str, w: Array, **biases: Array | None) -> None:
    weight_shape(name, w, x)
    for b_name, b in biases.items():
        _check_shape(b_name, b, name, w, w.shape[:1])


@partial(jax.jit, static_argnums=(1, 2, 3))
def _run(arrays: tuple[Any, ...], layout: str | None, activation: Activation, backend: str | None) -> Array:
    """Flattens the leading dimensions and runs the op. `arrays` is `(x, x_up)` or `(x, w, w_up, b, b_up)`."""
    is_gemm, shape = len(arrays) > 2, arrays[0].shape
    matrix = math.prod(shape[:-1]), math.prod(shape[-1:])
    arrays = tuple(
        x if x is None or (is_gemm and i) else x.reshape(matrix) for i, x in enumerate(_match_varying_axes(arrays))
    )
    if backend != "xla":
        y = (_gate_up if is_gemm else _swiglu)(arrays, layout, activation, backend)
    elif is_gemm:
        (y,) = xla.gate_up(*arrays, layout=layout, activation=activation, keep=False)
    else:
        (y,) = xla.forward(*arrays, layout=layout, activation=activation)
    return y.reshape((*shape[:-1], y.shape[1]) if shape else ())


def _match_varying_axes(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """Marks all arrays as varying over the same `shard_map` axes, so that a replicated weight's gradient is summed."""

    def varying(x: Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying") if axes else x, arrays)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _swiglu(arrays: tuple[Any, ...], layout: str | None, activation: Activation, backend: str | None) -> Array:
    return call("forward", arrays, backend, for_gemm=False, layout=layout, activation=activation)[0]


def _swiglu_forward(primals: tuple[Any, ...], *options: Any) -> tuple[Array, Any]:
    arrays = tuple(p and p.value for p in primals)
    # Residuals may hold only arrays, so the tree's structure records which gradients are wanted: () if so, else None.
    return _swiglu(arrays, *options), (arrays, [() if p and p.perturbed else None for p in primals])


def _swiglu_backward(layout: str | None, activation: Activation, backend: str | None, saved: Any, dy: Array) -> Any:
    arrays, wanted = saved[0], tuple(mark is not None for mark in saved[1])
    options = {"layout": layout, "activation": activation, "wanted": (*wanted, False)}
    gradients = iter(call("backward", (dy, *arrays), backend, for_gemm=False, **options))
    return (tuple(next(gradients) if want else None for want in wanted),)


_swiglu.defvjp(_swiglu_forward, _swiglu_backward, symbolic_zeros=True)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gate_up(arrays: tuple[Any, ...], layout: str | None, activation: Activation, backend: str | None) -> Array:
    return call("gate_up", arrays, backend, for_gemm=True, layout=layout, activation=activation, keep=False)[0]


def _gate_up_forward(arrays: Any, layout: str | None, activation: Activation, backend: str | None) -> tuple[Array, Any]:
    y, *h = call("gate_up", arrays, backend, for_gemm=True, layout=layout, activation=activation, keep=True)
    return y, (arrays, h)


def _gate_up_backward(layout: str | None, activation: Activation, backend: str | None, saved: Any, dy: Array) -> Any:
    arrays, h = saved
    wanted = (True, True, False)  # Backward writes the gradients of gate and up, and does not recompute y.
    dh = call("backward", (dy, *h), backend, for_gemm=True, layout=None, activation=activation, wanted=wanted)
    # XLA runs dgrad and wgrad. It removes the forward GEMMs that `vjp` traces, and those of unused gradients.
    return (jax.vjp(partial(xla.project, layout=layout), *arrays)[1](tuple(dh)),)


_gate_up.defvjp(_gate_up_forward, _gate_up_backward)
