"""Diagrams for chapter 06."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from swiglu.bench import style
from swiglu.bench.style import BLUE, GREEN, GREY, ORANGE, PURPLE
from swiglu.course.alt_text import described
from swiglu.course.figures.sketch import arrow, box, canvas, label
from swiglu.course.profiles.charts import modelled


@described
def tiling() -> None:
    """One tile of the GEMM, and the strips and blocks that feed it."""
    axes = canvas(3.5)
    for corner, size in (((0.7, 0.2), (1.4, 1.4)), ((2.3, 1.8), (2.1, 1.4)), ((2.3, 0.2), (2.1, 1.4))):
        box(axes, corner, size, fill=0.05)
    for step in range(4):
        fill = 0.8 if step == 1 else 0.2
        box(axes, (0.7 + 0.35 * step, 0.9), (0.35, 0.35), color=GREEN, fill=fill)
        box(axes, (3.35, 2.85 - 0.35 * step), (0.35, 0.35), color=BLUE, fill=fill)
    box(axes, (3.35, 0.9), (0.35, 0.35), color=PURPLE, fill=0.8)
    arrow(axes, (0.75, 0.76), (2.05, 0.76), GREEN)
    arrow(axes, (3.85, 3.15), (3.85, 1.85), BLUE)
    names = {(1.4, 0.4): "x  [M, K]", (2.82, 2.1): "w.T  [K, N]", (3.0, 0.4): "x @ w.T  [M, N]"}
    for at, text in (names | {(0.5, 1.07): "BM", (1.22, 1.36): "BK", (3.52, 3.32): "BN", (3.17, 2.67): "BK"}).items():
        label(axes, at, text)
    label(
        axes, (4.7, 2.5), "A program loops over K.\nAt each step it loads one block\nof x and one of w,", align="left"
    )
    label(
        axes, (4.7, 1.07), "and adds their product to its tile,\nwhich stays in registers\nuntil the end.", align="left"
    )


def _lanes(axes: Axes, top: float, title: str, names: Sequence[str]) -> None:
    label(axes, (0.1, top), title, font=10, align="left")
    for lane, name in enumerate(names):
        label(axes, (1.15, top - 0.33 - 0.32 * lane), name, GREY, align="right")


def _busy(axes: Axes, top: float, lane: int, start: float, length: float, text: str, color: str) -> None:
    box(axes, (1.25 + start, top - 0.46 - 0.32 * lane), (length, 0.26), text, color, font=8, fill=0.3)


def _time(axes: Axes) -> None:
    arrow(axes, (1.25, 0.25), (7.0, 0.25), GREY)
    label(axes, (7.0, 0.1), "time (a sketch, not to scale)", GREY, font=8, align="right")


@described
def pipeline() -> None:
    """Loads and dots, one after the other and then pipelined."""
    axes = canvas(3.3)
    _lanes(axes, 3.1, "One stage: load, wait, multiply", ["buffer", "tensor cores"])
    for step in range(4):
        _busy(axes, 3.1, 0, 1.425 * step, 0.95, f"load {step}", GREEN)
        _busy(axes, 3.1, 1, 1.425 * step + 0.95, 0.475, f"dot {step}", BLUE)
    _lanes(
        axes, 1.9, "Three stages: two loads are always on their way", [*(f"buffer {n}" for n in "ABC"), "tensor cores"]
    )
    for step in range(10):
        _busy(axes, 1.9, step % 3, 0.475 * step, 0.95, f"load {step}", GREEN)
        _busy(axes, 1.9, 3, 0.475 * step + 0.95, 0.475, f"dot {step}", BLUE)
    _time(axes)


@described
def persistence() -> None:
    """Two tiles on one SM, by two programs and by one."""
    axes = canvas(3.2)
    for top, title, period in ((3.0, "A program for each tile", 2.85), (1.55, "One persistent program", 2.25)):
        _lanes(axes, top, title, ["first loads", "tensor cores", "epilogue"])
        for tile in range(2):
            _busy(axes, top, 0, period * tile, 0.6, f"tile {tile}", GREEN)
            _busy(axes, top, 1, period * tile + 0.6, 1.65, f"K loop of tile {tile}", BLUE)
            _busy(axes, top, 2, period * tile + 2.25, 0.6, f"tile {tile}", PURPLE)
    _time(axes)


@described
def wide() -> None:
    """One descriptor over both weights, and one accumulator for both GEMMs."""
    axes = canvas(2.7)
    for bottom, name, color in ((1.5, "w_gate", BLUE), (0.3, "w_up", ORANGE)):
        box(axes, (0.75, bottom), (1.2, 0.9), color=color, fill=0.08)
        label(axes, (1.15, bottom + 0.15), name)
        box(axes, (1.5, bottom + 0.35), (0.25, 0.4), color=color, fill=0.7)
        middle = 1.35 if name == "w_gate" else 0.95
        box(axes, (2.95, middle), (0.25, 0.4), color=color, fill=0.7)
        arrow(axes, (1.8, bottom + 0.55), (2.9, middle + 0.2), color)
    arrow(axes, (0.67, 2.4), (0.67, 1.2), heads="<|-|>")
    label(axes, (0.05, 1.8), "distance", align="left")
    label(axes, (1.35, 2.55), "global memory: [2, N, K]")
    label(axes, (3.1, 2.3), "one copy to\nshared memory")
    label(axes, (3.1, 0.6), "[2·BN, BK]")
    arrow(axes, (3.3, 1.35), (4.5, 1.35))
    label(axes, (3.9, 1.52), "one tl.dot")
    box(axes, (4.6, 0.8), (1.1, 1.1), "gate", BLUE)
    box(axes, (5.7, 0.8), (1.1, 1.1), "up", ORANGE)
    label(axes, (5.7, 2.3), "one accumulator in registers")
    label(axes, (5.7, 0.6), "[BM, 2·BN]")


@described
def first_waves(orders: Mapping[str, Sequence[tuple[int, int]]], size: int) -> None:
    """The tiles in the first three waves of programs, in each order."""
    style.use()
    _, panels = plt.subplots(1, len(orders), figsize=(7.2, 2.9), sharey=True)
    for axes, (name, order) in zip(panels, orders.items(), strict=True):
        waves = np.zeros(np.max(order, axis=0) + 1)
        waves[tuple(np.transpose(order))] = np.arange(len(order)) // size
        axes.imshow(waves, ListedColormap([BLUE, ORANGE, GREEN, style.PALE]), vmin=0, vmax=3, interpolation="nearest")
        axes.set(title=name, xlabel="tile column: 2 strips of weights")
    panels[0].set_ylabel("tile row: 1 strip of x")
    modelled(f"the first three waves of {size} tiles of y, in blue, orange and green")


@described
def transposed() -> None:
    """Where the padding goes when there are few tokens."""
    axes = canvas(2.3)
    label(axes, (1.8, 2.15), "x @ w.T: tokens are padded to 64 rows", font=10)
    box(axes, (0.5, 0.3), (1.1, 1.5), "padding", fill=0.08)
    box(axes, (0.5, 1.72), (1.1, 0.08), color=GREEN, fill=0.8)
    label(axes, (0.35, 1.76), "x")
    label(axes, (1.75, 1.25), "@")
    box(axes, (1.9, 0.7), (1.4, 1.1), "w.T", BLUE)
    label(axes, (5.4, 2.15), "w @ x.T: weights fill the 64 rows", font=10)
    box(axes, (4.4, 0.3), (1.1, 1.5), "w", BLUE)
    label(axes, (5.65, 1.25), "@")
    box(axes, (5.8, 0.7), (0.38, 1.1), fill=0.08)
    box(axes, (5.8, 0.7), (0.08, 1.1), color=GREEN, fill=0.8)
    label(axes, (5.7, 0.45), "x.T, padded to 16", align="left")
