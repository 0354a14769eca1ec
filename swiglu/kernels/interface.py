"""What a backend is asked to plan: each kernel's operands, the options, and the two possible answers.

Outputs are operands too, which the caller has allocated. A launcher only ever gets operands with the signature that it
was planned for: the same shapes, strides, dtypes, device, and addresses modulo 16.

A GEMM may take an adapter: it then adds u · factor to its accumulator, as more steps along K. Both are contiguous, and
their rank is a multiple of 16. `swiglu/lora.py` says what they are.

A weight `w` is quantised if its scales, `w_scale`, are given. A call that has no `x_scale` beside them is
*weight-only*, and `swiglu/weight_only.py` says what the two then hold. Its biases may be float32 beside a 16-bit x.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from swiglu.activation import Activation
from swiglu.kernels import grouped, lora
from swiglu.layout import addressable, rows
from swiglu.operands import Axes, given_besides


class Activate(NamedTuple):
    """y = act(gate) · up."""

    gate: Annotated[Tensor, Axes("... gate")]
    up: Annotated[Tensor | None, Axes("... up")]
    y: Annotated[Tensor, Axes("... width")]


class ActivateBackward(NamedTuple):
    """The gradients of gate and up, and y again. Each output may be None, or may be one of the inputs."""

    dy: Annotated[Tensor, Axes("... width")]
    gate: Annotated[Tensor, Axes("... gate")]
    up: Annotated[Tensor | None, Axes("... up")]
    d_gate: Annotated[Tensor | None, Axes("... gate")]
    d_up: Annotated[Tensor | None, Axes("... up")]
    y: Annotated[Tensor | None, Axes("... width")] = None

    @property
    def first_output(self) -> Tensor:
        return next(output for output in (self.d_gate, self.d_up, self.y) if output is not None)


class GateUp(NamedTuple):
    """The gate-up GEMM. Its epilogue takes each of these steps only if the step's operands are given.

    1. Scale the accumulators, if x and the weights are FP8. The weights have one scale, or one per channel. A
       weight-only call has no such step of its own, and never has `w_scale`.
    2. Add the biases.
    3. Save the pre-activations, h.
    4. Activate.
    5. Measure the amax, and quantise y, as `Quantize` describes.
    """

    x: Annotated[Tensor, Axes("... hidden")]
    w_gate: Annotated[Tensor, Axes("gate hidden")]
    w_up: Annotated[Tensor | None, Axes("up hidden")]
    b_gate: Annotated[Tensor | None, Axes("gate")]
    b_up: Annotated[Tensor | None, Axes("up")]
    y: Annotated[Tensor, Axes("... width")]
    h_gate: Annotated[Tensor | None, Axes("... gate")] = None
    h_up: Annotated[Tensor | None, Axes("... up")] = None
    x_scale: Annotated[Tensor | None, Axes("... 1", or_scalar=True)] = None  # It is contiguous.
    w_scale: Annotated[Tensor | None, Axes("")] = None
    w_gate_scale: Annotated[Tensor | None, Axes("gate blocks")] = None
    w_up_scale: Annotated[Tensor | None, Axes("up blocks")] = None
    y_scale: Annotated[Tensor | None, Axes("")] = None
    n_tokens: Annotated[Tensor | None, Axes("")] = None
    actual_scale: Annotated[Tensor | None, Axes("")] = None
    checksum: Annotated[Tensor | None, Axes("")] = None
    u: Annotated[Tensor | None, Axes("... rank")] = None
    factor_gate: Annotated[Tensor | None, Axes("rank gate")] = None
    factor_up: Annotated[Tensor | None, Axes("rank up")] = None

    @property
    def is_weight_only(self) -> bool:
        return self.w_gate_scale is not None and self.x_scale is None


class DownBackward(NamedTuple):
    """The down projection's dgrad, dy = d_out · w_down, with `ActivateBackward` as its epilogue."""

    d_out: Annotated[Tensor, Axes("... out")]
    w_down: Annotated[Tensor, Axes("out width")]
    gate: Annotated[Tensor, Axes("... gate")]
    up: Annotated[Tensor | None, Axes("... up")]
    d_gate: Annotated[Tensor, Axes("... gate")]
    d_up: Annotated[Tensor | None, Axes("... up")]
    y: Annotated[Tensor | None, Axes("... width")]
    u: Annotated[Tensor | None, Axes("... rank")] = None
    factor: Annotated[Tensor | None, Axes("rank width")] = None
    w_down_scale: Annotated[Tensor | None, Axes("out blocks")] = None


