"""Diagrams for chapter 13."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt

from swiglu.bench import style
from swiglu.bench.style import BLUE, GREEN, GREY, ORANGE, SKY
from swiglu.course.alt_text import described
from swiglu.course.figures.sketch import arrow, box, canvas, label
from swiglu.course.profiles.charts import caption


@described
def layer() -> None:
    """A decoder layer, and the part of it that this book is about."""
    axes = canvas(1.75)
    parts = (("norm", 0.5), ("q, k, v\nGEMMs", 0.75), ("attention", 0.75), ("output\nGEMM", 0.7), ("norm", 0.5))
    ours = (("gate, up\nGEMMs", 0.8), ("activation", 0.8), ("down\nGEMM", 0.7))
    left, end, edges = 0.22, 0.02, []
    for index, (name, size) in enumerate(parts + ours):
        color = GREY if index < len(parts) else ORANGE if name == "activation" else BLUE
        box(axes, (left, 0.5), (size, 0.6), name, color, font=8.5)
        arrow(axes, (end, 0.8), (left, 0.8))
        edges.append(left)
        end = left + size
        # The larger gap leaves room for the two residual connections to meet.
        left = end + (0.36 if index == 3 else 0.13)
    arrow(axes, (end, 0.8), (left + 0.12, 0.8))
    for start, end in ((edges[0] - 0.16, edges[4] - 0.27), (edges[4] - 0.16, left - 0.04)):
        axes.plot([start, start, end], [0.8, 1.35, 1.35], color=GREY, linewidth=0.9)
        arrow(axes, (end, 1.35), (end, 0.84), GREY)
        label(axes, ((start + end) / 2, 1.48), "add the input", GREY, font=8)
    label(axes, ((edges[5] + left - 0.15) / 2, 0.28), "the MLP", BLUE)


@described
def shares(bars: Mapping[str, Mapping[str, float]], unit: str, source: str) -> None:
    """One bar for each version of a whole, cut into its parts."""
    style.use()
    _, axes = plt.subplots(figsize=(7.2, 1.5 + 0.45 * len(bars)))
    ends = [0.0] * len(bars)
    for part, color in zip(next(iter(bars.values())), (BLUE, ORANGE, "#B0B0B0"), strict=True):
        sizes = [bar[part] for bar in bars.values()]
        drawn = axes.barh(list(bars), sizes, left=ends, color=color, label=part)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    axes.bar_label(drawn, [f"{end:.1f}" for end in ends], padding=3, fontsize=9)
    axes.set(xlabel=unit, xlim=(0, 1.08 * max(ends)), ylim=(len(bars) - 0.5, -0.5))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    caption(source)


@described
def curves(losses: Mapping[str, Sequence[float]]) -> None:
    """Loss curves, and how far each is from the first."""
    style.use()
    _, (left, right) = plt.subplots(1, 2, figsize=(7.2, 3))
    first = next(iter(losses.values()))
    looks = ((GREY, "-", 4), (BLUE, "-", 1.4), (style.RED, "--", 1.4))
    for (name, values), (color, line, width) in zip(losses.items(), looks, strict=True):
        left.plot(values, line, color=color, linewidth=width, label=name, alpha=0.5 if values is first else 1)
        if values is not first:
            gaps = [max(abs(a - b), 1e-7) for a, b in zip(values, first, strict=True)]
            right.semilogy(gaps, line, color=color, linewidth=width)
    left.set(xlabel="step", title="Loss")
    right.set(xlabel="step", title=f"Gap to {next(iter(losses))}'s loss, cut off at 10⁻⁷")
    left.legend()
    caption("Computed by the cell above, in float32")


@described
def tensor_parallel() -> None:
    """An MLP's width, shared between two devices."""
    axes = canvas(2.5)
    box(axes, (0.1, 1.05), (0.45, 0.5), "x", GREEN)
    box(axes, (6.6, 1.05), (0.5, 0.5), "out", GREEN)
    for rank, (bottom, color) in enumerate(((1.5, BLUE), (0.3, SKY))):
        middle, half = bottom + 0.35, ("first", "second")[rank]
        label(axes, (1.0, bottom + 0.83), f"rank {rank}", align="left")
        box(axes, (1.0, bottom), (1.35, 0.7), f"{half} half of\nthe rows of\nw_gate and w_up", color, font=8.5)
        box(axes, (2.55, bottom + 0.1), (0.8, 0.5), f"{half}\nhalf of y", ORANGE, font=8.5)
        box(axes, (3.55, bottom), (1.1, 0.7), f"{half} half of\nthe columns\nof w_down", color, font=8.5)
        box(axes, (4.85, bottom + 0.1), (0.8, 0.5), "a term\nof out", GREEN, font=8.5)
        arrow(axes, (0.55, 1.3), (1.0, middle))
        for start in (2.35, 3.35, 4.65):
            arrow(axes, (start, middle), (start + 0.2, middle))
        arrow(axes, (5.65, middle), (6.6, 1.4 - 0.2 * rank), style.RED)
    label(axes, (5.85, 1.27), "all-reduce", style.RED)
