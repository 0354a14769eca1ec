"""What the ops compute, and how exactly."""

import math

import pytest
import torch

import swiglu
from swiglu import Activation

from .harness import (
    DEVICE,
    GPT_OSS,
    SILU,
    Op,
    activations,
    all_ops,
    assert_within,
    backends,
    dtypes,
    elementwise_ops,
    every_pair,
    exact,
    frobenius,
    ops,
    pack,
    product_ops,
    randn,
    some_ops,
    step,
    ulp,
    verify,
)

half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def evaluate(op, gate, up, **options):
    """One gate and one up a row, passed through `op` unchanged by identity weights."""
    if op.kind == "swiglu":
        return step(lambda *args: op(*args, **options), pack(gate[:, None], up[:, None], op.layout))[0]
    eye = torch.eye(2, dtype=gate.dtype, device=DEVICE)
    weights = [w.T for w in pack(eye[:, :1], eye[:, 1:], op.layout)] + ([] if op.kind == "gate_up" else [eye[:1, :1]])
    return step(lambda x: op(x, *weights, **options), [torch.stack((gate, up), 1)])[0]


@backends
@every_pair(elementwise_ops, dtypes, activations)
def test_elementwise_results_are_rounded_once(backend, op, dtype, activation):
    verify(op, op.inputs((6,), 320, dtype=dtype), activation=activation, backend=backend)


@every_pair(backends, half_dtypes, activations)
def test_every_gate_within_sixty(backend, dtype, activation):
    gate = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)
    gate = gate[gate.abs() <= 60]
    if backend == "pallas":  # XLA takes these gates as zero, which changes ReLU's slope
        gate = gate.masked_fill(gate.float().abs() < 2**-126, 0)
    verify(Op("swiglu", None), [gate, randn(len(gate), dtype=dtype, scale=8)], activation=activation, backend=backend)


@backends
@pytest.mark.parametrize(
    ("layout", "expected"),
    # silu(1) = 0.7310586, silu(2) = 1.7615942, silu(3) = 2.8577224, silu(4) = 3.9280552
    [("gate_up", [2.1931757, 7.0463766]), ("up_gate", [2.8577224, 7.8561103]), ("interleaved", [1.4621172, 11.430890])],
)
def test_layouts_against_paper(backend, layout, expected):
    row, options = tensor([1, 2, 3, 4]), {"layout": layout, "backend": backend}
    torch.testing.assert_close(swiglu.swiglu_packed(row, **options), tensor(expected))
    torch.testing.assert_close(swiglu.gate_up_packed(tensor([1]), row[:, None], **options), tensor(expected))
    for recompute in (False, True):
        out = swiglu.mlp_packed(tensor([1]), row[:, None], tensor([[1, 0], [0, 1]]), recompute=recompute, **options)
        torch.testing.assert_close(out, tensor(expected))


@backends
@some_ops
def test_known_answers(backend, op):
    y = evaluate(op, tensor([1, 10, -10]), tensor([2, -10, 10]), activation="gpt_oss", backend=backend)[0]
    torch.testing.assert_close(y[:, 0], tensor([2.5373873, -41.999719, -3.246369e-6]), rtol=5e-6, atol=0)
    y = evaluate(op, tensor([20]), tensor([20]), activation=Activation(limit=10), backend=backend)[0]
    assert y.item() == pytest.approx(99.995460)


@backends
@elementwise_ops
def test_a_value_at_the_limit_passes_its_gradient(backend, op):
    inputs = pack(tensor([7, 7.5, 1, 1, 1, 1]), tensor([1, 1, 7, -7, 7.5, -7.5]), op.layout)
    gradients = verify(op, inputs, activation=GPT_OSS, backend=backend)[1:]
    passed = pack(tensor([1, 0, 1, 1, 1, 1]), tensor([1, 1, 1, 1, 0, 0]), op.layout)
    assert all(torch.equal(g != 0, p != 0) for g, p in zip(gradients, passed, strict=True))


@backends
@some_ops
def test_gelu_tanh_does_not_overflow(backend, op):
    gate = tensor([12, 40, 100, -100])
    y, *gradients = evaluate(op, gate, torch.ones_like(gate), activation="gelu_tanh", backend=backend)
    torch.testing.assert_close(y[:, 0], tensor([12, 40, 100, 0]))
    assert all(g.isfinite().all() for g in gradients)


