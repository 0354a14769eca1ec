"""Chapter 11's diagrams and timelines."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
from cutlass import cute
from matplotlib.axes import Axes

from swiglu.bench import style
from swiglu.course.alt_text import described
from swiglu.course.figures import sketch
from swiglu.course.figures.cells import BLUE, GREEN, IDLE, ORANGE, PURPLE, RED, TINTS, canvas, strip, text
from swiglu.course.profiles.charts import modelled

DPI = 72  # Figures with large lettering use a low resolution, to keep the notebook small.


@described
def banks(panels: Mapping[str, Callable[[int], int]]) -> None:
    """Eight rows of 128 bytes as they lie in the banks, under each function from offset to address."""
    axes = canvas(
        -1.6, 9.5 * len(panels) - 1.3, 10.2, 2.4, "Diagram: each cell is a vector of 16 bytes, and shows its number v"
    )
    for left, (title, place) in zip(itertools.count(0, 9.5), panels.items()):
        text(axes, left, 0.4, title, size=10)
        strip(axes, left, 1.1, [(f"{4 * i}–{4 * i + 3}", "white") for i in range(8)], size=7)
        for row in range(8):
            vectors = sorted(range(8), key=lambda vector: place(128 * row + 16 * vector))
            strip(axes, left, 2.1 + row, [(v, {0: ORANGE, 3: BLUE}.get(v, IDLE)) for v in vectors])
    for y, name in enumerate(["banks", *(f"row {row}" for row in range(8))]):
        text(axes, -0.2, 1.6 + y, name, "right", 8)


@described
def mbarrier() -> None:
    """One barrier through its first phase."""
    steps = [
        ("created", 0, 1, 0),
        ("arrive with\nexpect_tx", 0, 0, 40),
        ("w_gate\nlands", 0, 0, 28),
        ("x\nlands", 0, 0, 12),
        ("w_up\nlands", 1, 1, 0),
        ("arrive with\nexpect_tx", 1, 0, 40),
    ]
    axes = canvas(-1.5, len(steps), 6.5, 2.3, "Diagram: the state after each event. Copies may land in any order")
    axes.figure.set_dpi(DPI)
    for x, (event, phase, arrivals, kib) in enumerate(steps):
        text(axes, x + 0.5, 0.6, event, "center")
        for y, value in enumerate((arrivals, kib, phase)):
            strip(axes, x, 1.4 + y, [(value, TINTS[phase])], size=9)
    for parity in (0, 1):
        strip(axes, 0, 4.5 + parity, [("waits", RED) if s[1] == parity else ("passes", GREEN) for s in steps], 9, True)
    names = "arrivals to come", "KiB to come", "phase", "a wait for parity 0", "a wait for parity 1"
    for y, name in enumerate(names):
        text(axes, -0.08, 1.9 + y + 0.1 * (y > 2), name, "right")


@described
def accumulator(mma: Any, columns: int) -> None:
    """Which of the first warp's threads holds each element of its 16 rows.

    Call it while compiling.
    """
    tile = cute.make_identity_tensor((64, columns))
    shares = [mma.get_slice(thread).partition_C(tile) for thread in range(32)]
    owners = {share[i]: thread for thread, share in enumerate(shares) for i in range(cute.size(share))}
    half = columns // 2
    axes = canvas(-1.6, 34, 17.6, 2.6, "Diagram: each box is two columns of one row. Numbers are threads")
    for left, first, name, colour in (0, 0, "gate", BLUE), (17.5, half, "up", ORANGE):
        text(axes, left, 0.4, f"{name}: columns {first} to {first + 15}, and so on to {first + half - 1}")
        for row, column in itertools.product(range(16), range(0, 16, 2)):
            thread = owners[row, first + column]
            named = thread == 5 or (column < 8 and row in (0, 1, 7))
            strip(
                axes,
                left + column,
                1.5 + row,
                [(thread if named else "", colour if thread == 5 else IDLE)] * 2,
                7,
                True,
            )
    for row in (0, 8, 15):
        text(axes, -0.2, 2 + row, f"row {row}", "right", 7)


@described
def ring() -> None:
    """A moment in the life of five stages."""
    axes = sketch.canvas(2.6)
    axes.figure.set_dpi(DPI)
    stages = [(10, "landing"), (6, "being\nmultiplied"), (7, "being\nmultiplied"), (8, "full"), (9, "landing")]
    colours = {"landing": style.SKY, "full": style.BLUE}
    for i, (step, state) in enumerate(stages):
        sketch.label(axes, (1.6 + i, 1.8), f"stage {i}", style.GREY, 8)
        sketch.box(axes, (1.15 + i, 0.85), (0.9, 0.8), f"step {step}\n{state}", colours.get(state, style.GREEN))
    sketch.box(axes, (1.15, 2.1), (4.9, 0.35), "the producer waits for empty[1], to fetch step 11 there", style.SKY)
    sketch.box(
        axes, (1.15, 0.1), (4.9, 0.35), "the consumer waits for step 6 to finish, to arrive at empty[1]", style.GREEN
    )
    sketch.arrow(axes, (0.95, 0.3), (0.95, 2.25), style.GREEN)
    sketch.label(axes, (0.5, 1.25), "empty\nbarriers", style.GREEN)
    sketch.arrow(axes, (6.25, 2.25), (6.25, 0.3), style.BLUE)
    sketch.label(axes, (6.7, 1.25), "full\nbarriers", style.BLUE)


class Design(NamedTuple):
    stages: int
    persistent: bool
    consumers: int


DESIGNS = {
    "One stage": Design(1, False, 1),
    "A ring": Design(4, False, 1),
    "A producer, and persistence": Design(4, True, 1),
    "Ping-pong": Design(4, True, 2),
}
TILES, STEPS, LATENCY, EPILOGUE, SHOWN = 4, 6, 2, 3, 45  # The unit of time is one step of the tensor cores.


def _schedule(design: Design) -> tuple[list[float], list[float], list[float]]:
    """When each load starts, each step's wgmmas, and each epilogue. Everything is as early as it may be."""
    loads: list[float] = []
    wgmmas: list[float] = []
    epilogues: list[float] = []
    for step in range(TILES * STEPS):
        tile = step // STEPS
        stage_free = wgmmas[step - design.stages] + 1 if step >= design.stages else 0
        consumer_free = epilogues[tile - design.consumers] + EPILOGUE if tile >= design.consumers else 0
        loads.append(max(stage_free, 0 if design.persistent else consumer_free))
        wgmmas.append(max(loads[-1] + LATENCY, consumer_free, wgmmas[-1] + 1 if step else 0))
        if step % STEPS == STEPS - 1:
            epilogues.append(wgmmas[-1] + 1)
    return loads, wgmmas, epilogues


