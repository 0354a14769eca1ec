"""The public functions of `swiglu.jax`, on the CPU."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from contract.harness import ACTIVATIONS, DTYPES, LAYOUTS, Op, ops
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import swiglu.jax

from .bridge import function, lowered, step, to_jax, verify

all_ops, some_ops = ops("swiglu", "gate_up"), ops("swiglu", "gate_up", layouts=(None, "interleaved"))
backends = pytest.mark.parametrize("backend", ["pallas", "xla"])


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def arguments(op, leading, **sizes):
    """Returns dy and then the inputs, in float32."""
    inputs = op.inputs(leading, dtype=torch.float32, **sizes)
    return [to_jax(t) for t in (torch.randn_like(op.exact(*inputs)), *inputs)]


def assert_close(got, want):
    jax.tree.map(lambda g, w: np.testing.assert_allclose(g, w, rtol=1e-4, atol=1e-4), got, want)


@backends
@pytest.mark.parametrize("kind", ["swiglu", "gate_up"])
@pytest.mark.parametrize(("i", "name"), list(enumerate(ACTIVATIONS)))
def test_every_activation_layout_and_dtype(backend, kind, i, name):
    op, leading = Op(kind, LAYOUTS[i % 4]), [(2, 19), (37,)][i % 2]
    verify(op, op.inputs(leading, 77, 35, DTYPES[i % 3], bias=i != 4), ACTIVATIONS[name], backend=backend)


@ops("swiglu", "gate_up", layouts=(None, "up_gate"))
def test_several_real_blocks_on_every_axis(op):
    verify(op, op.inputs((1030,), 2100 if op.kind == "swiglu" else 520, 600), backend="pallas")


@some_ops
@pytest.mark.parametrize(("leading", "width", "hidden"), [((), 8, 8), ((2, 0), 8, 8), ((3,), 0, 8), ((3,), 8, 0)])
def test_no_leading_dimensions_and_empty_ones(op, leading, width, hidden):
    verify(op, op.inputs(leading, width, hidden), backend="pallas")


def test_scalars_numpy_arrays_and_calls_outside_jit():
    assert swiglu.jax.swiglu(jnp.array(1.0), jnp.array(2.0)).item() == pytest.approx(1.4621172)
    assert_close(swiglu.jax.swiglu_packed(np.arange(1.0, 5), layout="interleaved"), np.array([1.4621172, 11.430890]))
    with jax.disable_jit():
        assert jax.grad(swiglu.jax.swiglu, 1)(jnp.array(1.0), jnp.array(2.0)).item() == pytest.approx(0.7310586)


@backends
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nan_comes_out_and_large_inputs_make_none(backend, name):
    values = [sign * 10.0**power for sign in (1, -1) for power in range(0, 13, 2)]
    gate, up = jnp.array([(np.nan, 1), (1, np.nan), *itertools.product(values, values)], jnp.bfloat16).T
    f = function(Op("swiglu", None), activation=ACTIVATIONS[name], backend=backend)
    y, d_gate, d_up = step(f)(jnp.ones_like(gate), gate, up)
    assert jnp.isnan(y[:2]).all() and jnp.isnan(d_gate[:2]).all()
    assert all(jnp.isfinite(t[2:]).all() for t in (y, d_gate, d_up))


@some_ops
@pytest.mark.parametrize("batched", [0, -1])
def test_vmap_and_per_example_gradients(op, batched):
    dy, *arrays = arguments(op, (4,))
    axes = [None] * len(arrays)
    axes[batched], arrays[batched] = 1, jnp.stack([arrays[batched], -arrays[batched], arrays[batched] / 2], 1)

    def transformed(f):
        return jax.vmap(step(f), [None, *axes])(dy, *arrays), step(jax.vmap(f, axes))(jnp.stack([dy] * 3), *arrays)

    assert_close(transformed(function(op, backend="pallas")), transformed(function(op, backend="xla")))


def test_vmap_over_tokens_is_one_call_on_all_of_them():
    x = jax.ShapeDtypeStruct((3, 100, 256), jnp.bfloat16)
    text = lowered(jax.vmap(jax.vmap(swiglu.jax.swiglu)), [x, x], "tpu")
    (line,) = (line for line in text.splitlines() if "@tpu_custom_call" in line)
    assert line.split("-> ")[-1].startswith("tensor<300x256xbf16>")


@some_ops
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_over_tokens_and_width(op, axis_type):
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("data", "model"), (axis_type,) * 2)
    arrays, by_both = arguments(op, (6,)), P("data", "model")
    specs = [by_both] * len(arrays)
    if op.kind == "gate_up":  # x and the weights are each replicated along one axis, so their gradients are sums.
        specs[1:] = [P("data", None), *(P("model", *[None] * (x.ndim - 1)) for x in arrays[2:])]
    f = jax.shard_map(function(op, backend="pallas"), mesh=mesh, in_specs=tuple(specs[1:]), out_specs=by_both)
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]
    assert_close(jax.jit(step(f))(*placed), step(function(op, backend="xla"))(*arrays))
    assert jax.export.export(jax.jit(step(f)), platforms=["tpu"])(*placed).mlir_module().count("@tpu_custom_call") == 2


@all_ops
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_outside_shard_map_get_plain_jax(op, axis_type):
    mesh, arrays = Mesh(np.array(jax.devices("cpu")), ("data",), (axis_type,)), arguments(op, (8,))
    per_token = len(arrays) if op.kind == "swiglu" else 2
    placed = [jax.device_put(x, NamedSharding(mesh, P("data") if i < per_token else P())) for i, x in enumerate(arrays)]
    with jax.set_mesh(mesh):
        got = jax.jit(step(function(op)))(*placed)
        with pytest.raises(RuntimeError, match="shard_map"):
            function(op, backend="pallas")(*placed[1:])
    assert got[0].sharding.spec[0] == "data"
    assert_close(got, step(function(op, backend="xla"))(*arrays))


def test_the_gpu_kernels_lower_under_shard_map():
    mesh, x = Mesh(np.array(jax.devices("cpu")), ("data",)), jnp.ones((8, 1024))
    f = jax.shard_map(swiglu.jax.swiglu, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert lowered(step(f), [x, x, x], "cuda").count("@mosaic_gpu") == 2


def test_one_export_serves_cpu_and_tpu():
    _, gate, up = arguments(Op("swiglu", None), (5,))
    exported = jax.export.export(jax.jit(swiglu.jax.swiglu), platforms=["cpu", "tpu"])(gate, up)
    assert "@tpu_custom_call" in exported.mlir_module()
    assert_close(exported.call(gate, up), jax.nn.silu(gate) * up)


@some_ops
def test_each_gradient_alone_and_under_checkpoint(op):
    dy, *arrays = arguments(op, (5,))
    want = step(function(op, backend="xla"))(dy, *arrays)[1:]
    for i in range(len(arrays))[:2]:
        assert_close(jax.grad(lambda *a: (jax.checkpoint(function(op))(*a) * dy).sum(), i)(*arrays), want[i])


def test_an_unwanted_gradient_is_not_written():
    x = jax.ShapeDtypeStruct((8, 128), jnp.float32)
    text = lowered(jax.grad(lambda gate, up: swiglu.jax.swiglu(gate, up).sum()), [x, x], "tpu")
    (line,) = (line for line in text.splitlines() if "@tpu_custom_call" in line)
    assert line.split("-> ")[-1].count("tensor") == 1


def test_higher_orders_are_right_in_plain_jax_and_raise_in_the_kernels():
    def second(f):
        return jax.grad(jax.grad(lambda g: f(g, 2 * g)))(jnp.array(0.7))

    assert_close(second(function(Op("swiglu", None), backend="xla")), second(lambda g, u: jax.nn.silu(g) * u))
    with pytest.raises(RuntimeError, match="second-order"):
        second(swiglu.jax.swiglu)


def test_float64_is_plain_jax():
    with jax.enable_x64():
        x = jnp.linspace(-3, 3, 8, dtype=jnp.float64)
        np.testing.assert_allclose(swiglu.jax.swiglu(x, x), jax.nn.silu(x) * x, rtol=1e-14)
        with pytest.raises(RuntimeError, match="compute in float32"):
            swiglu.jax.swiglu(x, x, backend="pallas")
        for platform, target in (("tpu", "@tpu_custom_call"), ("cuda", "@mosaic_gpu")):
            assert target in lowered(swiglu.jax.swiglu, [jnp.ones((8, 1024), jnp.float32)] * 2, platform)


@all_ops
def test_each_mismatch_is_named(op):
    _, *arrays = arguments(op, (5,))
    for i, x in list(enumerate(arrays))[1:]:
        for bad, error, words in (
            (x.astype(jnp.float16), TypeError, "float32.*float16"),
            (x[..., 2:], ValueError, r"has shape \(.*has shape \("),
            (x[None], ValueError, r"has shape \(.*has shape \(1, "),
            (torch.ones(x.shape), TypeError, "must be a jax.Array, but is a Tensor"),
        ):
            with pytest.raises(error, match=words):
                function(op)(*arrays[:i], bad, *arrays[i + 1 :])
    with pytest.raises(TypeError, match="int32, but must be one of"):
        function(op)(*(x.astype(jnp.int32) for x in arrays))
    with pytest.raises(ValueError, match=r"unknown backend 'triton'.*xla"):
        function(op, backend="triton")(*arrays)
    with pytest.raises(ValueError, match="unknown activation"):
        function(op, activation="swish")(*arrays)


def test_packed_arrays_need_a_layout_and_an_even_size():
    with pytest.raises(ValueError, match="unknown layout"):
        swiglu.jax.swiglu_packed(jnp.ones(4), layout=None)
    with pytest.raises(ValueError, match="must be even"):
        swiglu.jax.swiglu_packed(jnp.ones(5), layout="gate_up")
    with pytest.raises(ValueError, match="must be even"):
        swiglu.jax.gate_up_packed(jnp.ones(4), jnp.ones((5, 4)), layout="gate_up")