class Linear(NamedTuple):
    """out = x · wᵀ + b + addend, for a quantised weight, or its transpose. `out` and `addend` are contiguous."""

    x: Annotated[Tensor, Axes("... in")]
    w: Annotated[Tensor, Axes("out in")]
    w_scale: Annotated[Tensor, Axes("out blocks")]
    b: Annotated[Tensor | None, Axes("out")]
    out: Annotated[Tensor, Axes("... out")]
    u: Annotated[Tensor | None, Axes("... rank")] = None
    factor: Annotated[Tensor | None, Axes("rank out")] = None
    addend: Annotated[Tensor | None, Axes("... out")] = None


class Quantize(NamedTuple):
    """y / `y_scale`, rounded into y's dtype. y is act(gate) · up, or is `gate` itself if there is no activation.

    `actual_scale` is raised to amax / MAX + 1e-30, and the output's bit patterns are added to `checksum`. With no
    `y_scale` the call measures one: the amax then leaves out NaN and inf, and y, if it is given, is stored unscaled.
    Only the first `n_tokens` rows are read and counted.
    """

    gate: Annotated[Tensor, Axes("... gate")]
    up: Annotated[Tensor | None, Axes("... up")]
    x_scale: Annotated[Tensor | None, Axes("... 1", or_scalar=True)]  # It is contiguous, and scales gate and up.
    y_scale: Annotated[Tensor | None, Axes("")]
    n_tokens: Annotated[Tensor | None, Axes("")]
    y: Annotated[Tensor | None, Axes("... width")]
    actual_scale: Annotated[Tensor | None, Axes("")]
    checksum: Annotated[Tensor | None, Axes("")]


class QuantizeRows(NamedTuple):
    """Each row of a matrix over its own scale: the one in `y_scale`, or else one that goes to `measured_scale`."""

    x: Annotated[Tensor, Axes("... width")]
    y_scale: Annotated[Tensor | None, Axes("... 1")]  # This and the two below are contiguous.
    y: Annotated[Tensor, Axes("... width")]
    measured_scale: Annotated[Tensor | None, Axes("... 1")]
    unit_scale: Annotated[Tensor | None, Axes("")] = None  # It is set to 1, which saves the next GEMM a launch.


class Quantization(NamedTuple):
    dtype: torch.dtype  # Scales are measured for this dtype, whose largest value is MAX.
    saturate: bool = True
    zero_dead_rows: bool = False  # Otherwise, the output's rows past `n_tokens` are left alone.
    finite_only: bool = True  # Otherwise, a row that holds an inf or a NaN is measured to have an infinite scale.
    y_is_padded: bool = False  # What follows each of y's rows is the op's own, and may be overwritten.

    @property
    def max(self) -> float:
        return torch.finfo(self.dtype).max


class Options(NamedTuple):
    activation: Activation | None
    layout: str | None
    quantization: Quantization | None = None
    only_if_faster: bool = False  # A fused GEMM is to refuse a shape at which cuBLAS and an elementwise kernel win.


def rank_of(operands: Any) -> int:
    """The padded rank of a GEMM's adapter, which is 0 if it has none."""
    return 0 if operands.u is None else operands.u.shape[-1]


def tma_can_store(operands: GateUp, options: Options) -> bool:
    """Whether TMA may write the outputs. It clips a row only at a 16-byte boundary, and so writes past an odd width.

    An FP8 GEMM's y may be a slice of the caller's buffer, unless it is said to be padded. Any other y is the op's own.
    """
    y = rows(operands.y)
    ends_aligned = y.shape[1] * y.element_size() % 16 == 0
    is_padded = options.quantization is None or options.quantization.y_is_padded
    return addressable(y) and (ends_aligned or (is_padded and operands.h_gate is None))


class Refusal(NamedTuple):
    reason: str


Operands = TypeVar("Operands", bound=tuple[Any, ...])
Launch = Callable[[Operands], object]
Plan = Launch[Operands] | Refusal

_NO_KERNEL = Refusal("it has no such kernel")
SORTING_IS_FASTER = Refusal("sorting the slots is faster")


