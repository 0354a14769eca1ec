"""Chapter 09's diagrams."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np

from swiglu.bench import style
from swiglu.course.alt_text import described
from swiglu.course.figures import sketch
from swiglu.course.figures.cells import BLUE, GREEN, IDLE, ORANGE, RED, canvas, fences, strip, text


@described
def units() -> None:
    """What one SM can do in a clock cycle."""
    axes = canvas(-0.3, 40, 5.8, 1.6, "Diagram: results in one clock cycle of one H100 SM")
    for x, columns, colour, name in ((0, 32, BLUE, "128 multiply-adds"), (34, 4, ORANGE, "16 on SFUs")):
        text(axes, x, 0.6, name)
        for row in range(4):
            strip(axes, x, 1.4 + row, [("", colour)] * columns)


@described
def packed() -> None:
    """Two bfloat16 numbers, upcast or left as they are."""
    axes = canvas(-7, 17.2, 4.2, 1.7, "Diagram: each outlined box is one 32-bit register")
    rows = {
        "as loaded": [[("gate[1]", ORANGE), ("gate[0]", BLUE)]],
        "for .f32: two instructions": [[("gate[0]", BLUE), ("zeros", IDLE)], [("gate[1]", ORANGE), ("zeros", IDLE)]],
        "for .bf16x2: one": [[("gate[1]", ORANGE), ("gate[0]", BLUE)]],
    }
    for row, (name, registers) in enumerate(rows.items()):
        y = 1.5 * row
        text(axes, -0.4, y + 0.5, name, "right")
        for i, halves in enumerate(registers):
            strip(axes, 9 * i, y, [half for half in halves for _ in range(4)], merge=True)
            axes.plot(9 * i + np.array([0, 8, 8, 0, 0]), y + np.array([0, 0, 1, 1, 0]), color=style.INK, linewidth=0.8)


@described
def errors(lines: Mapping[str, Sequence[float]], first: float, last: float, x: str, y: str, title: str) -> None:
    """The worst error in each of some equal ranges of the input.

    The ranges run from `first` to `last`.
    """
    style.use()
    _, axes = plt.subplots(figsize=(7.2, 3.3))
    for name, worst in lines.items():
        edges = np.linspace(first, last, len(worst) + 1)
        axes.plot((edges[1:] + edges[:-1]) / 2, worst, label=name)
    axes.set(yscale="log", xlabel=x, ylabel=f"worst {y}", title=title)
    axes.grid(axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def count_in_doublings() -> None:
    """Label the current sweep at each doubling, with its times from zero."""
    axes = plt.gca()
    axes.set(xticks=[1, 2, 4, 8, 16], yscale="linear", ylim=(0, None))
    axes.minorticks_off()


@described
def rules() -> None:
    """Which of a primitive's rules is used when."""
    axes = sketch.canvas(1.9)
    sketch.box(axes, (0.1, 0.7), (1.1, 0.5), "Python:\nfast_tanh(x)")
    sketch.box(axes, (2.5, 0.7), (1.1, 0.5), "jaxpr:\nfast_tanh", style.BLUE)
    sketch.arrow(axes, (1.2, 0.95), (2.5, 0.95))
    sketch.label(axes, (1.85, 1.2), "abstract\nevaluation")
    for y, name, where in (
        (1.25, "XLA:\ntanh", "outside a kernel"),
        (0.15, "Mosaic GPU:\ntanh.approx.f32", "in a kernel"),
    ):
        sketch.box(axes, (5.6, y), (1.5, 0.5), name, style.GREEN)
        sketch.arrow(axes, (3.6, 0.95), (5.6, y + 0.25))
        sketch.label(axes, (4.5, y + 0.25), f"lowering,\n{where}")


@described
def race() -> None:
    """Two warps that swap values through memory, with and without a barrier."""
    axes = canvas(-3, 22.2, 7.6, 2.6, "Diagram: time runs to the right")
    load, store, wait = ("load gate and up", BLUE), ("store y", ORANGE), ("wait", IDLE)
    good, early = ("load partner", GREEN), ("too early!", RED)
    timelines = {
        "Without a barrier": [[load] * 6 + [store] * 3 + [early] * 4, [load] * 13 + [store] * 3 + [good] * 4],
        "With one": [[load] * 6 + [store] * 3 + [wait] * 7 + [good] * 4, [load] * 13 + [store] * 3 + [good] * 4],
    }
    for i, (name, warps) in enumerate(timelines.items()):
        text(axes, 0, 4 * i + 0.4, name)
        for warp, cells in enumerate(warps):
            text(axes, -0.3, 4 * i + 1.5 + 1.2 * warp, f"warp {warp}", "right")
            strip(axes, 0, 4 * i + 1 + 1.2 * warp, cells, merge=True)
    fences(axes, [16], 5, 7.2)
    text(axes, 16, 4.4, "barrier", "center")