@described
def timelines(*names: str) -> None:
    """One SM's first four tiles, as a timeline for each design."""
    style.use()
    _, panels = plt.subplots(len(names), figsize=(7.2, 0.55 + 1.25 * len(names)), dpi=DPI, sharex=True, squeeze=False)
    for (axes,), name in zip(panels, names, strict=True):
        design = DESIGNS[name]
        loads, wgmmas, epilogues = _schedule(design)
        for step, (load, wgmma) in enumerate(zip(loads, wgmmas, strict=True)):
            colour = TINTS[step // STEPS]
            _bar(axes, load, LATENCY, step % design.stages / 4 - 0.5, 0.22, colour)
            _bar(axes, wgmma, 1, 0.7, 0.7, colour)
        for tile, start in enumerate(epilogues):
            _bar(axes, start, EPILOGUE, 1.6, 0.7, TINTS[tile])
        busy = STEPS / (epilogues[-1] - epilogues[-2])
        axes.set(title=f"{name}: the tensor cores work {busy:.0%} of the time", xlim=(0, SHOWN), ylim=(2.4, -0.6))
        axes.set_yticks([0, 1.05, 1.95], ["loads", "tensor cores", "epilogue"])
    panels[-1][0].set_xlabel("time, in steps. Each tile has a colour")
    stages = max(DESIGNS[name].stages for name in names)
    modelled(f"a ring of {stages}. A tile has {STEPS} steps, a load lasts {LATENCY}, and an epilogue {EPILOGUE}")


def _bar(axes: Axes, start: float, length: float, top: float, height: float, colour: str) -> None:
    axes.broken_barh([(start, length)], (top, height), facecolor=colour, edgecolor=style.GREY, linewidth=0.4)


@described
def measured(runs: Mapping[str, tuple[int, Sequence[Sequence[int]]]], tiles: int = 6) -> None:
    """The measured K loops and epilogues of one SM's consumers, against time.

    `runs` has, for each kernel, its number of consumers and the clocks at which its epilogues started and ended.
    """
    style.use()
    heights = [consumers + 0.2 for consumers, _ in runs.values()]
    _, panels = plt.subplots(len(runs), figsize=(7.2, 2.8), dpi=DPI, sharex=True, height_ratios=heights)
    for axes, (name, (consumers, epilogues)) in zip(panels, runs.items(), strict=True):
        for tile, (start, end) in enumerate(epilogues[: tiles + 1]):
            lane = tile % consumers
            _bar(axes, start / 1000, (end - start) / 1000, lane - 0.4, 0.8, PURPLE)
            if tile:  # A K loop starts once its consumer is free, and the K loop before it has ended.
                loop = max(epilogues[tile - consumers][1] if tile >= consumers else 0, epilogues[tile - 1][0])
                _bar(axes, loop / 1000, (start - loop) / 1000, lane - 0.4, 0.8, GREEN)
                axes.text((loop + start) / 2000, lane, f"tile {tile}", ha="center", va="center", size=8)
        axes.set(title=name, ylim=(consumers - 0.4, -0.6))
        axes.set_yticks(range(consumers), [f"consumer {i}" for i in range(consumers)])
    panels[-1].set(xlim=0, xlabel="thousands of clocks. K loops are green, and epilogues pink")
