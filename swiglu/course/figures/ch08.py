"""Chapter 08's diagrams."""

from swiglu.bench import style
from swiglu.course.alt_text import described
from swiglu.course.figures import sketch
from swiglu.course.figures.cells import BLUE, GREEN, IDLE, ORANGE, PURPLE, Cell, canvas, strip, text


@described
def machines() -> None:
    """A GPU's many small SMs, beside a TPU's one large core."""
    axes = sketch.canvas(2.9)
    for x, name, memory in ((0.1, "H100", "HBM: 80 GB at 3.35 TB/s"), (3.8, "TPU v5e", "HBM: 16 GB at 0.82 TB/s")):
        sketch.label(axes, (x, 2.75), name, font=11, align="left")
        sketch.box(axes, (x, 0.1), (3.3, 0.4), memory)
    for i in range(132):
        sketch.box(axes, (0.1 + i % 22 * 0.15, 1.35 + i // 22 * 0.15), (0.12, 0.12), color=style.BLUE)
    sketch.label(axes, (1.75, 2.42), "132 SMs, each running many programs")
    for x in (0.2, 0.5, 0.8, 2.7, 3.0, 3.3):
        sketch.arrow(axes, (x, 0.5), (x, 1.3), heads="<|-|>")
    sketch.label(axes, (1.75, 0.9), "the kernel's own\nloads and stores")
    sketch.label(axes, (5.45, 2.42), "one core, running one grid step at a time")
    sketch.box(axes, (3.8, 1.8), (1.6, 0.42), "vector unit (VPU)", style.BLUE)
    sketch.box(axes, (5.5, 1.8), (1.6, 0.42), "matrix units (MXUs)", style.BLUE)
    sketch.box(axes, (3.8, 1.3), (3.3, 0.4), "VMEM: 128 MiB", style.ORANGE)
    sketch.arrow(axes, (4.5, 0.5), (4.5, 1.3), heads="<|-|>")
    sketch.label(axes, (4.7, 0.9), "copies of whole blocks,\nin the background", align="left")


@described
def tiles() -> None:
    """A block that is made of whole tiles, and one that is not."""
    axes = sketch.canvas(1.9)
    for left, (rows, columns), words, colour in (
        (0.2, (16, 256), "(16, 256): four whole tiles", style.GREEN),
        (3.8, (12, 200), "(12, 200): cuts through tiles", style.RED),
    ):
        for i in range(9):
            corner = left + i % 3 * 1.05, 0.15 + i // 3 * 0.45
            sketch.box(axes, corner, (1.05, 0.45), "8 × 128" * (i == 2), fill=0.05)
        width, height = columns / 128 * 1.05, rows / 8 * 0.45
        sketch.box(axes, (left, 1.5 - height), (width, height), color=colour, fill=0.35)
        sketch.label(axes, (left, 1.7), words, align="left")


@described
def pipeline(steps: int = 5) -> None:
    """Which block is being copied in, computed on and copied out, and in which buffer."""
    axes = canvas(-1.3, steps + 2.05, 3.5, 1.8, "Diagram: time runs to the right. A and B are an operand's two buffers")
    for row, name in enumerate(("copy in", "compute", "copy out")):
        busy: list[Cell] = [(f"block {i}, in {'AB'[i % 2]}", (BLUE, ORANGE)[i % 2]) for i in range(steps)]
        text(axes, -0.1, 1.15 * row + 0.5, name, "right")
        strip(axes, 0, 1.15 * row, [("", IDLE)] * row + busy + [("", IDLE)] * (2 - row))


@described
def reduction() -> None:
    """The steps of a GEMM's grid, in order, and what happens to the sums in each."""
    axes = canvas(-1.2, 6.05, 5.8, 2.2, "Diagram: a grid of (1, 2, 3). Time runs to the right")
    colours = [(GREEN, PURPLE)[step // 3] for step in range(6)]
    rows = {
        "step (i, j, k)": [f"(0, {step // 3}, {step % 3})" for step in range(6)],
        "block of x": [f"(0, {step % 3})" for step in range(6)],
        "block of w": [f"({step // 3}, {step % 3})" for step in range(6)],
        "block of y": [f"(0, {step // 3}), copied out once" for step in range(6)],
        "the sums": ["zero, add", "add", "add, activate"] * 2,
    }
    for row, (name, labels) in enumerate(rows.items()):
        text(axes, -0.1, 1.15 * row + 0.5, name, "right")
        strip(axes, 0, 1.15 * row, list(zip(labels, colours, strict=True)), merge=True)
