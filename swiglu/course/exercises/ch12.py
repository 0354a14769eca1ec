"""Chapter 12: FP8 formats, scales, amax across programs, live rows and the FP8 GEMM."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from swiglu.course.cases import BFLOAT16, FLOAT32, randn
from swiglu.course.exercises.ch03 import large, swiglu
from swiglu.course.grading import Compiled, Exercise, Function, Kernel, Wrong
from swiglu.course.tracing.trace import Trace

E4M3, MAX, TINY = torch.float8_e4m3fn, 448, 1e-30


def tolerance(dtype: torch.dtype) -> tuple[float, float]:
    """One rounding to e4m3, subnormals included. A scale may be tiny, so its tolerance is relative alone."""
    return (2**-4, 1.01 * 2**-10) if dtype == E4M3 else (1e-5, 0)


def meta(*shape: int, dtype: torch.dtype = FLOAT32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


# 12.1


def e5m2(byte: int) -> float:
    return torch.tensor(byte, dtype=torch.uint8).view(torch.float8_e5m2).item()


def as_normal(byte: int) -> float:
    return (-1) ** (byte >> 7) * (1 + (byte & 3) / 4) * 2.0 ** ((byte >> 2 & 31) - 15)


def one_byte(byte: int) -> Callable[[], tuple]:
    return lambda: (byte,)


# 12.2


class Maximum(Kernel):
    """A kernel that takes a maximum, which the interpreter's NaN in masked-off lanes would not disturb."""

    def _grade_values(self, answer: Any, case: str, untouched: dict[str, Any]) -> Trace:
        from swiglu.course.runtime import triton_internals

        trace = super()._grade_values(answer, case, untouched)
        with triton_internals.undefined_lanes_large():
            again = self._trace(answer, self._inputs(case))
        if self._mismatch(again.result, self.reference, case):
            raise Wrong(
                "Right only by luck: the maximum takes in masked-off lanes. A masked load without `other=` leaves "
                "them undefined, and with a large number there the scale is wrong. Load with `other=0.0`."
            )
        return trace


def per_token(gate: Tensor, up: Tensor, magnitude: Callable = torch.abs, tiny: float = TINY) -> tuple[Tensor, Tensor]:
    y = swiglu(gate, up)
    scales = magnitude(y).amax(1, keepdim=True) / MAX + tiny
    return (y / scales).clamp(-MAX, MAX), scales


def tokens(count: int, width: int, dtype: torch.dtype = FLOAT32, first: float = 1) -> Callable[[], tuple]:
    """`first` multiplies the first token's up."""

    def make() -> tuple:
        gate, up = randn(count, width, dtype=dtype), randn(count, width, dtype=dtype)
        up[0] *= first
        return gate, up

    return make


# 12.3


