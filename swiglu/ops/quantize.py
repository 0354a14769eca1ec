"""`swiglu::quantize` and `swiglu::quantize_rows`, with per-tensor and per-token scales, and `swiglu::swiglu_quantized`.

These write to outputs that their caller has allocated. `kernels/interface.py` says what each operand means.
"""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from swiglu.activation import Activation
from swiglu.formats import E4M3, FP8, FlexTensor
from swiglu.kernels import backends, interface
from swiglu.kernels.interface import Launch, Quantization
from swiglu.layout import rows
from swiglu.operands import Axes
from swiglu.ops import checks, gemm
from swiglu.ops.library import register
from swiglu.ops.operator import Allocator, Op, S, T, needs_grad

OUTPUT_DTYPES = (*FP8, torch.float16, torch.bfloat16)

# These recur in every op with a quantised output.
TokenScales = Annotated[Tensor | None, Axes("... 1", (torch.float32,), or_scalar=True)]
Scale = Annotated[Tensor | None, Axes("", (torch.float32,), or_scalar=True)]
RowCount = Annotated[Tensor | None, Axes("", (torch.int32, torch.int64), or_scalar=True)]
ActualScale = Annotated[Tensor | None, Axes("", (torch.float32,), written=True)]
Checksum = Annotated[Tensor | None, Axes("", (torch.int32,), written=True)]


class WritingOp(Op[T, S, None]):
    """An op for inference that returns nothing. Its caller may have been given `out` by the user."""

    @classmethod
    def apply(cls, t: T, o: S) -> None:
        if needs_grad(t):
            checks.for_inference(cls.schema.fields, t)
        cls.call(t, o)

    @classmethod
    def check(cls, t: T, o: Any) -> None:
        checks.for_inference(cls.schema.fields, t)
        checks.operands(cls.schema.fields, t, getattr(o, "layout", None))
        backends.check(o.backend)

    def run(self, t: Any) -> None:
        self.write(t)
        if t.out is not None:  # A kernel writes behind autograd's back, and another op may have saved this tensor.
            increment_version(t.out)

    def write(self, t: T) -> None:
        raise NotImplementedError

    @staticmethod
    def allocate(t: T, o: S) -> None:
        return None


def _require_fp8(x: Tensor, dtype: torch.dtype, backend: str | None) -> None:
    if dtype in FP8 or x.dtype in FP8:
        gemm.require_fp8(x.device, backend)


def _plan(t: interface.Quantize, options: interface.Options, backend: str | None) -> Launch[interface.Quantize]:
    assert options.quantization is not None
    _require_fp8(t.gate, options.quantization.dtype, backend)
    return backends.require(backend, t.gate, lambda backend: backend.quantize(t, options))


class Operands(NamedTuple):
    x: Annotated[Tensor, Axes("... width", checks.UNQUANTISED)]
    scale: Scale = None
    n_tokens: RowCount = None
    out: Annotated[Tensor | None, Axes("... width", OUTPUT_DTYPES, written=True)] = None
    actual_scale: ActualScale = None
    checksum: Checksum = None


class Options(NamedTuple):
    backend: str | None
    dtype: torch.dtype
    saturate: bool = True
    zero_dead_rows: bool = False


@register
class Quantize(WritingOp[Operands, Options]):
    name = "quantize"

    def __init__(self, t: Operands, o: Options) -> None:
        options = interface.Options(None, None, Quantization(o.dtype, o.saturate, o.zero_dead_rows))
        self.quantize = _plan(self._kernel_operands(t), options, o.backend)

    def write(self, t: Operands) -> None:
        self.quantize(self._kernel_operands(t))

    @staticmethod
    def _kernel_operands(t: Operands) -> interface.Quantize:
        return interface.Quantize(t.x, None, None, t.scale, t.n_tokens, t.out, t.actual_scale, t.checksum)


class GatedOperands(NamedTuple):
    x: Annotated[Tensor, Axes("... gate", (*FP8, *checks.UNQUANTISED))]  # It is always packed.
    x_scale: TokenScales
    expected_scale: Scale = None
    n_tokens: RowCount = None
    out: Annotated[Tensor | None, Axes("... width", OUTPUT_DTYPES, written=True)] = None
    actual_scale: ActualScale = None
    checksum: Checksum = None


