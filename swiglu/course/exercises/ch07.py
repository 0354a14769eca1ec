"""Chapter 07: the whole MLP."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from swiglu.course.cases import randn
from swiglu.course.exercises.ch06 import BFLOAT16, ONE_ROUNDING, SIZES, WEIGHT, meta, sized
from swiglu.course.grading import Compiled, Exercise, Function, Kernel, Value, Wrong
from swiglu.course.grading.exercise import attempt
from swiglu.course.runtime import worker
from swiglu.course.tracing import tracer
from swiglu.course.tracing.memory import ledger
from swiglu.course.tracing.trace import Trace

MIB = 2**20
SMALL = {"tiny": (2, 3, 4), "square": (6, 6, 6), "larger": (33, 20, 52)}  # A size is (tokens, hidden, width).
FLOAT32 = (1e-4, 1e-4)


def mlp_operands(tokens: int, hidden: int, width: int) -> tuple[Tensor, ...]:
    w_gate, w_up = (randn(width, hidden, scale=hidden**-0.5) for _ in range(2))
    return randn(tokens, hidden), w_gate, w_up, randn(hidden, width, scale=width**-0.5)


def mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return (silu(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T


def frozen_operands(tokens: int, hidden: int, width: int) -> tuple[Tensor, ...]:
    return randn(tokens, hidden), randn(tokens, width), randn(tokens, width), *mlp_operands(tokens, hidden, width)[1:]


def frozen(d_out: Tensor, gate: Tensor, up: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    dy, s = d_out @ w_down, gate.sigmoid()
    return (dy * up * s * (1 + gate * (1 - s))) @ w_gate + (dy * gate * s) @ w_up


FROZEN_MISTAKES: dict[str, Callable] = {
    "x feeds both gate and up, so dx is a sum of two GEMMs. The one through up is missing.": (
        lambda d, g, u, wg, wu, wd: frozen(d, g, u, wg, 0 * wu, wd)
    ),
    "x feeds both gate and up, so dx is a sum of two GEMMs. The one through gate is missing.": (
        lambda d, g, u, wg, wu, wd: frozen(d, g, u, 0 * wg, wu, wd)
    ),
    "d_gate is multiplied by w_up, and d_up by w_gate.": lambda d, g, u, wg, wu, wd: frozen(d, g, u, wu, wg, wd),
}


def three_gemms(trace: Trace, d_out: Tensor, gate: Tensor, *_: Tensor) -> None:
    if (gemms := trace.flops / (2 * d_out.numel() * gate.shape[1])) > 3:
        raise Wrong(f"Right, but it does {gemms:g} GEMMs, and three are enough.")


def saved_mib(tensors: float, layers: int = 24, itemsize: int = 2, inputs: int = 1) -> float:
    return layers * 16384 * (tensors * 4864 + inputs * 896) * itemsize / MIB


def saved_by_each(**changes: int) -> dict[str, float]:
    return {name: saved_mib(tensors, **changes) for name, tensors in (("eager", 4), ("rebuild", 2), ("recompute", 0))}


def nine_gemms(trace: Trace, x: Tensor, w_gate: Tensor, *_: Tensor) -> None:
    if (gemms := trace.flops / (2 * x.numel() * len(w_gate))) > 9:
        raise Wrong(f"Right, but the step does {gemms:g} GEMMs. Save gate and up, and nine are enough.")


def judge_held(answer: Callable[..., Tensor]) -> None:
    """The ledger also sees what is kept without `save_for_backward`."""
    inputs = (t.requires_grad_() for t in meta((8192, 4096), WEIGHT, WEIGHT, WEIGHT[::-1])())
    if (held := ledger(answer, *inputs).saved / MIB) > 448:
        raise Wrong(
            f"Right, but at Llama's size it holds {held:.0f} MiB between the passes, and gate and up are 448. "
            "A tensor kept as an attribute of ctx holds its memory too."
        )


def squared_operands(tokens: int, hidden: int, width: int) -> tuple[Tensor, ...]:
    d_out, w_down = randn(tokens, hidden), randn(hidden, width, scale=hidden**-0.5)
    return tuple(t.to(BFLOAT16) for t in (d_out, w_down, randn(tokens, width), randn(tokens, width)))


def squared(d_out: Tensor, w_down: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    dy, positive = d_out @ w_down, gate.relu()
    return dy * up * 2 * positive, dy * positive**2, positive**2 * up


def squared_with(change: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    return lambda d_out, w_down, gate, up: change(d_out @ w_down, gate, up, *squared(d_out, w_down, gate, up))


SQUARED_MISTAKES = {
    "the slope of relu(g)² is 2·relu(g), and the 2 is missing.": squared_with(lambda dy, g, u, a, b, y: (a / 2, b, y)),
    "the slope is zero where the gate is negative.": squared_with(lambda dy, g, u, a, b, y: (2 * dy * g * u, b, y)),
    "d_gate and d_up are swapped.": squared_with(lambda dy, g, u, a, b, y: (b, a, y)),
}


def one_pass(trace: Trace, d_out: Tensor, w_down: Tensor, gate: Tensor, up: Tensor) -> None:
    for name in ("gate", "up"):
        if (times := trace[name].loaded / gate.nbytes) > 1:
            raise Wrong(f"Right, but it reads {name} {times:.3g} times over. Load it once, after the K loop.")
    if back := next((name for name in ("d_gate", "d_up", "y") if trace[name].loaded), None):
        raise Wrong(f"Right, but it reads {back} back. dy should never reach memory.")


def chunked_operands(tokens: int, hidden: int, width: int) -> tuple[Tensor, ...]:
    return randn(tokens, hidden), *mlp_operands(tokens, hidden, width)


def input_gradient(d_out: Tensor, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return frozen(d_out, x @ w_gate.T, x @ w_up.T, w_gate, w_up, w_down)


def judge_rounding(answer: Callable[..., Tensor]) -> None:
    """At this width, chunks that meet the budget are so many that a bfloat16 total shows."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs = [t.to(BFLOAT16) for t in chunked_operands(4, 32, 2**17)]
    exact = input_gradient(*(t.float() for t in inputs))
    named = dict(zip(("d_out", "x", "w_gate", "w_up", "w_down"), inputs, strict=True))
    got = attempt(lambda: tracer.record(lambda: answer(*inputs), named), 60).result
    if not (error := (got - exact).norm() / exact.norm()) < 0.008:
        raise Wrong(
            f"Right in float32, but in bfloat16 at a width of {2**17:,} its error is {error:.1%}. Allowed: 0.8%. "
            "Is a running total rounded after every chunk? One direction of cutting needs no total."
        )


