"""The diagrams of chapter 01."""

import torch
import torch.nn.functional as F

from swiglu.bench import style
from swiglu.course.alt_text import described
from swiglu.course.figures.sketch import arrow, box, canvas, label


@described
def mlp() -> None:
    """The tensors of a gated MLP, and the operations between them."""
    axes = canvas(2.3)
    for left, bottom, name in (0.05, 0.85, "x"), (6.55, 0.85, "out"):
        box(axes, (left, bottom), (0.6, 0.6), name, font=10)
        label(axes, (left + 0.3, bottom - 0.13), "hidden", style.GREY, 8)
    for left, bottom, name in (1.5, 1.5, "gate"), (1.5, 0.3, "up"), (4.45, 0.85, "y"):
        box(axes, (left, bottom), (1.3, 0.6), name, style.BLUE, 10)
        label(axes, (left + 0.65, bottom - 0.13), "width", style.GREY, 8)
    box(axes, (3.1, 0.95), (1.1, 0.4), "silu(gate) · up", style.ORANGE, fill=0.35)
    label(axes, (3.8, 1.5), "SwiGLU", font=10)
    for start, end in [
        ((0.65, 1.3), (1.5, 1.8)),
        ((0.65, 1.0), (1.5, 0.6)),
        ((2.8, 1.8), (3.3, 1.35)),
        ((2.8, 0.6), (3.3, 0.95)),
        ((4.2, 1.15), (4.45, 1.15)),
        ((5.75, 1.15), (6.55, 1.15)),
    ]:
        arrow(axes, start, end)
    for at, name in ((0.92, 1.75), "w_gate"), ((1.05, 0.58), "w_up"), ((6.13, 1.32), "w_down"):
        label(axes, at, name)
    label(axes, (7.15, 0.17), "Every tensor has one row for each token.", style.GREY, 8, "right")


@described
def formats() -> None:
    """The bits of three floating-point formats."""
    axes, bit = canvas(1.75), 0.19
    for row, (name, exponent, fraction) in enumerate([("float32", 8, 23), ("bfloat16", 8, 7), ("float16", 5, 10)]):
        bottom, left = 1.15 - 0.5 * row, 0.95
        label(axes, (0.85, bottom + 0.16), name, font=10, align="right")
        for bits, text, color in (
            (1, "±", style.GREY),
            (exponent, f"exponent: {exponent}", style.ORANGE),
            (fraction, f"fraction: {fraction}", style.BLUE),
        ):
            box(axes, (left, bottom), (bits * bit, 0.32), text, color)
            left += bits * bit
    label(axes, (1.9, 1.6), "sets the range", style.GREY)
    label(axes, (4.85, 1.6), "sets the precision", style.GREY)


@described
def rounding(gate: float, up: float) -> None:
    """Where one element lands among the bfloat16 values, when it is rounded once and when it is rounded twice."""
    silu = F.silu(torch.tensor(gate, dtype=torch.float64))
    exact, detour = silu * up, silu.bfloat16().double() * up
    nearest = exact.bfloat16()
    values = (nearest.view(torch.int16) + torch.arange(-2, 3, dtype=torch.int16)).view(torch.bfloat16).tolist()
    axes = canvas(2.1)

    def place(value: float | torch.Tensor) -> float:
        return 0.6 + 6 * (float(value) - values[0]) / (values[-1] - values[0])

    axes.plot([0.2, 7], [1, 1], color=style.GREY, linewidth=1)
    for value in values:
        axes.plot(place(value), 1, "o", color=style.INK)
        label(axes, (place(value), 0.8), f"{value:.4f}", font=8)
    for before, height, color, text in (
        (exact, 1.75, style.BLUE, "the exact answer, rounded"),
        (detour, 0.35, style.ORANGE, "silu(gate) rounded, times up, rounded again"),
    ):
        side = 1 if height > 1 else -1
        axes.plot([place(before)] * 2, [1, height], ":", color=color)
        axes.plot(place(before), 1, "|", color=color, markersize=12, markeredgewidth=2)
        arrow(axes, (place(before), height), (place(before.bfloat16()), 1.08 if side > 0 else 0.7), color)
        label(axes, (place(before), height + 0.14 * side), text)
    arrow(axes, (place(values[0]), 1.25), (place(values[1]), 1.25), style.GREY, "<|-|>")
    label(axes, (place((values[0] + values[1]) / 2), 1.4), "1 ULP")
