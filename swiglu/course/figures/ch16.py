"""Diagrams for chapter 16."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from swiglu.bench.style import BLUE, GREEN, GREY, INK, ORANGE
from swiglu.course.alt_text import described
from swiglu.course.figures import cells
from swiglu.course.figures.cells import IDLE
from swiglu.course.figures.sketch import arrow, box, canvas, label
from swiglu.mxfp4 import BLOCK, BLOCK_BYTES


def _longer_gemm(axes: Axes, left: float, title: str, names: Sequence[str], inner: float, outer: float) -> None:
    """`inner` is the length of the frozen weight's sum, and `outer` the width of the result."""
    rows, thin_rows, weight, thin_weight, result = names
    top, rank, height = 1.75, 0.2, 0.6
    label(axes, (left, 1.98), title, font=10, align="left")
    box(axes, (left, top - height), (inner, height), rows, BLUE, font=8, fill=0.3)
    box(axes, (left + inner, top - height), (rank, height), color=ORANGE, fill=0.5)
    label(axes, (left + inner + rank / 2, top - height - 0.12), thin_rows, font=8)
    left += inner + rank + 0.24
    box(axes, (left, top - inner), (outer, inner), weight, BLUE, font=8, fill=0.3)
    box(axes, (left, top - inner - rank), (outer, rank), thin_weight, ORANGE, font=8, fill=0.5)
    box(axes, (left + outer + 0.24, top - height), (outer, height), result, GREEN, font=8, fill=0.3)
    for x, sign in ((left - 0.12, "@"), (left + outer + 0.12, "=")):
        label(axes, (x, top - height / 2), sign)


@described
def fold() -> None:
    """An adapter lengthens a GEMM's sum by its rank and leaves the result's shape alone, in forward and in dgrad."""
    axes = canvas(2.15)
    _longer_gemm(axes, 0.1, "Forward", ("x", "u", "w.T", "b.T", "out"), inner=0.7, outer=1.05)
    _longer_gemm(axes, 3.95, "dgrad", ("d_out", "d_u", "w", "s · a", "dx"), inner=1.05, outer=0.7)
    label(axes, (0.1, 0.2), "Orange is the adapter. It is drawn far too thick: 16 terms beside 4096.", GREY, 8, "left")


@described
def block() -> None:
    """A block's 32 weights lie in 16 bytes, each with its even weight in the low half, and share a byte of scale."""
    note = "Blue weights are odd, and green ones even. Each byte is drawn with its high four bits on the left."
    axes = cells.canvas(-4, BLOCK + 3, 3.1, 1.35, note)
    tints = cells.BLUE, cells.GREEN
    for y, name in enumerate(("byte", "weight")):
        cells.text(axes, -0.3, y + 0.5, name, "right")
    cells.strip(axes, 0, 0, [(byte, IDLE) for byte in range(BLOCK_BYTES) for _ in range(2)], merge=True)
    cells.strip(axes, 0, 1, [(place ^ 1, tints[place % 2]) for place in range(BLOCK)], size=7)
    cells.strip(axes, BLOCK + 1, 1, [("e", cells.ORANGE)] * 2, merge=True)
    cells.text(axes, BLOCK / 2, 2.6, "codes", "center")
    cells.text(axes, BLOCK + 2, 2.6, "scales", "center")


@described
def scale_rules(magnitudes: Sequence[float]) -> None:
    """The standard's rule puts a block's amax between 4 and 8, past the largest code. Ours puts it from 3.5 to 7."""
    axes = canvas(1.3)

    def at(value: float) -> float:
        return 0.4 + 0.8 * value

    axes.hlines(0.4, at(0), at(8), color=GREY, linewidth=1)
    axes.vlines([at(value) for value in magnitudes], 0.32, 0.48, color=INK, linewidth=2)
    for value in (*magnitudes, 7, 8):
        label(axes, (at(value), 0.17), f"{value:g}", INK if value in magnitudes else GREY)
    box(axes, (at(4), 0.92), (at(8) - at(4), 0.26), "the amax, by the standard's rule", ORANGE, font=8, fill=0.3)
    box(axes, (at(3.5), 0.58), (at(7) - at(3.5), 0.26), "the amax, by the package's rule", BLUE, font=8, fill=0.3)


@described
def bit_trick() -> None:
    """Two multiplications and two masks move a byte's two codes to the signs and exponents of two bfloat16."""
    note = (
        "s is a sign, e exponent and f fraction. Blue is the odd weight, and green the even one. Bit 31 is on the left."
    )
    axes = cells.canvas(-7, 32.2, 6.6, 2.1, note)
    odd, even = ([(bit, tint) for bit in "seef"] for tint in (cells.BLUE, cells.GREEN))
    steps = {  # Each piece is given by the place of its lowest bit.
        "the byte": {0: odd + even},
        "× 0x1001": {12: odd + even, 0: odd + even},
        "& 0x000F000F": {16: odd, 0: even},
        "× 0x1040": {28: odd, 22: odd, 12: even, 6: even},
        "& 0x81C081C0": {31: odd[:1], 22: odd[1:], 15: even[:1], 6: even[1:]},
    }
    for y, (name, pieces) in enumerate(steps.items()):
        row = [("", IDLE)] * 32
        for lowest, bits in pieces.items():
            row[32 - lowest - len(bits) : 32 - lowest] = bits
        cells.text(axes, -0.3, y + 0.5, name, "right")
        cells.strip(axes, 0, y, row)
    fields = [("±", IDLE)] + [("exponent", cells.ORANGE)] * 8 + [("fraction", IDLE)] * 7
    cells.text(axes, -0.3, 5.9, "two bfloat16", "right")
    cells.strip(axes, 0, 5.4, fields * 2, merge=True)
    cells.fences(axes, [16], 0, 6.4)


@described
def routes() -> None:
    """Expanding first sends 16-bit weights through HBM twice. A fused kernel keeps them on the SM."""
    axes = canvas(1.85)
    packed, expanded = BLUE, ORANGE
    ways = {
        "Expand first": [("HBM", packed), ("decode", GREY), ("HBM", expanded), ("shared memory", expanded)],
        "Decode in the loop": [("HBM", packed), ("shared memory", packed), ("decode", GREY), ("registers", expanded)],
        "Blackwell": [("HBM", packed), ("shared memory", packed)],
    }
    for row, (name, stops) in enumerate(ways.items()):
        y = 1.4 - 0.48 * row
        label(axes, (1.3, y + 0.15), name, align="right")
        for column, (stop, color) in enumerate(stops):
            left = 1.4 + 1.18 * column
            box(axes, (left, y), (0.98, 0.3), stop, color, font=8, fill=0.3)
            arrow(axes, (left + 0.98, y + 0.15), (6.12 if column == len(stops) - 1 else left + 1.18, y + 0.15))
        box(axes, (6.12, y), (0.98, 0.3), "tensor cores", GREEN, font=8, fill=0.3)
    label(axes, (7.1, 0.15), "Blue holds 4.25 bits per weight, and orange holds 16.", GREY, font=8, align="right")
