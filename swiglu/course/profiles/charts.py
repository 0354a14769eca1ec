"""Ladder, sweep and roofline charts. Each opens a pyplot figure that says where its numbers come from."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from swiglu.bench import style
from swiglu.bench.charts import draw_bars, plain_log_ticks

Roof = tuple[str, float, float]  # These are a GPU's name, its TB/s and its TFLOP/s.
H100: Roof = ("H100 SXM data sheet, bfloat16", 3.35, 989)


def ladder(
    values: Mapping[str, float], *, source: str, unit: str = "µs", highlight: Sequence[str] = (), title: str = ""
) -> None:
    """One bar for each version, in order from the top.

    Args:
        values: {version: value}, in the order of the bars.
        source: Where the numbers come from, for the caption.
        unit: The label of the horizontal axis.
        highlight: The versions to draw in colour. By default all are.
        title: The chart's title.
    """
    axes = _open(title, source, height=1.1 + 0.34 * len(values))
    draw_bars(axes, values, highlight or list(values))
    axes.set_xlabel(unit)


def sweep(
    lines: Mapping[str, Mapping[float, float]], *, x: str, y: str, source: str, title: str = "", log_y: bool = True
) -> None:
    """One line for each contender, through its {x: y} points.

    Args:
        lines: {contender: {x: y}}.
        x: The label of the horizontal axis, which is logarithmic.
        y: The label of the vertical axis.
        source: Where the numbers come from, for the caption.
        title: The chart's title.
        log_y: Make the vertical axis logarithmic too. Otherwise it starts at zero.
    """
    axes = _open(title, source)
    for index, (name, points) in enumerate(lines.items()):
        xs = sorted(points)
        # Hollow markers of different shapes stay visible where contenders tie.
        axes.plot(xs, [points[x] for x in xs], marker=_marker(index), fillstyle="none", markersize=7, label=name)
    axes.set(xscale="log", xlabel=x, ylabel=y)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    if log_y:
        axes.set_yscale("log")
        plain_log_ticks(axes)
    else:
        axes.set_ylim(bottom=0)
        axes.grid(axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def roofline(
    points: Mapping[str, Sequence[tuple[float, float]]], *, source: str, roof: Roof = H100, title: str = ""
) -> None:
    """Each contender's (FLOPs per byte, TFLOP/s) points, under the limits of memory and of arithmetic.

    Args:
        points: {contender: [(arithmetic intensity, TFLOP/s), ...]}.
        source: Where the numbers come from, for the caption.
        roof: A GPU's name, its memory bandwidth in TB/s and its peak in TFLOP/s.
        title: The chart's title.
    """
    axes = _open(title, source)
    name, bandwidth, peak = roof
    ridge = peak / bandwidth
    intensities = [ridge, *(intensity for own in points.values() for intensity, _ in own)]
    xs = [min(1, *intensities) / 2, ridge, max(intensities) * 4]
    label = f"{name}:\n{bandwidth:g} TB/s, {peak:g} TFLOP/s"
    axes.plot(xs, [min(peak, x * bandwidth) for x in xs], color=style.INK, linewidth=1.2, label=label)
    for index, (contender, own) in enumerate(points.items()):
        axes.plot(*zip(*own, strict=True), _marker(index), fillstyle="none", markersize=8, mew=1.6, label=contender)
    axes.set(xscale="log", yscale="log", xlabel="arithmetic intensity, FLOPs per byte", ylabel="TFLOP/s")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    plain_log_ticks(axes)
    axes.legend(loc="lower right")


def modelled(how: str) -> None:
    """Say under the current figure that it is modelled, and how.

    Args:
        how: The model, in a few words, which follow "Modelled:" in the caption.
    """
    caption(f"Modelled: {how}")


def caption(source: str) -> None:
    style.caption(plt.gcf(), source)


def _open(title: str, source: str, height: float = 3.8) -> Axes:
    style.use()
    _, axes = plt.subplots(figsize=(7.2, height))
    axes.set_title(title)
    caption(source)
    return axes


def _marker(index: int) -> str:
    return style.MARKERS[index % len(style.MARKERS)]
