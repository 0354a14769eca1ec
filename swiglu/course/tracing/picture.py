"""Drawing which program touched which elements."""

import math
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import pyplot
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from swiglu.bench import style
from swiglu.course.tracing.bounds import program_name
from swiglu.course.tracing.traffic import Access, TensorTraffic

# These codes mark an element's owner. Each further group of programs that shares elements counts down from SHARED.
UNTOUCHED, SHARED = -1, -2
_WIDTH_INCHES = 7.2
_HUES = np.array([to_rgb(c) for c in (style.BLUE, style.ORANGE, style.GREEN, style.PURPLE, style.SKY, style.YELLOW)])
# There are seven tints, so that programs a power of two apart never get the same one.
_TINTS = np.concatenate([0.55 * _HUES + 0.45, [to_rgb("#E8A27A")]])
_SPECIAL = {UNTOUCHED: ("#F4F4F4", "untouched"), SHARED: ("#B5B5B5", "several programs")}


def draw(
    tensors: dict[str, TensorTraffic],
    *,
    programs: list[tuple[int, ...]],
    only: tuple[int, ...] | None,
    counts: bool,
    number_launches: bool,
    caption: str,
) -> Figure:
    """Draws a panel for each tensor's loads, and one for its stores, in each launch.

    A program's place in `programs` decides its colour, so that it has the same one in every picture of a trace.
    """
    panels = []
    for name, tensor in tensors.items():
        for kind in ("load", "store"):
            accesses = tensor.of(kind)
            for launch in sorted({access.launch for access in accesses}):
                title = f"{name}: {kind}s" + f" in launch {launch}" * number_launches
                chosen = [a for a in accesses if a.launch == launch and only in (None, a.program)]
                shape = tensor.shape or (1,)
                panels.append((title, (math.prod(shape[:-1]), shape[-1]), chosen))
    if not any(accesses for _, _, accesses in panels):
        raise ValueError("there is nothing to draw: no such program touched these tensors")

    # Wide tensors go one below the other, and squarer ones side by side.
    widest = max(columns / rows for _, (rows, columns), _ in panels)
    across = min(len(panels), 1 if widest > 4 else 2 if len(panels) == 4 else 3)
    down = math.ceil(len(panels) / across)
    height = max(_height(*shape, _WIDTH_INCHES / across) for _, shape, _ in panels)
    with mpl.rc_context(style.RC):
        figure, grid = pyplot.subplots(
            down, across, figsize=(_WIDTH_INCHES, down * (height + 0.6) + 0.5), squeeze=False
        )
        what = "how often each was touched" if counts else "the program that touched each"
        figure.set_label(f"The elements of {', '.join(tensors)}, coloured by {what}")
        shown: set[int] = set()
        most = max(_counts(shape, accesses).max() for _, shape, accesses in panels)
        for axes, (title, shape, accesses) in zip(grid.flat, panels, strict=False):
            if counts:
                colours = mpl.colormaps["viridis_r"].with_extremes(under=_SPECIAL[UNTOUCHED][0]).resampled(most)
                image = axes.imshow(_counts(shape, accesses), colours, vmin=0.5, vmax=most + 0.5, **_PIXELS)
            else:
                owners, labels = _owners(shape, accesses, programs)
                _paint(axes, owners, labels, (_WIDTH_INCHES / across - 0.5) / shape[1], height / shape[0])
                shown.update(np.unique(owners).clip(min=SHARED))
            axes.set_title(title, parse_math=False)
            axes.set_xticks(_ticks(shape[1], 8 if across == 1 else 5))
            axes.set_yticks(_ticks(shape[0], 8) if shape[0] > 1 else [])
            axes.spines[:].set_visible(True)
        for axes in grid.flat[len(panels) :]:
            axes.set_axis_off()
        if counts:
            figure.colorbar(image, ax=grid, label="times touched", ticks=MaxNLocator(integer=True, min_n_ticks=1))
        keys = [Patch(facecolor=c, edgecolor=style.GREY, label=text) for k, (c, text) in _SPECIAL.items() if k in shown]
        if keys:
            figure.legend(handles=keys, loc="outside upper right", ncols=2)
        style.caption(figure, caption)
    pyplot.close(figure)  # A notebook would otherwise show the figure twice.
    return figure


