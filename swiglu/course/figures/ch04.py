"""Chapter 04's diagrams."""

from swiglu.course.alt_text import described
from swiglu.course.figures.cells import BLUE, GREEN, IDLE, ORANGE, RED, arrow, canvas, strip, text


@described
def plans() -> None:
    """The tensors that each plan reads, writes and holds.

    A kernel is written as "reads>writes".
    """
    steps = {
        "Eager": ("gate>silu|silu up>y", "dy silu>d_up|dy up>t|t gate>d_gate", "gate up silu"),
        "Fused, saving σ": ("gate up>y σ", "dy gate up σ>d_gate d_up", "gate up σ"),
        "Fused, recomputing σ": ("gate up>y", "dy gate up>d_gate d_up", "gate up"),
    }
    axes = canvas(-1.4, 9.7, 14.2, 4.6, "Counted: blue is read, orange is written, and a gap parts two kernels")
    for row, (name, (forward, backward, held)) in enumerate(steps.items()):
        y, moved = 4.9 * row, 0
        for line, (phase, kernels) in enumerate({"forward": forward, "backward": backward}.items(), 1):
            text(axes, -0.1, y + 1.1 * line + 0.4, phase, "right", 8)
            x = 0.0
            for kernel in kernels.split("|"):
                reads, writes = (part.split() for part in kernel.split(">"))
                cells = [(tensor, BLUE) for tensor in reads] + [(tensor, ORANGE) for tensor in writes]
                strip(axes, x, y + 1.1 * line - 0.1, cells)
                x, moved = x + len(cells) + 0.3, moved + 2 * len(cells)
        text(axes, -0.1, y + 3.7, "held", "right", 8)
        strip(axes, 0, y + 3.2, [(tensor, IDLE) for tensor in held.split()])
        text(axes, -1.4, y + 0.4, f"{name}: {moved} bytes moved and {2 * len(held.split())} held, per element", size=10)


@described
def broadcast() -> None:
    """The gradient of a sum, and where a kernel that takes it for contiguous looks."""
    axes = canvas(-3.4, 14.2, 7.2, 2.5, "Diagram: each cell shows the offset that is read for that element")
    for x, title, (down, across) in (
        (0, "dy as it is: strides (0, 0)", (0, 0)),
        (7, "as the kernel reads it: (4, 1)", (4, 1)),
    ):
        text(axes, x, 0.4, title)
        for row in range(3):
            offsets = [row * down + column * across for column in range(4)]
            strip(axes, x, 1 + row, [(i, RED if i else BLUE) for i in offsets])
    text(axes, -0.3, 6.3, "memory", "right")
    strip(axes, 0, 5.8, [("1.0", BLUE)] + [("not ours", RED)] * 11, merge=True)
    arrow(axes, (2, 4.1), (0.5, 5.8))
    arrow(axes, (9, 4.1), (6.5, 5.8))


@described
def routes() -> None:
    """The two ways from the package's public function to its kernel."""
    axes = canvas(-0.1, 30.1, 5.2, 1.9, "Diagram")
    strip(axes, 0, 2, [("swiglu.swiglu", IDLE)] * 5, 9, merge=True)
    strip(axes, 9, 0.9, [("the op, through torch's dispatcher", ORANGE)] * 12, 9, merge=True)
    strip(axes, 9, 3.1, [("straight to the cache of plans", GREEN)] * 12, 9, merge=True)
    strip(axes, 24, 2, [("plan.run", BLUE)] * 6, 9, merge=True)
    text(axes, 15, 0.4, "a compiler, a mode or a tensor subclass is watching", "center", 8)
    text(axes, 15, 4.6, "plain tensors, and nothing is watching", "center", 8)
    for y in (1.4, 3.6):
        arrow(axes, (5, 2.5), (9, y))
        arrow(axes, (21, y), (24, 2.5))
