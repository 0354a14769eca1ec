"""Chapter 05's diagrams. Gates are blue and ups are orange."""

import matplotlib.pyplot as plt
import numpy as np
import torch

from swiglu.bench import style
from swiglu.course.alt_text import described
from swiglu.course.figures.cells import BLUE, IDLE, ORANGE, Cell, arrow, canvas, fences, strip, text
from swiglu.course.profiles.charts import modelled
from swiglu.layout import LAYOUTS, pack


def _row(layout: str, width: int) -> list[Cell]:
    numbers = pack(torch.arange(width), torch.arange(width, 2 * width), layout).tolist()
    return [(f"g{i}", BLUE) if i < width else (f"u{i - width}", ORANGE) for i in numbers]


@described
def layouts() -> None:
    """Where the gates and the ups lie in a row, in each layout."""
    axes = canvas(-2.6, 12.1, 4.1, 1.8, "Diagram: one token's row of h, for a width of 6")
    for row, layout in enumerate(LAYOUTS):
        text(axes, -0.2, 1.5 * row + 0.5, layout, "right")
        strip(axes, 0, 1.5 * row, _row(layout, 6), 9)


@described
def pairs() -> None:
    """One thread's 16 bytes of an interleaved tensor, fetched in two ways."""
    axes = canvas(-0.2, 19.2, 6.2, 2.3, "Diagram: one thread's share, in bfloat16")
    memory, registers = _row("interleaved", 4), _row("gate_up", 4)
    for x, title in ((0, "Stride 2: eight loads of 2 bytes"), (11, "Pairs: one load of 16 bytes")):
        text(axes, x, 0.3, title, size=10)
        strip(axes, x, 1, memory)
        strip(axes, x, 5, registers)
    for i, cell in enumerate(memory):
        arrow(axes, (i + 0.5, 2), (registers.index(cell) + 0.5, 5))
    strip(axes, 11, 3, memory)
    arrow(axes, (15, 2), (15, 3))
    text(axes, 15.3, 2.5, "tl.load", size=8)
    text(axes, 15, 4.5, "tl.split", "center", 8)
    arrow(axes, (13.8, 4), (13, 5))
    arrow(axes, (16.2, 4), (17, 5))
    text(axes, 9.5, 1.5, "memory", "center", 8)
    text(axes, 9.5, 5.5, "registers", "center", 8)


@described
def alignment() -> None:
    """Where the up half starts, among the 16-byte boundaries."""
    first, last = 3408, 3440
    axes = canvas(
        first - 0.4, last + 0.4, 8.4, 2.9, "Diagram: the middle of h's first row. Black lines are 16 bytes apart"
    )
    for row, width in enumerate((3424, 3420, 3421)):
        y = 2.5 * row + 1.1
        text(
            axes,
            first,
            y - 0.65,
            f"width {width}: up starts at byte {2 * width} = 16 × {width // 8} + {2 * width % 16}",
        )
        strip(axes, first, y, [("", BLUE if i < width else ORANGE) for i in range(first, last)])
        fences(axes, range(first, last + 1, 8), y, y + 1)
    for element in range(first + 8, last, 8):
        text(axes, element, 7.9, f"element {element}", "center", 8)


@described
def overflow(row_stride: int = 28672) -> None:
    """A row's offset, as 32 and 64 bits hold it."""
    style.use()
    _, axes = plt.subplots(figsize=(7.2, 2.9))
    rows = np.arange(0, 131072, 64)
    offsets = rows * row_stride
    axes.axhspan(-1.2, 0, color=IDLE)
    axes.plot(rows, offsets / 2**31, label="int64")
    axes.plot(rows, offsets.astype(np.int32) / 2**31, "--", color=style.RED, label="int32")
    axes.text(2000, -0.6, "before the start of the tensor", color=style.GREY)
    axes.text(2**31 / row_stride + 1500, 0.45, f"row {2**31 // row_stride + 1:,}")
    axes.set(xlabel="row", ylabel="offset", xlim=(0, rows[-1]), ylim=(-1.2, 1.8))
    axes.set_yticks([-1, 0, 1], ["−2³¹", "0", "2³¹"])
    axes.legend(loc="upper left")
    modelled(f"row × {row_stride}")