def judge_budget(answer: Callable[..., Tensor]) -> None:
    book = ledger(answer, *meta((8192, 4096), (8192, 4096), WEIGHT, WEIGHT, WEIGHT[::-1])())
    if book.working > 100 * MIB:
        peak = max(book.entries, key=lambda entry: entry.held)
        raise Wrong(
            f"Right, but at Llama's size it holds {book.working / MIB:.0f} MiB besides dx, during {peak.name}. "
            "Allowed: 100. Are the chunks too large, or is the last chunk still alive when the next is made?"
        )
    if (gemms := book.flops / (2 * 8192 * 4096 * 14336)) > 5:
        raise Wrong(f"Right, but it does {gemms:g} GEMMs, and five are enough.")
    if (intensity := book.flops / sum(entry.moved for entry in book.entries if entry.flops)) < 400:
        raise Wrong(
            f"Right, but its GEMMs do {intensity:.0f} FLOPs per byte, and should do 400. "
            "Each chunk reads all the weights again, so make the chunks larger."
        )
    worker.interpreted(judge_rounding, answer)


EXERCISES: dict[str, Exercise] = {
    "07.1": Function(
        "Frozen weights",
        frozen,
        sized(frozen_operands, SMALL),
        mistakes=FROZEN_MISTAKES,
        tolerance=FLOAT32,
        verify=three_gemms,
    ),
    "07.2": Value(
        "A whole model's bill",
        saved_by_each(),
        mistakes={
            "x is left out. Every MLP keeps its own input, whatever else it saves.": saved_by_each(inputs=0),
            "that is one layer, and there are 24.": saved_by_each(layers=1),
            "that counts elements, and each has two bytes.": saved_by_each(itemsize=1),
            "that is in MB, and a MiB is 2²⁰ bytes.": {name: mib * MIB / 1e6 for name, mib in saved_by_each().items()},
        },
    ),
    "07.3": Function(
        "The stowaway",
        mlp,
        sized(mlp_operands, SMALL),
        gate="x",
        tolerance=FLOAT32,
        gradients=True,
        saved=lambda x, w_gate, *_: 2 * len(x) * len(w_gate) * x.itemsize,
        verify=nine_gemms,
        judge=judge_held,
    ),
    "07.4": Kernel(
        "Another epilogue",
        squared,
        sized(squared_operands, SIZES),
        outputs=("d_gate", "d_up", "y"),
        mistakes=SQUARED_MISTAKES,
        tolerance=ONE_ROUNDING,
        verify=one_pass,
        compiled=Compiled(
            meta((8192, 4096), WEIGHT[::-1], (8192, 14336), (8192, 14336)), matrix="wgmma", store_bits=128, spills=0
        ),
    ),
    "07.5": Function(
        "A budget of 100 MiB",
        input_gradient,
        sized(chunked_operands, SMALL | {"many tokens": (2500, 8, 12), "wide": (3, 8, 2500)}),
        gate="x",
        tolerance=FLOAT32,
        judge=judge_budget,
    ),
}
