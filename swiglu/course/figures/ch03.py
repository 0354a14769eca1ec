"""Chapter 03's diagrams."""

from swiglu.course.alt_text import described
from swiglu.course.figures.cells import BLUE, IDLE, ORANGE, RED, TINTS, Cell, canvas, fences, strip, text


@described
def blocks(n: int = 20, block: int = 8) -> None:
    """The offsets and the mask of each program."""
    programs = -(-n // block)
    offsets = range(programs * block)
    axes = canvas(-6.2, len(offsets), 6.4, 2.3, f"Diagram: n = {n}, BLOCK = {block}")
    rows: dict[str, list[Cell]] = {
        "program_id(0)": [(i // block, TINTS[i // block % 4]) for i in offsets],
        "arange(0, BLOCK)": [(i % block, TINTS[i // block % 4]) for i in offsets],
        "offsets": [(i, TINTS[i // block % 4]) for i in offsets],
        "offsets < n": [("✓", TINTS[i // block % 4]) if i < n else ("✗", RED) for i in offsets],
        "memory": [("the tensor", IDLE) if i < n else ("not ours", RED) for i in offsets],
    }
    for row, (name, cells) in enumerate(rows.items()):
        text(axes, -0.3, 1.3 * row + 0.5, name, "right")
        strip(axes, 0, 1.3 * row, cells, merge=name in ("program_id(0)", "memory"))


@described
def strides() -> None:
    """Three views of the same 18 numbers."""
    axes = canvas(-0.2, 20.2, 7.6, 2.9, "Diagram: each cell shows its element's offset in memory")
    text(axes, 0, 0.4, "memory")
    strip(axes, 0, 0.9, [(i, TINTS[i // 6]) for i in range(18)])
    views = [("a", 0, (3, 6), (6, 1)), ("a[:, :4]", 8, (3, 4), (6, 1)), ("a[:, :3].T", 14.5, (3, 3), (1, 6))]
    for name, x, (rows, columns), (down, across) in views:
        text(axes, x, 3.4, f"{name}\nstrides ({down}, {across})")
        for row in range(rows):
            offsets = [row * down + column * across for column in range(columns)]
            strip(axes, x, 4.4 + row, [(i, TINTS[i // 6]) for i in offsets])


@described
def threads() -> None:
    """How a block is shared among warps and threads."""
    axes = canvas(-7.5, 32.2, 7.1, 2.4, "Diagram: BLOCK = 1024, four warps, bfloat16")
    levels: dict[str, list[Cell]] = {
        "one program": [("1024 elements", IDLE)] * 32,
        "4 warps": [(f"warp {i // 8}: 256 elements", TINTS[i // 8]) for i in range(32)],
        "32 threads each": [(i, BLUE) for i in range(32)],
        "8 elements each": [("16 bytes: one load", BLUE)] * 8,
    }
    for row, (name, cells) in enumerate(levels.items()):
        text(axes, -0.4, 2 * row + 0.5, name, "right")
        strip(axes, 0, 2 * row, cells, 7.5, merge=True)
    for y, (above, below) in zip((1, 3, 5), ((32, 32), (8, 32), (1, 8)), strict=True):
        axes.fill([0, above, below, 0], [y, y, y + 1, y + 1], color="#FAFAFA", edgecolor="#CCCCCC", linewidth=0.6)


@described
def sectors() -> None:
    """What one load instruction of one warp touches, for four ways of sharing out the elements."""
    axes = canvas(-0.3, 48.3, 10.3, 3.5, "Diagram: bfloat16. Labels are threads, and black lines part the sectors")
    # In (step, width), threads start `step` elements apart, and each loads `width` of them.
    patterns = {
        "Vectors": (8, 8),
        "Single elements, side by side": (1, 1),
        "Single elements, eight apart": (8, 1),
        "Single elements, far apart": (40, 1),
    }
    for row, (name, (step, width)) in enumerate(patterns.items()):
        touched = len({(thread * step + i) // 16 for thread in range(32) for i in range(width)})
        y = 2.6 * row + 1.1
        text(axes, 0, y - 0.65, f"{name}: the warp gets {64 * width} bytes from {touched} sectors")
        owners = [i // step if i % step < width and i // step < 32 else None for i in range(48)]
        cells = [("", IDLE) if owner is None else (owner, (BLUE, ORANGE)[owner % 2]) for owner in owners]
        strip(axes, 0, y, cells, 6.5, merge=width > 1)
        fences(axes, range(0, 49, 16), y, y + 1)