class GatedOptions(NamedTuple):
    activation: Activation
    layout: str | None
    backend: str | None
    dtype: torch.dtype
    saturate: bool
    zero_dead_rows: bool


@register
class SwigluQuantized(WritingOp[GatedOperands, GatedOptions]):
    name = "swiglu_quantized"

    def __init__(self, t: GatedOperands, o: GatedOptions) -> None:
        options = interface.Options(o.activation, o.layout, Quantization(o.dtype, o.saturate, o.zero_dead_rows))
        self.quantize = _plan(self._kernel_operands(t), options, o.backend)

    def write(self, t: GatedOperands) -> None:
        self.quantize(self._kernel_operands(t))

    @staticmethod
    def _kernel_operands(t: GatedOperands) -> interface.Quantize:
        x_scale = None if t.x_scale is None else t.x_scale.contiguous()
        return interface.Quantize(t.x, None, x_scale, t.expected_scale, t.n_tokens, t.out, t.actual_scale, t.checksum)


def _plan_rows(t: interface.QuantizeRows, backend: str | None, finite_only: bool) -> Launch[interface.QuantizeRows]:
    _require_fp8(t.x, t.y.dtype, backend)
    options = interface.Options(None, None, Quantization(t.y.dtype, finite_only=finite_only))
    return backends.require(backend, t.x, lambda backend: backend.quantize_rows(t, options))


class RowOperands(NamedTuple):
    x: Annotated[Tensor, Axes("... width", checks.UNQUANTISED)]
    scale: Annotated[Tensor | None, Axes("... 1", (torch.float32,))]
    out: Annotated[Tensor, Axes("... width", OUTPUT_DTYPES, written=True)]  # This and the next are contiguous.
    measured_scale: Annotated[Tensor | None, Axes("... 1", (torch.float32,), written=True)]


class RowOptions(NamedTuple):
    backend: str | None
    finite_only: bool


@register
class QuantizeRows(WritingOp[RowOperands, RowOptions]):
    name = "quantize_rows"

    def __init__(self, t: RowOperands, o: RowOptions) -> None:
        self.quantize = _plan_rows(self._kernel_operands(t), o.backend, o.finite_only)

    def write(self, t: RowOperands) -> None:
        self.quantize(self._kernel_operands(t))

    @staticmethod
    def _kernel_operands(t: RowOperands) -> interface.QuantizeRows:
        scale = None if t.scale is None else rows(t.scale).contiguous()
        measured_scale = None if t.measured_scale is None else rows(t.measured_scale)
        return interface.QuantizeRows(rows(t.x), scale, rows(t.out), measured_scale)


def per_token(x: Tensor, dtype: torch.dtype, backend: str | None, finite_only: bool) -> FlexTensor:
    """`x` with a measured scale for each row."""
    out, scale = x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    QuantizeRows.apply(RowOperands(x, None, out, scale), RowOptions(backend, finite_only))
    return FlexTensor(out, scale)


class PerToken:
    """`per_token` of a matrix to e4m3, as a step inside another op's plan. An inf or a NaN spoils its whole row."""

    def __init__(self, x: Tensor, backend: str | None, unit_scale: Tensor | None = None) -> None:
        data, scale = x.new_empty(x.shape, dtype=E4M3), x.new_empty((len(x), 1), dtype=torch.float32)
        self.new_data, self.new_scale = Allocator(data).new, Allocator(scale).new
        self.quantize = _plan_rows(interface.QuantizeRows(x, None, data, scale, unit_scale), backend, finite_only=False)

    def allocate(self, beside: Tensor) -> FlexTensor:
        return FlexTensor(self.new_data(beside), self.new_scale(beside))

    def __call__(self, x: Tensor, unit_scale: Tensor | None = None) -> FlexTensor:
        quantised = self.allocate(x)
        self.quantize(interface.QuantizeRows(x, None, quantised.data, quantised.scale, unit_scale))
        return quantised
