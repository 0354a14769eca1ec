"""Chapter 12's diagrams and plots."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor

from swiglu.bench import style
from swiglu.course.alt_text import described
from swiglu.course.figures import sketch
from swiglu.course.figures.cells import BLUE, GREEN, IDLE, ORANGE, RED, TINTS, Cell, arrow, canvas, fences, strip, text


@described
def formats() -> None:
    """The bits of bfloat16 and of the two FP8 formats."""
    axes = canvas(-2.4, 16.1, 3.7, 1.5, "Diagram: each field, with its number of bits")
    for row, (name, exponent, fraction) in enumerate([("bfloat16", 8, 7), ("e5m2", 5, 2), ("e4m3", 4, 3)]):
        y = 1.3 * row
        text(axes, -0.3, y + 0.5, name, "right")
        cells = [
            ("±", RED),
            *[(f"exponent: {exponent}", BLUE)] * exponent,
            *[(f"fraction: {fraction}", GREEN)] * fraction,
        ]
        strip(axes, 0, y, cells, merge=True)


@described
def number_line() -> None:
    """Every positive number of each one-byte format."""
    style.use()
    figure, axes = plt.subplots(figsize=(7.2, 2.3))
    codes = torch.arange(1, 128, dtype=torch.uint8)
    dtypes = {"int8": torch.int8, "e5m2": torch.float8_e5m2, "e4m3": torch.float8_e4m3fn}
    for row, dtype in enumerate(dtypes.values()):
        values = codes.view(dtype).float()
        values = values[values.isfinite()]
        normal = torch.finfo(dtype).smallest_normal if dtype.is_floating_point else 0
        colors = [style.ORANGE if value < normal else style.BLUE for value in values]
        axes.vlines(values, row - 0.3, row + 0.3, colors=colors, linewidth=0.8)
        axes.text(values[0].item() / 1.3, row, f"{values[0]:.2g}", ha="right", va="center", fontsize=9)
        axes.text(values[-1].item() * 1.3, row, f"{values[-1]:g}", va="center", fontsize=9)
    axes.set(xscale="log", xlim=(8e-7, 8e5), yticks=range(3), yticklabels=list(dtypes))
    axes.minorticks_off()
    style.caption(figure, "Every positive finite value, on a logarithmic axis. Subnormals are orange")


@described
def windows(y: Tensor, scales: Mapping[str, float]) -> None:
    """The magnitudes of y, under the range that e4m3 covers with each scale."""
    style.use()
    figure, (above, below) = plt.subplots(2, figsize=(7.2, 3.6), sharex=True, height_ratios=(2, 3))
    for row, scale in enumerate(scales.values()):
        for low, high, color, name in (2**-9, 2**-6, ORANGE, "sub-\nnormal"), (2**-6, 448, BLUE, "normal"):
            above.barh(-row, (high - low) * scale, 0.85, low * scale, color=color)
            above.text((low * high) ** 0.5 * scale, -row, name, ha="center", va="center", fontsize=7)
    above.set_yticks(-np.arange(len(scales)), list(scales))
    below.hist(y.abs().flatten(), np.geomspace(1e-6, 1e4, 81).tolist(), color=style.GREY, log=True)
    below.set(xscale="log", xlim=(1e-6, 1e4), ylim=(0.5, None), xlabel="|y|", ylabel="elements")
    style.caption(figure, "Activations of SmolLM2-135M-Instruct, layer 11")


@described
def reduction() -> None:
    """Twelve tiles' maxima, on their way through three programs to one address."""
    tiles = [3, 1, 4, 2, 9, 2, 6, 5, 3, 5, 8, 7]
    axes = canvas(-4.6, 12.1, 7.1, 2.7, "Diagram: colours are programs")
    for y, words in (0.5, "each tile's amax"), (3.5, "each program's,\nin registers"), (6.5, "in memory"):
        text(axes, -0.3, y, words, "right")
    strip(axes, 0, 0, [(value, TINTS[tile % 3]) for tile, value in enumerate(tiles)], 9)
    for program in range(3):
        middle = 2 + 4 * program
        strip(axes, middle - 0.5, 3, [(max(tiles[program::3]), TINTS[program])], 9)
        for tile in range(program, len(tiles), 3):
            arrow(axes, (tile + 0.5, 1), (middle + (tile // 3 - 1.5) / 4, 3))
        arrow(axes, (middle, 4), (5.6 + 0.4 * program, 6))
    strip(axes, 5.5, 6, [(max(tiles), IDLE)], 9)
    text(axes, 8.6, 5.6, "three atomics, in any order")


@described
def stream(runs: Mapping[str, Sequence[tuple[float, float]]]) -> None:
    """A panel for each run of (expected, actual) scales."""
    style.use()
    figure, panels = plt.subplots(len(runs), figsize=(7.2, 0.8 + 1.7 * len(runs)), sharex=True, sharey=True)
    for axes, (title, run) in zip(panels, runs.items(), strict=True):
        expected, actual = np.array(run).T
        clipped = np.flatnonzero(actual > expected)
        axes.plot(actual, color=style.GREY, linewidth=1, label="actual")
        axes.plot(expected, drawstyle="steps-mid", color=style.BLUE, linewidth=1.4, label="expected")
        axes.plot(clipped, actual[clipped], "x", color=style.RED, label="clipped")
        axes.set(yscale="log", ylabel="scale", title=f"{title}: clips on {len(clipped)} of {len(run)} steps")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    panels[-1].set_xlabel("step")
    style.caption(figure, "Simulated: real activations of SmolLM2-135M-Instruct, times an invented drift")


@described
def scales() -> None:
    """Scales that are constant along K, and so can wait for the epilogue."""
    axes = sketch.canvas(2.9)
    sketch.box(axes, (1.0, 0.15), (1.4, 1.1), fill=0.05)
    sketch.box(axes, (2.6, 1.45), (1.8, 1.0), fill=0.05)
    sketch.box(axes, (2.6, 0.15), (1.8, 1.1), fill=0.05)
    for corner, size in ((1.0, 0.8), (1.4, 0.2)), ((0.7, 0.8), (0.2, 0.2)):
        sketch.box(axes, corner, size, color=style.GREEN, fill=0.5)
    for corner, size in ((3.8, 1.45), (0.2, 1.0)), ((3.8, 2.55), (0.2, 0.2)):
        sketch.box(axes, corner, size, color=style.BLUE, fill=0.5)
    sketch.box(axes, (3.8, 0.8), (0.2, 0.2), color=style.PURPLE, fill=0.8)
    names = {(1.7, 0.45): "x  [M, K]", (3.2, 1.95): "w.T  [K, N]", (3.3, 0.45): "x @ w.T  [M, N]"}
    for at, words in (names | {(0.38, 0.9): "its\nscale", (3.45, 2.65): "its scale"}).items():
        sketch.label(axes, at, words)
    sketch.label(axes, (4.7, 1.95), "Every term of one sum comes\nfrom one row of x\nand one row of w,", align="left")
    sketch.label(
        axes, (4.7, 0.8), "so all have the same two scales.\nMultiply by them once,\nafter the loop.", align="left"
    )


@described
def truncation() -> None:
    """A small term that lies wholly below the bits that the sum keeps."""
    axes = canvas(-5.4, 24.1, 5.2, 1.8, "Diagram: binary digits, lined up for adding")
    for row, (name, value) in enumerate({"the sum, 65536": 65536, "a term, 1": 1, "a term, 13": 13}.items()):
        cells: list[Cell] = [(digit, BLUE if i < 14 else RED) for i, digit in enumerate(f"{value << 7:024b}")]
        text(axes, -0.4, 1.3 * row + 1.8, name, "right")
        strip(axes, 0, 1.3 * row + 1.3, cells)
    text(axes, 7, 0.5, "14 bits are kept", "center")
    text(axes, 19, 0.5, "dropped, though float32 has them", "center")
    fences(axes, [14], 1.3, 4.9)


@described
def accumulation(rows: Sequence[Mapping]) -> None:
    """The errors of an FP8 GEMM against K, in a panel for each kind of data."""
    style.use()
    kinds = list(dict.fromkeys(row["data"] for row in rows))
    _, panels = plt.subplots(1, len(kinds), figsize=(7.2, 3.5), sharey=True)
    for axes, kind in zip(panels, kinds, strict=True):
        own = [row for row in rows if row["data"] == kind]
        ks = [row["K"] for row in own]
        for name, marker in zip([key for key in own[0] if key not in ("data", "K")], style.MARKERS, strict=False):
            axes.plot(ks, [100 * row[name] for row in own], marker=marker, label=name)
        axes.set(xscale="log", yscale="log", xlabel="K", title=f"{kind} data")
        axes.set_xticks(ks, [str(k) for k in ks], fontsize=9)
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}%")
        axes.grid(axis="y")
    panels[0].set_ylabel("error ÷ size of the result")
    panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