def quantised(x: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    return (x / expected).clamp(-MAX, MAX), x.abs().nan_to_num(math.inf, math.inf).max() / MAX


def with_amax(amax: Callable[[Tensor, Tensor], Tensor]) -> Callable:
    return lambda x, expected: (quantised(x, expected)[0], amax(x, expected) / MAX)


def holding(value: float, n: int, at: int) -> Callable[[], tuple]:
    def make() -> tuple:
        x = randn(n)
        x[at] = value
        return x, torch.tensor(1 / 32)

    return make


# 12.4

STREAMS: dict[str, Callable[[int], float]] = {
    "noisy": lambda step: 0.01 * 1.5 ** math.sin(2 * step),
    "growing": lambda step: 0.01 * 1.3 ** min(step, 50),
    "outliers": lambda step: 0.01 if step % 40 else 7.0,
    "falling": lambda step: 1.0 if step < 20 else 0.001,
    "one NaN": lambda step: math.inf if step == 10 else 0.01,
}
REMEDIES = {
    "noisy": "Leave a margin above what you have seen.",
    "growing": "Leave a margin, and let the newest step count.",
    "outliers": "The last outlier has been forgotten.",
}


def follows(predict: Any) -> None:
    for name, stream in STREAMS.items():
        actuals = [stream(step) for step in range(200)]
        for step, actual in enumerate(actuals[1:], 1):
            expected, where = predict(actuals[:step]), f'Stream "{name}", step {step}'
            if not isinstance(expected, Real):
                raise Wrong(f"{where}: it should return a Python number, but returned {expected!r}.")
            if not 0 < float(expected) < math.inf:
                skip = " A step whose actual scale is inf says nothing of the next." * (math.inf in actuals[:step])
                raise Wrong(f"{where}: a scale must be positive and finite, and yours is {expected}.{skip}")
            if float(expected) < actual < math.inf:
                fault = f"you expected {expected:.3g} and it was {actual:.3g}, so values were clipped"
                raise Wrong(f"{where}: {fault}. {REMEDIES.get(name, '')}".rstrip())
            recent = max(a for a in actuals[max(0, step - 100) : step] if a < math.inf)
            if (times := float(expected) / recent) > 8:
                raise Wrong(f"{where}: yours is {times:,.1f} times the largest of the last 100 steps. Allowed: 8.")


# 12.5


def experts(gate: Tensor, up: Tensor, counts: Tensor, scales: Tensor) -> Tensor:
    dead = torch.arange(gate.shape[1]) >= counts[:, None]
    return (swiglu(gate, up) / scales[:, None, None]).clamp(-MAX, MAX).masked_fill(dead[..., None], 0)


def routed(counts: list[int], capacity: int, width: int, dtype: torch.dtype = FLOAT32) -> Callable[[], tuple]:
    def make() -> tuple:
        gate, up = (randn(len(counts), capacity, width, dtype=dtype) for _ in range(2))
        return gate, up, torch.tensor(counts, dtype=torch.int32), torch.arange(1.0, len(counts) + 1) / 32

    return make


def full_experts() -> tuple:
    """At four programs each, 32 experts just fill an H100. The last two start past 2³¹ elements.

    The counts are real, since they decide who has work.
    """
    return large(32, 5120, 14336), large(32, 5120, 14336), torch.full((32,), 512, dtype=torch.int32), meta(32)


def live_bytes(gate: Tensor, up: Tensor, counts: Tensor, scales: Tensor) -> int:
    """The zeros, the live rows, and room for each expert's programs to read its count and scale."""
    _, capacity, width = gate.shape
    return gate.numel() + int(counts.clamp(max=capacity).sum()) * width * (2 * gate.itemsize + 1) + 256 * len(counts)


# 12.6


def gate_up(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    h = (x * x_scales) @ (w * w_scales).T
    return swiglu(h[:, 0::2], h[:, 1::2])


def scaled_late(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    return gate_up(x, torch.ones_like(x_scales), w, w_scales) * x_scales**2


def both_scaled_late(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    return scaled_late(x, x_scales, w, torch.ones_like(w_scales)) * (w_scales[0::2] * w_scales[1::2]).T


def stacked(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    return swiglu(*((x * x_scales) @ (w * w_scales).T).chunk(2, 1))


def operands(m: int, k: int, n: int) -> Callable[[], tuple]:
    def one(rows: int, size: float) -> tuple[Tensor, Tensor]:
        return randn(rows, k, scale=16).to(E4M3), (size / 16 * (0.5 + torch.rand(rows, 1, dtype=torch.float64))).float()

    return lambda: (*one(m, 1), *one(2 * n, k**-0.5))


EXERCISES: dict[str, Exercise] = {
    "12.1": Function(
        "The other FP8",
        e5m2,
        {f"{byte:08b}": one_byte(byte) for byte in (0x3C, 0x45, 0xC2, 0x04, 0x7B, 0x01, 0x83, 0x00, 0x7C, 0xFC, 0x7E)},
        mistakes={
            "the sign is lost.": lambda byte: abs(e5m2(byte)),
            "an exponent of all zeros, or of all ones, does not follow the usual rule.": as_normal,
            "a subnormal is fraction / 4, not / 8, times the power of two of exponent 1, not 0.": (
                lambda byte: e5m2(byte) / (1 if byte & 0x7C else 2)
            ),
            "the sign bit is still in the exponent. Mask it off.": lambda byte: e5m2(byte) * 2.0 ** (byte >> 2 & 32),
            "that is e4m3's bias of 7.": lambda byte: e5m2(byte) * 2**8,
            "only a fraction of zero is an infinity.": lambda byte: math.inf if byte == 0x7E else e5m2(byte),
        },
    ),
    "12.2": Maximum(
        "Per-token scales",
        per_token,
        {
            "tiny": tokens(3, 4),
            "an outlier": tokens(4, 1536, first=1000),
            "a token of zeros": tokens(2, 100, first=0),
            "Llama's width": tokens(2, 14336, BFLOAT16),
        },
        outputs=("q", "scales"),
        dtypes={"q": E4M3, "scales": FLOAT32},
        tolerance=tolerance,
        mistakes={
            "that is the largest value, and the scale must fit amax, the largest magnitude.": (
                lambda gate, up: per_token(gate, up, torch.clone)
            ),
            "a scale of zero makes 0 / 0. Add 1e-30 to it.": lambda gate, up: per_token(gate, up, tiny=0),
            "y is stored without being divided by its scale.": (
                lambda gate, up: (swiglu(gate, up), per_token(gate, up)[1])
            ),
        },
        traffic=1,
        compiled=Compiled(lambda: (large(8192, 14336), large(8192, 14336)), load_bits=128, spills=0),
    ),
    "12.3": Kernel(
        "A report that cannot be trusted",
        quantised,
        {
            "tiny": holding(5.3, 4, 1),
            "several programs": holding(9.3, 5003, 1500),
            "a negative extreme": holding(-9.3, 5003, 1500),
            "an outlier": holding(3280, 5003, 1500),
            "an infinity": holding(-math.inf, 5003, 5002),
            "a NaN": holding(math.nan, 5003, 1500),
        },
        outputs=("q", "actual"),
        dtypes={"q": E4M3},
        tolerance=tolerance,
        mistakes={
            "the NaN is kept, but should be reported as inf.": with_amax(lambda x, expected: x.abs().max()),
            "the maximum is taken after clamping, so it can never show that anything was clipped.": (
                with_amax(lambda x, expected: x.abs().max().clamp(max=MAX * expected))
            ),
            "`.to(tl.int32)` converts the value. To read its bits, pass bitcast=True.": (
                with_amax(lambda x, expected: x.abs().max().floor())
            ),
            "a negative value can be the largest in magnitude.": with_amax(lambda x, expected: x.max()),
            "a floating-point maximum passes over a NaN.": with_amax(lambda x, expected: x.nan_to_num(0).abs().max()),
            "a clamp turns NaN into one of its limits, unless it is told to propagate NaN.": (
                lambda x, expected: quantised(x.nan_to_num(-math.inf), expected)
            ),
            "the maximum takes in masked-off lanes, which a load without `other=` leaves undefined.": (
                with_amax(lambda x, expected: x.new_tensor(math.inf))
            ),
        },
        torch_ops=("zeros", "new_zeros"),
        traffic=lambda x, expected: 5 * len(x) + 256,
        compiled=Compiled(
            lambda: (meta(8192 * 14336), meta()),
            has={r"\b(atom|red)\.": "it has no atomic, so its programs would overwrite each other's maxima."},
        ),
    ),
    "12.4": Exercise("Predict the scale", judge=follows),
    "12.5": Kernel(
        "All the experts at once",
        experts,
        {
            "tiny": routed([2, 1], 3, 4),
            "an idle expert": routed([3, 0, 1], 5, 352),
            "more tiles than programs": routed([6, 2], 7, 1001, BFLOAT16),
            "more tokens than room": routed([9, 1, 5], 4, 100),
        },
        dtype=E4M3,
        tolerance=tolerance,
        mistakes={
            "dead rows are computed too.": lambda gate, up, counts, scales: experts(gate, up, counts + 99, scales),
            "y is multiplied by its scale, and should be divided by it.": (
                lambda gate, up, counts, scales: experts(gate, up, counts, 1 / scales)
            ),
            "every expert has been given the first one's scale.": (
                lambda gate, up, counts, scales: experts(gate, up, counts, scales[:1])
            ),
            "every expert has been given the first one's count.": (
                lambda gate, up, counts, scales: experts(gate, up, counts[:1], scales)
            ),
        },
        torch_ops=("zeros", "zeros_like", "new_zeros"),
        traffic=live_bytes,
        compiled=Compiled(full_experts, load_bits=128),
    ),
    "12.6": Kernel(
        "The fused GEMM, in FP8",
        gate_up,
        {"tiny": operands(2, 16, 4), "ragged": operands(150, 208, 72), "one token": operands(1, 400, 136)},
        gate="x_scales",
        dtype=BFLOAT16,
        tolerance=(0.02, 0.02),
        mistakes={
            "the token's scale is applied after the activation, which is not linear.": scaled_late,
            "the scales are applied after the activation, which is not linear.": both_scaled_late,
            "the weight is interleaved: its gate rows are the even ones, not the first half.": stacked,
            "gate and up are swapped: the gate's rows are the even ones.": (
                lambda x, x_scales, w, w_scales: gate_up(
                    x, x_scales, *(t.unflatten(0, (-1, 2)).flip(1).flatten(0, 1) for t in (w, w_scales))
                )
            ),
        },
        compiled=Compiled(
            lambda: (meta(8192, 4096, dtype=E4M3), meta(8192, 1), meta(28672, 4096, dtype=E4M3), meta(28672, 1)),
            spills=0,
            has={r"wgmma.*e4m3\.e4m3": "it has no FP8 wgmma. Give tl.dot the blocks as loaded, in 64 rows or more."},
        ),
    ),
}
