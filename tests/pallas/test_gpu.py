"""The Mosaic GPU kernels: lowered and interpreted anywhere, and run on a Hopper GPU."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from contract.harness import ACTIVATIONS, DTYPES, LAYOUTS, Op, elementwise_ops
from jax.experimental.pallas import mosaic_gpu as plgpu

from swiglu import Activation
from swiglu.kernels.pallas import gpu

from .bridge import function, lowered, step, to_jax, verify

hopper = pytest.mark.skipif(
    not getattr(jax.devices()[0], "compute_capability", "").startswith("9."), reason="needs JAX on a Hopper GPU"
)
# The shapes give whole tiles, a ragged edge on both sides, 8-byte vectors, and an odd width.
SHAPES = [(4, 1024), (19, 328), (5, 3420), (3, 1101)]
cover = pytest.mark.parametrize(
    ("op", "shape", "dtype", "activation"),
    [
        pytest.param(Op("swiglu", layout), shape, DTYPES[(i + j) % 3], ACTIVATIONS[name], id=f"{layout}-{shape}-{name}")
        for ((i, layout), (j, shape)), name in zip(
            itertools.product(enumerate(LAYOUTS), enumerate(SHAPES)), itertools.cycle(ACTIVATIONS)
        )
    ],
)


def arguments(op, tokens, width, dtype=torch.bfloat16):
    inputs = op.inputs((tokens,), width, dtype=dtype)
    return [to_jax(t) for t in (op.exact(*inputs), *inputs)]


@cover
def test_forward_and_backward_lower_to_a_kernel_each(op, shape, dtype, activation):
    text = lowered(step(function(op, activation=activation)), arguments(op, *shape, dtype), "cuda")
    assert text.count("@mosaic_gpu") == 2
    assert "tanh.approx" not in text
    assert "concatenate" not in text


@pytest.mark.skipif(not hasattr(plgpu, "force_gpu_interpret_mode"), reason="the GPU interpreter came with JAX 0.11")
@cover
def test_interpreted(op, shape, dtype, activation, monkeypatch):
    def shuffle(mask, *arrays, layout, result):  # The interpreter has no registers to shuffle.
        vectors = jnp.concatenate([x.reshape(-1, layout.to_mgpu().vec_size) for x in arrays], 1)
        return jnp.stack([vectors[:, i] for i in mask], 1).reshape(result.to_mgpu().shape)

    def run(dy, x, x_up=None):
        options = {"layout": op.layout, "activation": activation}
        with plgpu.force_gpu_interpret_mode():
            return gpu.forward(x, x_up, **options) + gpu.backward(
                dy, x, x_up, wanted=(True, not op.layout, False), **options
            )

    monkeypatch.setattr(gpu, "shuffle", shuffle)
    with jax.default_device(jax.devices("cpu")[0]):
        verify(op, op.inputs(shape[:1], shape[1], dtype=dtype), activation, run)


@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_approx_takes_the_instruction(name):
    op = Op("swiglu", "gate_up")
    f = function(op, activation=Activation(name, approx=True))
    assert lowered(step(f), arguments(op, 4, 1024), "cuda").count("tanh.approx.f32") == 2


@pytest.mark.parametrize(
    ("kind", "shape", "capability", "reason"),
    [
        ("swiglu", (3, 5), "9.0", "one whole tile"),
        ("swiglu", (2**19, 4096), "9.0", "32 bits"),
        ("swiglu", (8, 1024), "8.0", "for Hopper"),
        ("gate_up", (64, 1024), "9.0", "no fused GEMM"),
    ],
)
def test_where_no_kernel_applies_the_default_is_plain_jax_and_pallas_says_why(
    kind, shape, capability, reason, monkeypatch
):
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(compute_capability=capability)])
    op, x = Op(kind, None), jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    arrays = [x] * (2 if kind == "swiglu" else 3)
    text = lowered(jax.value_and_grad(lambda *arrays: function(op)(*arrays).sum()), arrays, "cuda")
    assert "custom_call" not in text
    assert "while" not in text  # The interpreter would have turned the grid into a while loop.
    with pytest.raises(RuntimeError, match=reason):
        lowered(function(op, backend="pallas"), arrays, "cuda")


@hopper
@cover
def test_on_the_gpu(op, shape, dtype, activation):
    verify(op, op.inputs(shape[:1], shape[1], dtype=dtype), activation, backend="pallas")


@hopper
@pytest.mark.parametrize("name", ["silu", "gpt_oss", "gelu_tanh"])
def test_every_gate_within_sixty_on_the_gpu(name):
    gate = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16).view(torch.bfloat16)
    gate = gate[gate.abs() <= 60]
    verify(Op("swiglu", None), [gate, 8 * torch.randn_like(gate)], ACTIVATIONS[name], backend="pallas")


@hopper
def test_approx_keeps_its_bound_and_one_gradient_can_be_had_alone():
    gate = np.linspace(-20, 20, 8192, dtype=np.float32)
    f = function(Op("swiglu", None), activation=Activation(approx=True), backend="pallas")
    y, d_gate = jax.jit(step(lambda gate: f(gate, jnp.ones_like(gate))))(jnp.ones_like(gate), gate)
    s = 1 / (1 + np.exp(-gate.astype(np.float64)))
    assert (abs(y - gate * s) <= 2**-12 * abs(gate) + 1e-5).all()
    assert (abs(d_gate - s * (1 + gate * (1 - s))) <= 2**-12 * (1 + 4 * abs(gate))).all()


@hopper
@elementwise_ops
def test_vmap_over_tokens_on_the_gpu(op):
    verify(op, op.inputs((300,), 64), run=jax.jit(step(jax.vmap(function(op, backend="pallas")))))
