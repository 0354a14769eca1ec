"""An oracle for narrow types that searches their values, and so relies on no cast into them."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LAYOUTS = ("gate_up", "up_gate", "interleaved")

if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
    pytest.skip("this GPU has no FP8", allow_module_level=True)

# On a Hopper with CuTe DSL, None is a case of its own: it takes that kernel for the usual GEMM.
backends = pytest.mark.parametrize("backend", ["torch", "triton", *([None] if DEVICE == "cuda" else [])])
layouts = pytest.mark.parametrize("layout", LAYOUTS)
narrow_dtypes = pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float16], ids=["e4m3", "e5m2", "float16"])


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def bits(t):
    return t.view(torch.uint8 if t.element_size() == 1 else torch.int16).int() & 0xFFFF


def ladder(dtype):
    """The finite values from zero up, in the order of their codes, then the next that there would be."""
    codes = torch.arange(2 ** (8 * dtype.itemsize - 1), device=DEVICE)
    values = codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype).double()
    values = values[values.isfinite()]
    return torch.cat((values, 2 * values[-1:] - values[-2:-1]))


def rounded(x, dtype, saturate=True):
    """`x` rounded to nearest even in `dtype`, as float64."""
    values, size = ladder(dtype), x.double().abs()
    above = torch.searchsorted(values, size.nan_to_num(0).contiguous()).clamp(1, len(values) - 1)
    middle = (values[above] + values[above - 1]) / 2
    code = torch.where((size < middle) | ((size == middle) & (above % 2 == 1)), above - 1, above)
    overflow = values[-2] if saturate else torch.nan if dtype == E4M3 else torch.inf
    result = torch.where(code == len(values) - 1, overflow, values[code]).copysign(x.double())
    return torch.where(x.isnan(), torch.nan, result)


def assert_quantised(result, y, error=2**-18):
    """Each element is the rounding of a value within a relative `error` of y, and the actual scale is y's."""
    data, scale = result.output
    slack = error * (y.abs() + y.abs().mean())
    low, high = (rounded((y + sign * slack) / scale.double(), data.dtype) for sign in (-1, 1))
    assert data.shape == y.shape
    assert ((low <= data.double()) & (data.double() <= high)).all()
    want = y.abs().max().item() / torch.finfo(data.dtype).max + 1e-30
    assert result.actual_scale.item() == pytest.approx(want, rel=2 * error, abs=0)


def wrapped_sum(t):
    return (bits(t).sum().item() + 2**31) % 2**32 - 2**31
