"""One look for every figure, in the docs and in the course."""

from typing import Any

import matplotlib as mpl
from cycler import cycler
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#F0E442",
)
INK, GREY, PALE = "#222222", "#777777", "#E6E6E6"
COLORS = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, INK, GREY)
MARKERS = "osD^vPX*"

RC: dict[Any, Any] = {
    "figure.figsize": (7.2, 3.6),
    "figure.dpi": 90,
    "figure.facecolor": "white",  # A white ground keeps the figure legible on a dark page.
    "figure.constrained_layout.use": True,
    "savefig.dpi": "figure",
    "font.size": 10,
    "text.color": INK,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": PALE,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.8,
    "lines.markersize": 5,
}


def use() -> None:
    """Draw every later figure in this style. `matplotlib.rc_context(RC)` does so for one block."""
    mpl.rcParams.update(RC)


def caption(figure: Figure, text: str) -> None:
    """Say under a figure where its numbers come from: measured now, recorded or modelled."""
    figure.supxlabel(text, x=0.995, ha="right", fontsize=8, color=GREY, parse_math=False)