@every_pair(backends, ops("swiglu", "gate_up", layouts=(None, "interleaved")), activations)
def test_nan_comes_out_and_large_inputs_make_none(backend, op, activation):
    gate, up = tensor([math.nan, 1, 2], torch.bfloat16), tensor([1, math.nan, 3], torch.bfloat16)
    y, *gradients = evaluate(op, gate, up, activation=activation, backend=backend)
    assert y[:, 0].isnan().tolist() == [True, True, False]
    assert gradients[0][:, 0].isnan().tolist() == [True, True, False]
    values = tensor([sign * 10.0**power for sign in (1, -1) for power in range(0, 13, 2)], torch.bfloat16)
    gate, up = torch.cartesian_prod(values, values).T
    assert all(t.isfinite().all() for t in evaluate(op, gate, up, activation=activation, backend=backend))


@backends
@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_approximate_sigmoid_keeps_its_bound(backend, name):
    gate = torch.linspace(-20, 20, 8192, device=DEVICE)
    inputs, activation = [gate, torch.ones_like(gate)], Activation(name, approx=True)
    got, dy = step(lambda *args: swiglu.swiglu(*args, activation=activation, backend=backend), inputs, inputs[1])
    want, _ = step(lambda *args: exact(*args, activation), [t.double() for t in inputs], dy)
    # tanh.approx is promised to a relative 2⁻¹¹, which is 2⁻¹² in σ.
    assert_within(got[0], want[0], 2**-12 * gate.abs() + ulp(want[0], torch.float32), "y")
    assert_within(got[1], want[1], 2**-12 * (1 + 4 * gate.abs()), "the gate's gradient")


@every_pair(backends, product_ops, half_dtypes, pytest.mark.parametrize("tokens", [7, 150]))
def test_products_are_as_accurate_as_eager(backend, op, dtype, tokens):
    verify(op, op.inputs((tokens,), 264, 200, dtype), backend=backend, floor=0)


@backends
@ops("gate_up", "mlp", "recompute", layouts=(None,))
@activations
def test_products_take_every_activation(backend, op, activation):
    verify(op, op.inputs((40,), 72, 64, bias=False), activation=activation, backend=backend)


@backends
@product_ops
def test_float32_products_are_exact_unless_tf32_is_on(backend, op):
    verify(op, op.inputs((20,), 72, 64, torch.float32), backend=backend)


@pytest.mark.gpu
@backends
def test_float32_products_follow_the_tf32_setting(backend, monkeypatch):
    op = Op("gate_up", None)
    inputs = op.inputs((256,), 512, 512, torch.float32)
    want = op.exact(*(t.double() for t in inputs))
    for precision, low, high in (("tf32", 1e-5, 3e-3), ("ieee", 0, 2e-6)):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        assert low < frobenius(op(*inputs, backend=backend), want) < high


@backends
@ops("gate_up", "mlp", "recompute", layouts=(None,))
def test_either_bias_alone(backend, op):
    *rest, b_gate, b_up = op.inputs((20,))[: 5 if op.kind == "gate_up" else 6]
    for name, biases in (("b_gate", [b_gate, 0 * b_up]), ("b_up", [0 * b_gate, b_up])):
        given = {name: b_gate if name == "b_gate" else b_up}
        torch.testing.assert_close(op(*rest, **given, backend=backend), op(*rest, *biases, backend=backend))


@all_ops
def test_float64_passes_gradcheck(op):
    inputs = [t.requires_grad_() for t in op.inputs((2,), 3, 2, torch.float64)]
    for activation in (SILU, Activation("gelu_tanh", limit=1.0, up_offset=0.5)):
        assert torch.autograd.gradcheck(lambda *args, a=activation: op(*args, activation=a), inputs)


@activations
def test_the_reference_is_the_definition(activation):
    inputs = [tensor([7, -7, 1.5, 0, *torch.randn(50).mul(4).tolist()], torch.float64) for _ in range(2)]
    got, dy = step(lambda *args: swiglu.reference.swiglu(*args, activation=activation), inputs)
    torch.testing.assert_close(got, step(lambda *args: exact(*args, activation), inputs, dy)[0])


@ops("swiglu", "mlp", layouts=(None,))
@pytest.mark.parametrize("fault", ["zeros", "one percent", "rounded twice", "gradient"])
def test_the_bounds_catch_planted_faults(op, fault):
    def faulty(*inputs):
        y = op(*inputs)
        if fault == "rounded twice":
            return y.to(torch.float8_e4m3fn).to(y.dtype) if op.kind == "mlp" else op.exact(*inputs)
        return {"zeros": 0 * y, "one percent": 1.01 * y, "gradient": y.detach() + 1.02 * (y - y.detach())}[fault]

    with pytest.raises((AssertionError, pytest.fail.Exception)):
        verify(op, op.inputs((64,), 256), function=faulty)
