"""Chapter 10's diagrams. Those that take layouts ask CuTe DSL for every number, so call them inside a `scratchpad`."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import cute
from matplotlib import colormaps
from matplotlib.colors import to_hex

from swiglu.course.alt_text import described
from swiglu.course.cute import scratchpad
from swiglu.course.cute.notation import offsets, parse, sizes
from swiglu.course.figures.cells import BLUE, IDLE, RED, TINTS, Cell, canvas, fences, strip, text

Panel = tuple[str, Sequence[Sequence[Cell]]]  # A panel is a title and rows of cells.


def _side_by_side(panels: Sequence[Panel], note: str, gap: float = 1.2) -> Any:
    widths = [max(len(rows[0]), 5) for _, rows in panels]
    across = max(sum(widths) + gap * (len(panels) - 1), 8)
    cell = min(0.36, 7 / across)  # This is the side of a cell, in inches.
    top = 0.2 * max(title.count("\n") + 1 for title, _ in panels) / cell + 0.2
    down = top + max(len(rows) for _, rows in panels)
    axes, x = canvas(0, across, down, cell * down + 0.35, f"Diagram: {note}"), 0.0
    for width, (title, rows) in zip(widths, panels, strict=True):
        text(axes, x + 0.05, top / 2 - 0.1, title)
        for y, cells in enumerate(rows):
            strip(axes, x, top + y, cells)
        x += width + gap
    return axes


def _table(layout: Any, cell: Callable[[int], Cell]) -> list[list[Cell]]:
    """Mode 0 runs down, and the others across. A layout of one mode is a single row."""
    values, down = offsets(layout), sizes(layout)[0] if len(sizes(layout)) > 1 else 1
    return [[cell(value) for value in values[row::down]] for row in range(down)]


def _shaded(layout: Any) -> list[list[Cell]]:
    shades = colormaps["Blues"]
    return _table(layout, lambda offset: (offset, to_hex(shades(0.06 + 0.5 * offset / cute.cosize(layout)))))


@described
def layouts(*given: Any) -> None:
    """Each layout as a table of its offsets.

    One may be a string, and this function opens a scratchpad of its own.
    """
    with scratchpad():
        parsed = [parse(layout) if isinstance(layout, str) else layout for layout in given]
        panels = [(str(layout), _shaded(layout)) for layout in parsed]
    _side_by_side(panels, "each cell shows its offset, and later offsets are darker")


@described
def puzzle() -> None:
    """The layout to be written down in exercise 10.1."""
    layout = cute.make_layout(((2, 2), (3, 3)), stride=((3, 18), (1, 6)))
    _side_by_side(
        [("d", _table(layout, lambda offset: (offset, TINTS[offset // 6 % 2])))], "each cell shows its offset"
    )


@described
def composition(a: Any, b: Any) -> None:
    """Which elements of one layout the indices in another pick."""
    columns = {index: place // sizes(b)[0] for place, index in enumerate(offsets(b))}
    tint = {index: TINTS[column % 4] for index, column in columns.items()}
    by_offset = {a(index): colour for index, colour in tint.items()}

    def picked(layout: Any, colours: dict[int, str]) -> list[list[Cell]]:
        return _table(layout, lambda value: (value, colours.get(value, IDLE)))

    both = cute.composition(a, b)
    panels = [
        (f"B holds indices\n{b}", picked(b, tint)),
        ("They number A's cells\ndown its columns", picked(cute.make_layout(sizes(a)), tint)),
        (f"A holds offsets\n{a}", picked(a, by_offset)),
        (f"A ∘ B\n{both}", picked(both, by_offset)),
    ]
    _side_by_side(panels, "follow one colour from left to right")


@described
def complement(tile: Any, size: int) -> None:
    """The copies of a tile that fill a range of offsets."""
    starts = offsets(rest := cute.complement(tile, size))
    copies = {start + offset: TINTS[i % 4] for i, start in enumerate(starts) for offset in offsets(tile)}
    rows: dict[str, list[Cell]] = {
        f"the tile, {tile}": [(i, BLUE if i in offsets(tile) else IDLE) for i in range(size)],
        f"its complement, {rest}": [(i, copies[i] if i in starts else IDLE) for i in range(size)],
        "a copy of the tile at each": [(i, copies[i]) for i in range(size)],
    }
    axes = canvas(-0.45 * size, size, 3.7, 1.6, "Diagram: each cell shows its offset")
    for row, (name, cells) in enumerate(rows.items()):
        text(axes, -0.3, 1.3 * row + 0.5, name, "right")
        strip(axes, 0, 1.3 * row, cells)


@described
def divide(layout: Any, tile: tuple[int, int]) -> None:
    """A matrix in tiles, before and after `zipped_divide`."""
    divided = cute.zipped_divide(layout, tile)
    owners = {offset: index // sizes(divided)[0] for index, offset in enumerate(offsets(divided))}
    panels = [(str(one), _table(one, lambda offset: (offset, TINTS[owners[offset] % 4]))) for one in (layout, divided)]
    _side_by_side(panels, "each cell shows its offset, and each tile has a colour", gap=2)


@described
def thread_values(tile: tuple[int, int], tv: Any) -> None:
    """A thread-value layout, and the tile that it shares out."""
    threads, indices = sizes(tv)[0], offsets(tv)
    owners = {index: place % threads for place, index in enumerate(indices)}

    def numbered(index: int) -> Cell:
        return index, TINTS[(owners[index] + owners[index] // 4) % 4]

    by_thread = [list(map(numbered, indices[first : first + threads])) for first in range(0, len(indices), threads)]
    panels = [
        (f"{tv}\na column for each thread", by_thread),
        ("\nThe tile's indices", _table(cute.make_layout(tile), numbered)),
        ("\nWho holds each", _table(cute.make_layout(tile), lambda index: (f"T{owners[index]}", numbered(index)[1]))),
    ]
    _side_by_side(panels, "T is the thread", gap=0.8)


@described
def overhang(shape: tuple[int, int], tile: tuple[int, int]) -> None:
    """The offsets and the coordinates that a row-major matrix has after it is cut into whole tiles."""
    rows, columns = (-(-size // step) * step for size, step in zip(shape, tile, strict=True))

    def table(label: Callable[[int, int], object]) -> list[list[Cell]]:
        return [
            [(label(r, c), BLUE if r < shape[0] and c < shape[1] else RED) for c in range(columns)] for r in range(rows)
        ]

    panels = [
        ("The tensor's offsets", table(lambda r, c: r * shape[1] + c)),
        ("The identity's coordinates", table("{},{}".format)),
    ]
    axes = _side_by_side(panels, f"a {shape[0]} × {shape[1]} matrix in tiles of {tile[0]} × {tile[1]}. Red is outside")
    bottom = axes.get_ylim()[0]
    for left in (0, columns + 1.2):
        fences(axes, [left + x for x in range(tile[1], columns, tile[1])], bottom - rows + 0.15, bottom - 0.15)
        axes.hlines([bottom - y for y in range(tile[0], rows, tile[0])], left, left + columns, "black", linewidth=1)