class Backend(Protocol):
    """A backend subclasses this, and overrides what it has kernels for. The first two are required."""

    def __init_subclass__(cls) -> None:
        if unknown := [name for name in vars(cls) if not name.startswith("_") and name not in vars(Backend)]:
            raise TypeError(f"{cls.__name__}.{unknown[0]} is none of the kernels that a backend is asked for")
        super().__init_subclass__()

    @abstractmethod
    def activate(self, operands: Activate, options: Options) -> Plan[Activate]:
        """The planners are in triton/forward.py and cute/elementwise.py."""

    @abstractmethod
    def activate_backward(self, operands: ActivateBackward, options: Options) -> Plan[ActivateBackward]:
        """The planners are in triton/backward.py and cute/elementwise.py."""

    def gate_up(self, operands: GateUp, options: Options) -> Plan[GateUp]:
        """The planners are in triton/gemm/gate_up.py, cute/gemm/gate_up.py and cute/weight_only/planners.py."""
        return _NO_KERNEL

    def down_backward(self, operands: DownBackward, options: Options) -> Plan[DownBackward]:
        """The planners are in triton/gemm/down_backward.py and cute/gemm/down_backward.py."""
        return _NO_KERNEL

    def linear(self, operands: Linear) -> Plan[Linear]:
        """The planners are in triton/gemm/linear.py and cute/weight_only/planners.py."""
        return _NO_KERNEL

    def quantize(self, operands: Quantize, options: Options) -> Plan[Quantize]:
        """The planner is in triton/quantize.py."""
        return _NO_KERNEL

    def quantize_rows(self, operands: QuantizeRows, options: Options) -> Plan[QuantizeRows]:
        """The planner is in triton/quantize_rows.py."""
        return _NO_KERNEL

    def lora_pack(self, operands: lora.Pack, pieces: list[lora.Piece], unpack: bool) -> Plan[lora.Pack]:
        """It writes these pieces of the factors, or with `unpack` their matrices. The planner is in triton/lora/."""
        return _NO_KERNEL

    def lora_skinny(self, operands: lora.Skinny, gathers: bool, only_if_faster: bool) -> Plan[lora.Skinny]:
        """With `gathers`, the wide matrix has a row for each token. The planner is in triton/lora/."""
        return _NO_KERNEL

    # The rest are for `swiglu.experts`. Their planners are in triton/experts/, and under cute/ for the GEMMs.

    def sort(self, operands: grouped.Sort, experts: int) -> Plan[grouped.Sort]:
        return _NO_KERNEL

    def grouped_gate_up(self, operands: grouped.GroupedGateUp, options: Options) -> Plan[grouped.GroupedGateUp]:
        return _NO_KERNEL

    def grouped_linear(self, operands: grouped.GroupedLinear, options: Options) -> Plan[grouped.GroupedLinear]:
        return _NO_KERNEL

    def combine(self, operands: grouped.Combine) -> Plan[grouped.Combine]:
        return _NO_KERNEL

    def grouped_down_backward(
        self, operands: grouped.GroupedDownBackward, options: Options
    ) -> Plan[grouped.GroupedDownBackward]:
        return _NO_KERNEL

    def weights_gradient(self, operands: grouped.WeightsGradient) -> Plan[grouped.WeightsGradient]:
        return _NO_KERNEL

    def grouped_wgrad(self, operands: grouped.GroupedWgrad) -> Plan[grouped.GroupedWgrad]:
        return _NO_KERNEL

    def bias_gradient(self, operands: grouped.BiasGradient) -> Plan[grouped.BiasGradient]:
        return _NO_KERNEL

    def decode_experts(self, operands: grouped.DecodeExperts, options: Options) -> Plan[grouped.DecodeExperts]:
        """It returns `SORTING_IS_FASTER` where that is so."""
        return _NO_KERNEL


Planner = TypeVar("Planner", bound=Callable[..., Any])


def takes(*names: str) -> Callable[[Planner], Planner]:
    """Makes a planner refuse a call that has any other operand, so that no kernel ever ignores one."""

    def decorate(planner: Planner) -> Any:
        @functools.wraps(planner)
        def checked(operands: Any, *options: Any) -> Any:
            others = given_besides(operands, names)
            return Refusal(f"its kernel takes no {others[0]}") if others else planner(operands, *options)

        return checked

    return decorate


def without_scales(record: Any) -> list[str]:
    """The names of all of a record's operands but the scales of quantised weights, for `takes`."""
    return [name for name in record._fields if not name.endswith("_scale")]


def nothing_to_do(operands: tuple[Any, ...]) -> None:
    """The launcher for an empty output."""
