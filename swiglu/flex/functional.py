"""The FP8 functions. Each allocates the outputs, and calls one op, or two if it has to measure a scale first."""

import math
from typing import Any

import torch
from torch import Tensor

from swiglu.activation import Activation, resolve
from swiglu.flex.tensor import FlexResult
from swiglu.formats import FP8, TINY, FlexTensor, check_scale
from swiglu.layout import Layout
from swiglu.layout import check as check_layout
from swiglu.ops import checks, gate_up_quantized
from swiglu.ops import quantize as ops
from swiglu.ops.gate_up_quantized import GateUpQuantized
from swiglu.ops.quantize import OUTPUT_DTYPES, Quantize, QuantizeRows, SwigluQuantized


def quantize(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    scale: Tensor | float | None = None,
    per_row: bool = False,
    backend: str | None = None,
) -> FlexTensor:
    """`x / scale`, rounded to nearest even into `dtype`. Values too large for it saturate, and NaN stays NaN.

    Args:
        x: A tensor that is not yet quantised, of any shape.
        dtype: float8_e4m3fn, float8_e5m2 or float16; or bfloat16, which needs a given scale.
        scale: A positive number, or a float32 tensor on the device of `x`. None measures the scale that just fits the
            finite values.
        per_row: One scale for each row, of shape `[..., 1]`.
        backend: The backend whose kernels run, or None to have it chosen.
    """
    checks.tensor("x", x, checks.UNQUANTISED)
    checks.flag("per_row", per_row)
    _check_dtype(dtype)
    if x.ndim == 0:
        data, scale = quantize(x[None], dtype, scale=scale, backend=backend)
        return FlexTensor(data[0], scale)
    if dtype == torch.bfloat16 and scale is None:
        raise TypeError("bfloat16 has float32's range, so there is no scale to measure: use x.bfloat16()")
    if scale is None and per_row:
        return ops.per_token(x, dtype, backend, finite_only=True)
    out = x.new_empty(x.shape, dtype=dtype)
    if scale is not None:
        scale = _as_tensor("scale", scale, x)
        check_scale("scale", scale, x, per_row)
    else:
        Quantize.apply(ops.Operands(x, actual_scale=(scale := _least_scale(x))), ops.Options(backend, dtype))
    if scale.numel() == 1:
        Quantize.apply(ops.Operands(x, scale, out=out), ops.Options(backend, dtype))
    else:
        QuantizeRows.apply(ops.RowOperands(x, scale, out, None), ops.RowOptions(backend, finite_only=True))
    return FlexTensor(out, scale)


