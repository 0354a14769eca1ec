"""Alt text for every figure: what its function's docstring says, then its titles, axes, bars and legend."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ParamSpec

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure, FigureBase

from swiglu.bench.tables import number

P = ParamSpec("P")


def described(draw: Callable[P, None]) -> Callable[P, None]:
    """The first line of the function's docstring begins the alt text of the pyplot figure that it draws."""
    summary = (inspect.getdoc(draw) or "").partition("\n")[0].replace("`", "")

    @functools.wraps(draw)
    def draw_and_label(*args: P.args, **kwargs: P.kwargs) -> None:
        draw(*args, **kwargs)
        plt.gcf().set_label(summary)

    return draw_and_label


def describe(figure: Figure) -> str:
    """Whole sentences, none of them twice, ending with the caption."""
    parts = [str(figure.get_label()), figure.get_suptitle()]
    for axes in figure.axes:
        parts += [axes.get_title("left"), axes.get_title(), _plotted(axes)]
        if legend := axes.get_legend():
            parts.append("Legend: " + "; ".join(text.get_text() for text in legend.get_texts()))
    parts.append(figure.get_supxlabel())
    sentences = (re.sub(r"\s+", " ", part).strip(" .") for part in parts)
    return " ".join(f"{sentence}." for sentence in dict.fromkeys(sentences) if sentence)


def install() -> None:
    """In a notebook, show each figure with its alt text, which also replaces "<Figure size ...>" as its plain text."""
    from IPython import get_ipython

    if shell := get_ipython():
        # IPython drops the formatters of Figure whenever a backend starts, but keeps those of its base class.
        shell.display_formatter.mimebundle_formatter.for_type(FigureBase, _bundle)


def _bundle(figure: Figure) -> tuple[dict[str, Any], dict[str, Any]]:
    text = describe(figure)
    return ({"text/plain": text}, {"image/png": {"alt": text}}) if text else ({}, {})


def _plotted(axes: Axes) -> str:
    if not axes.axison:
        return ""
    x, y = axes.get_xlabel(), axes.get_ylabel()
    match axes.containers:
        case [BarContainer(orientation="horizontal") as bars] if len(bars) == len(axes.get_yticks()):
            named = zip(axes.get_yticklabels(), bars, strict=True)
            values = "; ".join(f"{name.get_text()}: {number(bar.get_width())}" for name, bar in named)
            return f"Bar chart ({x}). {values}" if x else f"Bar chart. {values}"
    return f"Plot of {y} against {x}" if x and y else f"Axis: {x or y}" if x or y else ""