_PIXELS: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
_EDGES: dict[str, Any] = {"colors": "white", "linewidths": 1, "capstyle": "projecting"}


def _height(rows: int, columns: int, width: float) -> float:
    """A panel's height in inches. Elements are square where that is practical, and a few rows get room for labels."""
    return min(2.6, max(0.3, width * rows / columns, 0.16 * min(rows, 8)))


def _ticks(size: int, most: int) -> range:
    """Places at most `most` ticks at the multiples of a power of two, because that is where blocks begin."""
    return range(0, size, 2 ** max(0, math.ceil(math.log2(size / most))))


def _counts(shape: tuple[int, int], accesses: list[Access]) -> np.ndarray:
    counts = np.zeros(shape, int)
    for access in accesses:
        np.add.at(counts.reshape(-1), access.elements, 1)
    return counts


def _owners(shape: tuple[int, int], accesses: list[Access], programs: list[Any]) -> tuple[np.ndarray, dict[int, str]]:
    """A code for who touched each element, and each code's label. A lone program's code is its place in `programs`."""
    touched: dict[tuple[int, ...], list[np.ndarray]] = {}
    for access in accesses:
        touched.setdefault(access.program, []).append(access.elements)
    owners = np.full(math.prod(shape), UNTOUCHED)
    labels, sizes = {}, {}
    for place, program in enumerate(programs):
        if program not in touched:
            continue
        labels[place], sizes[place] = program_name(program).strip("()").replace(" ", ""), 1
        elements = np.concatenate(touched[program])
        before = owners[elements]
        for code in np.unique(before):
            joined = place if code == UNTOUCHED else SHARED - len(labels)
            if code != UNTOUCHED:
                sizes[joined] = sizes[code] + 1
                labels[joined] = f"{sizes[joined]} programs"
            owners[elements[before == code]] = joined
    return owners.reshape(shape), labels


def _paint(axes: Any, owners: np.ndarray, labels: dict[int, str], across: float, down: float) -> None:
    """`across` and `down` are the size of one element in inches."""
    colours = _TINTS[owners % len(_TINTS)]
    for code, (colour, _) in _SPECIAL.items():
        colours[owners.clip(min=SHARED) == code] = to_rgb(colour)
    axes.imshow(colours, **_PIXELS)
    vertical, horizontal = np.diff(owners, axis=1) != 0, np.diff(owners, axis=0) != 0
    if vertical.sum(axis=1).max() < 25 * across * owners.shape[1]:  # A finer pattern would drown in its outlines.
        edges = [[(x + 0.5, y - 0.5), (x + 0.5, y + 0.5)] for y, x in np.argwhere(vertical)]
        axes.add_collection(LineCollection(edges, **_EDGES), autolim=False)
    if horizontal.sum(axis=0).max() < 25 * down * owners.shape[0]:
        edges = [[(x - 0.5, y + 0.5), (x + 0.5, y + 0.5)] for y, x in np.argwhere(horizontal)]
        axes.add_collection(LineCollection(edges, **_EDGES), autolim=False)
    for code in np.unique(owners[owners != UNTOUCHED]):
        # The label goes in the first rectangle of the program's elements, if it fits there.
        mine, label = owners == code, labels[code]
        y, x = np.argwhere(mine)[0]
        width = np.argmin(np.append(mine[y, x:], False))
        height = np.argmin(np.append(mine[y:, x : x + width].all(axis=1), False))
        if width * across >= 0.075 * len(label) and height * down >= 0.11:
            axes.text(x + (width - 1) / 2, y + (height - 1) / 2, label, ha="center", va="center_baseline", fontsize=8)