def swiglu(
    x: Tensor | FlexTensor,
    *,
    layout: Layout,
    activation: str | Activation = "silu",
    out_dtype: torch.dtype = torch.float8_e4m3fn,
    expected_scale: Tensor | float | None = None,
    saturate: bool = True,
    n_tokens: Tensor | None = None,
    checksum: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> FlexResult:
    """`swiglu_packed` of the real values of `x`, divided by a scale and rounded once into `out_dtype`.

    Args:
        x: Gate and up, [..., 2n]. A plain tensor has scale 1.
        layout: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the gate at even indices.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        out_dtype: float8_e4m3fn, float8_e5m2 or float16; or bfloat16, whose scale is 1 unless one is given.
        expected_scale: Given, the call is a single pass. None measures it first, so that nothing is clipped.
        saturate: Clamp to the largest finite value. Otherwise an overflow is ±inf, or NaN in e4m3fn.
        n_tokens: The number of live rows, as an integer on the device. Later rows are neither read nor counted.
        checksum: Also return the wrapping int32 sum of the live output's bit patterns.
        out: Where to write. Its rows past `n_tokens` are untouched; in a fresh output they are zero.
        backend: The backend whose kernels run, or None to have it chosen.
    """
    x, x_scale = _data_and_scale("x", x, (*FP8, *checks.UNQUANTISED))
    options = _options(activation, layout, backend, out_dtype, saturate, checksum, out)
    out, actual_scale, total = _outputs(x, x.shape[-1] // 2, out_dtype, out, checksum)
    if (scale := _expected_scale(expected_scale, x, out_dtype)) is None:
        scale = _least_scale(x)
        SwigluQuantized.apply(ops.GatedOperands(x, x_scale, n_tokens=n_tokens, actual_scale=scale), options)
    SwigluQuantized.apply(ops.GatedOperands(x, x_scale, scale, n_tokens, out, actual_scale, total), options)
    return FlexResult(FlexTensor(out, scale), actual_scale, total)


def gate_up(
    x: Tensor | FlexTensor,
    w: Tensor | FlexTensor,
    b: Tensor | None = None,
    *,
    layout: Layout,
    activation: str | Activation = "silu",
    out_dtype: torch.dtype = torch.float8_e4m3fn,
    expected_scale: Tensor | float | None = None,
    saturate: bool = True,
    n_tokens: Tensor | None = None,
    checksum: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> FlexResult:
    """`gate_up_packed` on FP8 tensor cores, with the output options of `flex.swiglu`.

    Where it is faster, `backend=None` runs cuBLAS and then `flex.swiglu`'s kernel, with bfloat16 between the two.

    Args:
        x: The input, [..., in], in FP8, with a per-tensor or a per-token scale. A plain tensor has scale 1.
        w: The weights of gate and up, [2·out, in], in FP8, with a per-tensor or a per-channel scale.
        b: Their biases, [2·out], as a plain tensor, or None.
        layout: The order of the rows of `w` and `b`: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the gate at even
            indices.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        out_dtype: float8_e4m3fn, float8_e5m2 or float16; or bfloat16, whose scale is 1 unless one is given.
        expected_scale: Given, the fused kernel writes only the output. With None, y is written in bfloat16 and then
            quantised, so that nothing is clipped.
        saturate: Clamp to the largest finite value. Otherwise an overflow is ±inf, or NaN in e4m3fn.
        n_tokens: The number of live rows, as an integer on the device. Later rows are not counted.
        checksum: Also return the wrapping int32 sum of the live output's bit patterns.
        out: Where to write. Its rows past `n_tokens` are untouched; in a fresh output they are zero.
        backend: The backend whose kernels run, or None to have it chosen.
    """
    (x, x_scale), (w, w_scale) = _data_and_scale("x", x, FP8), _data_and_scale("w", w, FP8)
    options = _options(activation, layout, backend, out_dtype, saturate, checksum, out)
    out, actual_scale, total = _outputs(x, w.shape[0] // 2, out_dtype, out, checksum)
    inputs = x, _one(x) if x_scale is None else x_scale, w, _one(x) if w_scale is None else w_scale, b
    if (scale := _expected_scale(expected_scale, x, out_dtype)) is not None:
        GateUpQuantized.apply(gate_up_quantized.Operands(*inputs, scale, n_tokens, out, actual_scale, total), options)
        return FlexResult(FlexTensor(out, scale), actual_scale, total)
    y, scale = x.new_empty((*x.shape[:-1], w.shape[0] // 2), dtype=torch.bfloat16), _least_scale(x)
    measuring = ops.GatedOptions(options.activation, layout, backend, out_dtype, options.saturate, zero_dead_rows=False)
    GateUpQuantized.apply(gate_up_quantized.Operands(*inputs, None, n_tokens, y, scale), measuring)
    rounding = ops.Options(backend, out_dtype, options.saturate, options.zero_dead_rows)
    Quantize.apply(ops.Operands(y, scale, n_tokens, out, actual_scale, total), rounding)
    return FlexResult(FlexTensor(out, scale), actual_scale, total)


def _data_and_scale(name: str, t: Tensor | FlexTensor, dtypes: checks.Dtypes) -> tuple[Tensor, Tensor | None]:
    """This checks only what allocating the outputs relies on. The op checks the rest, once for each signature."""
    data, scale = t if isinstance(t, FlexTensor) else (t, None)
    checks.tensor(name, data, dtypes)
    if data.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")
    if isinstance(t, FlexTensor):
        checks.tensor(f"{name}.scale", scale, (torch.float32,))
    return data, scale


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in OUTPUT_DTYPES:
        raise TypeError(f"the output's dtype must be one of {OUTPUT_DTYPES}, but is {dtype}")


def _options(
    activation: str | Activation,
    layout: Layout,
    backend: str | None,
    dtype: torch.dtype,
    saturate: bool,
    checksum: bool,
    out: Tensor | None,
) -> ops.GatedOptions:
    check_layout(layout)
    _check_dtype(dtype)
    checks.flag("saturate", saturate)
    checks.flag("checksum", checksum)
    return ops.GatedOptions(resolve(activation), layout, backend, dtype, bool(saturate), zero_dead_rows=out is None)


def _outputs(
    x: Tensor, width: int, dtype: torch.dtype, out: Tensor | None, checksum: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, and the starting values of the actual scale and of the checksum."""
    if out is None:
        out = x.new_empty((*x.shape[:-1], width), dtype=dtype)
    else:
        checks.tensor("out", out, (dtype,))
    return out, _least_scale(x), x.new_zeros((), dtype=torch.int32) if checksum else None


def _expected_scale(scale: Tensor | float | None, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The scale to use, or None if it has to be measured."""
    if scale is None:
        return _one(x) if dtype == torch.bfloat16 else None
    return _as_tensor("expected_scale", scale, x)


def _as_tensor(name: str, scale: Any, x: Tensor) -> Tensor:
    if not isinstance(scale, (int, float)):
        return scale
    if not 0 < scale < math.inf:
        raise ValueError(f"{name} must be positive and finite, but is {scale}")
    return torch.full((), scale, dtype=torch.float32, device=x.device)


def _one(x: Tensor) -> Tensor:
    return x.new_ones((), dtype=torch.float32)


def _least_scale(x: Tensor) -> Tensor:
    return x.new_full((), TINY, dtype=torch.float32)
