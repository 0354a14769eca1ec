"""What a GPU computes, for each thing that the stock interpreter gets wrong. With a GPU, these run on it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.cuda import libdevice as cuda_libdevice  # noqa: E402
from triton.language.extra.libdevice import log1p  # noqa: E402

from swiglu.kernels.triton.interpreter import correct  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"
BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True)
def corrected():
    correct()
    torch.manual_seed(0)


@triton.jit
def _map(x_ptr, y_ptr, out_ptr, n, F: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, F(tl.load(x_ptr + i, i < n), tl.load(y_ptr + i, i < n)), i < n)


@triton.jit
def _first(x, y):
    return x


def apply(function, x, y=None, dtype=None):
    out = torch.empty(len(x), dtype=dtype or x.dtype, device=DEVICE)
    block = min(4096, triton.next_power_of_2(len(x)))
    _map[(triton.cdiv(len(x), block),)](x.to(DEVICE), (x if y is None else y).to(DEVICE), out, len(x), function, block)
    return out.cpu()


def same(got, expected):
    torch.testing.assert_close(got.cpu().double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def every(dtype):
    bits = torch.arange(2 ** (8 * dtype.itemsize), dtype=torch.int32)
    return bits.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def needs(dtype):
    if dtype in (E4M3, E5M2) and DEVICE == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no FP8 conversions")


def test_float32_rounds_to_the_nearest_even_bfloat16():
    upper = every(BF16).float().view(torch.int32)
    x = torch.cat([upper + lower for lower in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(torch.float32)
    same(apply(_first, x, dtype=BF16), x.to(BF16))


@pytest.mark.parametrize("source", [torch.float16, torch.int8, torch.uint8, torch.int16])
def test_small_types_round_to_bfloat16(source):
    same(apply(_first, every(source), dtype=BF16), every(source).to(BF16))


@pytest.mark.skipif(DEVICE == "cuda", reason="some GPUs convert these through float32")
def test_wide_types_are_rounded_once():
    for x, expected in [
        (torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64), 1 + 2**-7),
        (torch.tensor([2**30 + 2**22 + 1], dtype=torch.int32), 2.0**30 + 2**23),
        (torch.tensor([2**62 + 2**54 + 1]), 2.0**62 + 2**55),
    ]:
        assert apply(_first, x, dtype=BF16).item() == expected


@pytest.mark.parametrize("source", [BF16, E4M3, E5M2])
@pytest.mark.parametrize("target", [torch.float32, torch.float16])
def test_every_code_is_read_rightly(source, target):
    needs(source)
    same(apply(_first, every(source), dtype=target), every(source).float().to(target))


@pytest.mark.parametrize("source", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize("target", [E4M3, E5M2])
def test_fp8_rounds_to_nearest_even_and_saturates(source, target):
    needs(target)
    x, largest = every(torch.float16).to(source), torch.finfo(target).max
    same(apply(_first, x, dtype=target).float(), x.float().clamp(-largest, largest).to(target).float())


@triton.jit
def _toward_zero(x, y):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


def test_rounding_toward_zero_drops_the_low_bits():
    x = torch.cat([torch.randn(100), torch.tensor([INF, 3.4e38])])
    same(apply(_toward_zero, x), (x.view(torch.int32) >> 16 << 16).view(torch.float32))


@triton.jit
def _add(x, y):
    return x + y


@triton.jit
def _scale(x, y):
    return x * 1.5


@triton.jit
def _choose(x, y):
    return tl.where((x < y) & (x != 0.5), -x, tl.abs(y))


@triton.jit
def _constants(x, y):
    return tl.full(x.shape, 0.1, tl.bfloat16) + tl.zeros_like(x)


@triton.jit
def _fused(x, y):
    return tl.fma(x, y, x)


@triton.jit
def _truncate(x, y):
    return x.to(tl.int32)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (_add, lambda x, y: x + y),
        (_scale, lambda x, y: x * 1.5),
        (_choose, lambda x, y: torch.where((x < y) & (x != 0.5), -x, y.abs())),
        (_constants, lambda x, y: torch.full_like(x, 0.1)),
        (_fused, lambda x, y: (x.double() * y.double() + x.double()).to(BF16)),
        (_truncate, lambda x, y: x.trunc()),
    ],
)
def test_bfloat16_arithmetic(function, expected):
    x, y = (3 * torch.randn(2, 256)).to(BF16)
    same(apply(function, x, y), expected(x, y))


@triton.jit
def _sum(x, y):
    return tl.sum(x) + tl.zeros_like(x)


@triton.jit
def _running_sum(x, y):
    return tl.cumsum(x, 0)


@triton.jit
def _max(x, y):
    return tl.max(x) + tl.zeros_like(x)


@triton.jit
def _own_reduction(x, y):
    return tl.reduce(x, 0, _add) + tl.zeros_like(x)


def test_bfloat16_reductions():
    x = torch.tensor([1.5, -2, 4, -0.25], dtype=BF16)
    assert apply(_sum, x)[0] == apply(_own_reduction, x)[0] == 3.25
    assert apply(_running_sum, x).tolist() == [1.5, -0.5, 3.5, 3.25]
    assert apply(_max, x)[0] == 4
    assert apply(_max, x * NAN).isnan().all()


@triton.jit
def _extremes(x, y):
    smallest, place = tl.min(x, 0, return_indices=True)
    i = tl.arange(0, 4)
    return tl.where(i == 0, tl.argmax(x, 0), tl.where(i == 1, place, smallest.to(tl.float32)))


def test_bfloat16_argmax_and_argmin_compare_numbers_and_not_bits():
    assert apply(_extremes, torch.tensor([1.5, -2, 0.25, -3], dtype=BF16)).tolist() == [0, 3, -3, -3]


@triton.jit
def _add_booleans(x, y):
    return (x > 0) + (y > 0)


@triton.jit
def _subtract_booleans(x, y):
    return (x > 0) - (y > 0)


@pytest.mark.parametrize("function", [_add_booleans, _subtract_booleans])
def test_booleans_wrap_around(function):
    assert apply(function, torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1])).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (torch.float32, torch.int32, [-2, 2**31 - 1, 2**31 - 1, -(2**31), 0]),
        (BF16, torch.int16, [-2, 2**15 - 1, 2**15 - 1, -(2**15), 0]),
        (torch.float32, torch.int8, [-2, -1, -1, 0, 0]),
        (torch.float32, torch.uint32, [0, 3 * 10**9, 2**32 - 1, 0, 0]),
        (torch.float32, torch.int64, [-2, 3 * 10**9, 2**63 - 1, -(2**63), -(2**63)]),
        (torch.float64, torch.int32, [-2, 2**31 - 1, 2**31 - 1, -(2**31), -(2**31)]),
    ],
)
def test_a_float_saturates_when_it_becomes_an_integer(source, target, expected):
    assert apply(_first, torch.tensor([-2.75, 3e9, INF, -INF, NAN], dtype=source), dtype=target).tolist() == expected


@triton.jit
def _call_libdevice(x_ptr, out_ptr, NAME: tl.constexpr, ARITY: tl.constexpr):
    i = tl.arange(0, 8)
    x = tl.load(x_ptr + i)
    if ARITY == 1:
        tl.store(out_ptr + i, getattr(cuda_libdevice, NAME)(x))
    else:
        tl.store(out_ptr + i, getattr(cuda_libdevice, NAME)(x, tl.load(x_ptr + 6)))


UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
LIBDEVICE = {name: getattr(torch, name) for name in f"{UNARY} erf erfc abs floor ceil trunc isnan isinf".split()} | {
    "rint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor() * x.sign(),
    "normcdf": torch.special.ndtr,
    "rcp_rn": torch.reciprocal,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(dtype):
    x = torch.tensor([-INF, -2.5, -0.25, 1e-6, 0.5, 1.5, 3, NAN], dtype=dtype)
    binary = {"pow": torch.pow, "atan2": torch.atan2, "fmod": torch.fmod, "div_rn": torch.div}
    for name, function in (LIBDEVICE | binary).items():
        out, args = torch.empty_like(x, device=DEVICE), (x, x[6]) if name in binary else (x,)
        _call_libdevice[(1,)](x.to(DEVICE), out, name, len(args))
        torch.testing.assert_close(out.cpu(), function(*args).to(dtype), equal_nan=True, msg=name)


@triton.jit
def _softplus(x, y):
    return log1p(libdevice.exp(x)) + libdevice.fast_expf(y)


def test_libdevice_runs_however_it_is_imported():
    x = torch.randn(8)
    torch.testing.assert_close(apply(_softplus, x), torch.nn.functional.softplus(x) + x.exp())


@pytest.mark.skipif(DEVICE == "cuda", reason="these are the interpreter's messages")
def test_libdevice_says_what_it_cannot_do():
    with pytest.raises(Exception, match=r"libdevice.exp does not take \(bf16\)"):
        apply(_softplus, torch.ones(8, dtype=BF16))
    with pytest.raises(Exception, match="__nv_j0f does not run in the interpreter"):
        _call_libdevice[(1,)](torch.ones(8), torch.ones(8), "j0", 1)


@triton.jit
def _clamps(x, y):
    return tl.minimum(x, 1.0) + tl.maximum(x, 2.0) + tl.clamp(x, 4.0, 8.0)


@triton.jit
def _clamp_keeping_nan(x, y):
    return tl.clamp(x, -1.0, 1.0, propagate_nan=tl.PropagateNan.ALL)


def test_clamps_swallow_nan_unless_asked():
    assert apply(_clamps, torch.tensor([NAN])).item() == 7
    assert apply(_clamp_keeping_nan, torch.tensor([NAN])).isnan().all()


@triton.jit
def _dot(a_ptr, b_ptr, out_ptr, PRECISION: tl.constexpr):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out_ptr + i, tl.dot(tl.load(a_ptr + i), tl.load(b_ptr + i), input_precision=PRECISION))


@pytest.mark.parametrize("dtype", [BF16, torch.float16, E4M3, E5M2])
def test_dot(dtype):
    needs(dtype)
    a, b = (torch.randint(-4, 5, (2, 32, 32), device=DEVICE) / 2).to(dtype)
    out = torch.empty(32, 32, device=DEVICE)
    _dot[(1,)](a, b, out, None)
    same(out, a.cpu().double() @ b.cpu().double())


@pytest.mark.parametrize(("precision", "expected"), [(None, 1), ("ieee", 1 + 2**-12)])
def test_float32_dot_is_tf32_by_default(precision, expected):
    out = torch.empty(32, 32, device=DEVICE)
    _dot[(1,)](torch.full_like(out, 1 + 2**-12), torch.eye(32, device=DEVICE), out, precision)
    assert (out == expected).all()


@triton.jit
def _add_atomically(out_ptr, x_ptr):
    i = tl.arange(0, 4)
    tl.atomic_add(out_ptr + i // 2, tl.load(x_ptr + i), i < 3)


def test_bfloat16_atomic_add():
    out = torch.ones(2, dtype=BF16, device=DEVICE)
    _add_atomically[(2,)](out, torch.tensor([0.5, 2, -3, 9], dtype=BF16, device=DEVICE))
    assert out.tolist() == [6, -5]


@triton.jit
def _count(out_ptr, n):
    total = 0
    for i in range(tl.program_id(0), n):
        total += i
    tl.store(out_ptr, total)


def test_a_loop_bound_may_be_an_argument():
    out = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    _count[lambda arguments: [arguments["n"] // 5]](out, 5, num_warps=1)
    assert out.item() == 10


@triton.jit
def _loops(out_ptr, n):
    for i in range(n):
        tl.store(out_ptr, i * 2**30)
        tl.store(out_ptr + 1, i.to(tl.int64) * 2**30)
    for j in tl.range(1, n.to(tl.int64), step=1, num_stages=1):
        tl.store(out_ptr + 2, j * 2**30)


def test_a_loop_variable_is_as_wide_as_its_bounds():
    out = torch.zeros(3, dtype=torch.int64, device=DEVICE)
    _loops[(1,)](out, 3)
    assert out.tolist() == [-(2**31), 2**31, 2**31]


@triton.jit
def _scalars(out_ptr, x_ptr, scale, flag, large, declared: tl.int64, plain):
    tl.store(out_ptr, tl.load(x_ptr) * scale)
    tl.store(out_ptr + 1, tl.where(flag, large * large, 0))
    tl.store(out_ptr + 2, declared * 4)
    tl.store(out_ptr + 3, plain * 2)


def test_scalar_arguments_have_the_types_of_a_gpu():
    out = torch.zeros(4, dtype=torch.float64, device=DEVICE)
    _scalars[(1,)](out, torch.ones(1, dtype=BF16, device=DEVICE), 1 + 2**-20, True, 2**31, 2**30, 2**30)
    assert out.tolist() == [1 + 2**-20, 2**62, 2**32, -(2**31)]


@triton.jit
def _overflow(x, y):
    return tl.sigmoid(x) + tl.exp(-x) * 0.0


def test_overflow_is_silent_and_numpy_is_left_alone():
    settings = np.geterr()
    same(apply(_overflow, torch.tensor([-1e4, 1e4])), torch.tensor([NAN, 1]))
    assert np.geterr() == settings


@triton.jit
def _show(x, y):
    print(x)
    return x


@pytest.mark.skipif(DEVICE == "cuda", reason="Python's print is the interpreter's")
def test_print_shows_numbers_and_not_bits(capsys):
    apply(_show, torch.tensor([1.5, -2], dtype=BF16))
    assert capsys.readouterr().out == "[ 1.5 -2. ]\n"


def test_correcting_twice_changes_nothing():
    before = dict(vars(triton.runtime.interpreter.InterpreterBuilder))
    correct()
    assert dict(vars(triton.runtime.interpreter.InterpreterBuilder)) == before


def test_an_old_triton_is_told_which_version_is_needed():
    script = "import triton; triton.__version__ = '3.4.0'; import swiglu.kernels.triton.interpreter"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: swiglu needs Triton 3.5 or newer, and this is 3.4.0." in done.stderr
