"""Inline PTX: what is emitted, what is refused, and on a Hopper GPU what it computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from swiglu.kernels.pallas.gpu import PARAMS
from swiglu.kernels.pallas.ptx import approx_tanh, elementwise_asm

from .bridge import lowered
from .test_gpu import hopper

SIZE = 1024


def kernel(f, lanes=4):
    """Returns a kernel that runs `f(*arrays, layout=...)` on whole arrays in one CTA."""
    layout = plgpu.Layout.WG_STRIDED((SIZE,), vec_size=lanes)

    def body(*refs):
        refs[-1][...] = f(*(plgpu.layout_cast(ref[...], layout) for ref in refs[:-1]), layout=layout)

    return lambda *xs: plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((SIZE,), xs[0].dtype), compiler_params=PARAMS)(
        *xs
    )


forms = pytest.mark.parametrize(
    ("dtype", "lanes", "suffix", "bound"),  # The bounds are the PTX manual's, plus the result's rounding.
    [
        (jnp.float32, 4, "f32", 2**-11),
        (jnp.float16, 4, "f16x2", 2**-10),
        (jnp.float16, 1, "f16", 2**-10),
        (jnp.bfloat16, 8, "bf16x2", 2**-7),
        (jnp.bfloat16, 1, "bf16", 2**-7),
    ],
)


@forms
def test_each_type_gets_its_instruction(dtype, lanes, suffix, bound):
    assert f"tanh.approx.{suffix} $0" in lowered(kernel(approx_tanh, lanes), [np.zeros(SIZE, dtype)], "cuda")


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.float8_e4m3fn])
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match=f"float32, float16 or bfloat16, but x is {jnp.dtype(dtype)}"):
        lowered(kernel(approx_tanh), [np.zeros(SIZE, dtype)], "cuda")


@pytest.mark.parametrize(
    ("constraints", "dtypes", "pack", "lanes", "words"),
    [
        ("=h,h", [jnp.float32], 1, 4, "do not fit"),
        ("=r,r", [jnp.float16], 1, 4, "do not fit"),
        ("=f,f,f", [jnp.float32], 1, 4, "do not fit"),
        ("f,f", [jnp.float32], 1, 4, "do not fit"),
        ("=r,r", [jnp.float16], 2, 1, "does not divide"),
        ("=f,f,f", [jnp.float32, jnp.float16], 1, 4, "one floating-point dtype"),
    ],
)
def test_operands_that_do_not_fit_are_refused(constraints, dtypes, pack, lanes, words):
    f = kernel(lambda *xs, layout: elementwise_asm("", constraints, *xs, layout=layout, pack=pack), lanes)
    with pytest.raises((TypeError, ValueError), match=words):
        lowered(f, [np.zeros(SIZE, dtype) for dtype in dtypes], "cuda")


@hopper
@forms
def test_approx_tanh_on_the_gpu(dtype, lanes, suffix, bound):
    x = np.linspace(-6, 6, SIZE).astype(dtype)
    y = jax.jit(kernel(approx_tanh, lanes))(x)
    np.testing.assert_allclose(np.array(y, np.float64), np.tanh(x.astype(np.float64)), rtol=0, atol=bound)


@hopper
def test_operands_keep_their_order_on_the_gpu():
    a, b = np.arange(SIZE, dtype=np.float16), np.arange(SIZE, dtype=np.float16) % 7
    f = kernel(lambda *xs, layout: elementwise_asm("sub.f16x2 $0, $1, $2;", "=r,r,r", *xs, layout=layout, pack=2))
    np.testing.assert_array_equal(jax.jit(f)(a, b), a - b)
