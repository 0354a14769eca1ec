"""Diagrams for chapter 07."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np

from swiglu.bench import style
from swiglu.bench.style import BLUE, GREEN, GREY, ORANGE, PURPLE
from swiglu.course.alt_text import described
from swiglu.course.figures.sketch import arrow, box, canvas, label
from swiglu.course.profiles.charts import H100, modelled
from swiglu.course.tracing.memory import Ledger

MIB = 2**20


@described
def dataflow() -> None:
    """The tensors of a step, and which of the forward's the backward needs."""
    axes = canvas(3.1)
    columns = (0.7, 2.45, 4.35, 6.2)
    rows = {2.45: ("x", "gate, up", "y", "out"), 0.35: ("dx", "d_gate, d_up", "dy", "d_out")}
    steps = "2 GEMMs", "elementwise", "1 GEMM"
    for bottom, names in rows.items():
        for column, name, color in zip(columns, names, (GREEN, BLUE, BLUE, GREEN), strict=True):
            box(axes, (column - 0.47, bottom), (0.94, 0.36), name, color)
        for left, right, step in zip(columns, columns[1:], steps, strict=False):
            ends = (left + 0.5, bottom + 0.18), (right - 0.5, bottom + 0.18)
            arrow(axes, *ends, heads="-|>" if bottom > 1 else "<|-")
            label(axes, ((left + right) / 2, bottom + (0.47 if bottom > 1 else -0.12)), step, GREY, font=8)
    for left, right, name in ((0.7, 2.45, "dw_gate, dw_up\n2 GEMMs"), (4.35, 6.2, "dw_down\n1 GEMM")):
        middle = (left + right) / 2
        box(axes, (middle - 0.6, 1.35), (1.2, 0.46), name, PURPLE)
        arrow(axes, (left, 2.42), (middle - 0.2, 1.84), ORANGE)
        arrow(axes, (right, 0.74), (middle + 0.2, 1.32))
    arrow(axes, (2.6, 2.42), (3.4, 0.6), ORANGE)
    label(axes, (7.1, 2.1), "orange: needs a tensor\nfrom the forward pass", ORANGE, font=8, align="right")


@described
def chunks() -> None:
    """The two ways to cut [tokens, width], and what each leaves to be summed."""
    axes = canvas(2.9)
    for left, title in ((0.2, "Chunks of tokens"), (3.9, "Chunks of the width")):
        by_tokens = left < 1
        label(axes, (left, 2.75), title, font=10, align="left")
        for corner, size in (
            ((left, 1.2), (0.6, 1.2)),
            ((left + 0.8, 1.2), (2.1, 1.2)),
            ((left + 0.8, 0.4), (2.1, 0.6)),
        ):
            box(axes, corner, size, fill=0.05)
        if by_tokens:
            box(axes, (left + 0.8, 1.8), (2.1, 0.3), "one chunk", BLUE, fill=0.4)
            box(axes, (left, 1.8), (0.6, 0.3), "done", GREEN, fill=0.4)
            box(axes, (left + 0.8, 0.4), (2.1, 0.6), "+= a partial sum", ORANGE, fill=0.3)
        else:
            box(axes, (left + 1.32, 1.2), (0.52, 1.2), "one\nchunk", BLUE, fill=0.4)
            box(axes, (left + 1.32, 0.4), (0.52, 0.6), "done", GREEN, fill=0.4)
            box(axes, (left, 1.2), (0.6, 1.2), "+= a\npartial\nsum", ORANGE, fill=0.3)
        label(axes, (left + 0.3, 2.5), "dx")
        label(axes, (left + 1.85, 2.5), "gate, up, y  [tokens, width]")
        label(axes, (left + 1.85, 0.26), "each of the three weight gradients")


@described
def memory(books: Mapping[str, Ledger]) -> None:
    """Bytes held against modelled time in each pass, and what is saved between the two."""
    style.use()
    figure, (forward, between, backward) = plt.subplots(1, 3, figsize=(7.2, 3.9), sharey=True, width_ratios=(3, 1, 7))
    _, bandwidth, peak = H100
    for index, (name, book) in enumerate(books.items()):
        width = max(1.2, 3.6 - 1.2 * index)  # Each line is thinner than the last, so that lines that coincide all show.
        for axes, entries in ((forward, book.entries[: book.forward]), (backward, book.entries[book.forward :])):
            ends = np.cumsum([0, *(max(e.flops / peak, e.moved / bandwidth) / 1e9 for e in entries)])
            held = [entry.held / MIB for entry in entries]
            axes.plot(ends, held + held[-1:] or [0], drawstyle="steps-post", linewidth=width)
            axes.set_xlabel("ms")
        text = f"{name}: peak {book.peak / MIB:,.0f}"
        between.plot([0, 1], [book.saved / MIB] * 2, linewidth=width, label=text, clip_on=False, zorder=3)
    for axes, title in ((forward, "forward"), (between, "saved"), (backward, "backward")):
        axes.set_title(title, fontsize=10)
        axes.grid(axis="y")
    forward.set(ylabel="MiB held", ylim=0)
    between.set_xticks([])
    figure.legend(loc="outside upper center", ncols=3)
    modelled("a ledger, with each operation at the H100's data-sheet limit")


@described
def allocations(histories: Mapping[str, Sequence[int]]) -> None:
    """Bytes held after each allocation and release, in a panel for each history."""
    style.use()
    figure, panels = plt.subplots(2, (len(histories) + 1) // 2, figsize=(7.2, 4.2), sharey=True)
    for axes, (name, history) in zip(panels.flat, histories.items(), strict=False):
        axes.stairs(np.divide(history, MIB), fill=True, color=style.SKY)
        axes.set_title(f"{name}: peak {max(history) / MIB:,.0f}", fontsize=9)
        axes.set_xticks([])
        axes.grid(axis="y")
    for axes in panels[-1]:
        axes.set_xlabel("allocations and releases")
    figure.supylabel("MiB held", fontsize=10)
