"""Drawing memory as rows of labelled cells. One unit is one cell, and y runs downwards."""

from collections.abc import Sequence
from itertools import groupby

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from swiglu.bench import style

BLUE, ORANGE, GREEN, PURPLE, RED, IDLE = "#9CC8E4", "#F5D08A", "#9BD9C5", "#E8C0D6", "#F0A98A", "#F1F1F1"
TINTS = BLUE, ORANGE, GREEN, PURPLE

Cell = tuple[object, str]  # A cell is a label and a colour.


def canvas(left: float, right: float, bottom: float, inches: float, note: str) -> Axes:
    """A blank figure, `inches` tall, with `note` as its caption."""
    style.use()
    figure, axes = plt.subplots(figsize=(7.2, inches))
    axes.set(xlim=(left, right), ylim=(bottom, -0.1))
    axes.set_axis_off()
    style.caption(figure, note)
    return axes


def strip(axes: Axes, x: float, y: float, cells: Sequence[Cell], size: float = 8, merge: bool = False) -> None:
    """Cells side by side. With `merge`, equal neighbours share one box."""
    for (label, colour), width in (
        [(c, len(list(run))) for c, run in groupby(cells)] if merge else [(c, 1) for c in cells]
    ):
        axes.add_patch(Rectangle((x, y), width, 1, facecolor=colour, edgecolor="white", linewidth=1.2))
        text(axes, x + width / 2, y + 0.5, str(label), "center", size)
        x += width


def text(axes: Axes, x: float, y: float, words: str, align: str = "left", size: float = 9) -> None:
    axes.text(x, y, words, ha=align, va="center_baseline" if "\n" not in words else "center", fontsize=size)


def arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": style.GREY, "shrinkA": 1, "shrinkB": 1})


def fences(axes: Axes, xs: Sequence[float], top: float, bottom: float) -> None:
    """Vertical lines, where sectors or vectors begin."""
    axes.vlines(xs, top - 0.15, bottom + 0.15, color=style.INK, linewidth=1)
