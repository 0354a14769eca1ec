"""The diagrams of chapter 02."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt

from swiglu.bench import style
from swiglu.course.alt_text import described
from swiglu.course.figures.sketch import arrow, box, canvas, label

Events = Sequence[Mapping[str, Any]]  # Each event has a name, a start and a duration in µs.


@described
def gpu() -> None:
    """The parts of an H100 that a kernel's author deals with."""
    axes = canvas(3.9)
    box(axes, (1.45, 0.05), (5.7, 3.8), fill=0.03)
    label(axes, (1.55, 3.7), "the device: an H100", font=10, align="left")
    for left, name in (1.6, "SM 1"), (4.7, "SM 132"):
        box(axes, (left, 1.85), (2.3, 1.7), fill=0.05)
        label(axes, (left + 1.15, 3.41), name)
        box(axes, (left + 0.1, 2.8), (1.0, 0.45), "128 float32\ncores", style.ORANGE)
        box(axes, (left + 1.2, 2.8), (1.0, 0.45), "4 tensor\ncores", style.ORANGE)
        box(axes, (left + 0.1, 2.38), (2.1, 0.32), "registers: 256 KiB", style.BLUE)
        box(axes, (left + 0.1, 1.96), (2.1, 0.32), "shared memory, L1: 256 KiB", style.BLUE)
        arrow(axes, (left + 1.15, 1.85), (left + 1.15, 1.5), heads="<|-|>")
    label(axes, (4.3, 2.7), "· · ·", font=16)
    box(axes, (1.6, 1.15), (5.4, 0.35), "L2 cache: 50 MiB", style.BLUE)
    arrow(axes, (4.3, 1.15), (4.3, 0.75), style.RED, "<|-|>")
    label(axes, (4.42, 0.95), "3.35 TB/s, for all of them together", style.RED, align="left")
    box(axes, (1.6, 0.17), (5.4, 0.58), "HBM: 80 GiB, where your tensors are", style.BLUE, 10)
    box(axes, (0.03, 2.3), (0.72, 0.8), "the host:\nPython,\non a CPU")
    arrow(axes, (0.75, 2.7), (1.45, 2.7))
    label(axes, (1.1, 2.85), "launches")


@described
def trips() -> None:
    """The tensors that cross between memory and the SMs, unfused and fused."""
    axes = canvas(2.35)
    for left, width, title in (0.65, 3.85, "eager: five passes"), (4.85, 2.3, "fused: three passes"):
        box(axes, (left, 0.1), (width, 0.6), fill=0.06)
        label(axes, (left, 2.2), title, font=10, align="left")
    label(axes, (0.55, 0.4), "HBM", align="right")
    label(axes, (0.55, 1.7), "kernels", align="right")
    for left, width, name in (0.9, 1.1, "silu"), (2.3, 2.0, "mul"), (5.05, 1.9, "silu(gate) · up"):
        box(axes, (left, 1.5), (width, 0.42), name, style.ORANGE)
    for x, name in (1.1, "gate"), (3.3, "up"), (4.05, "y"), (5.3, "gate"), (6.0, "up"), (6.7, "y"):
        box(axes, (x - 0.28, 0.22), (0.56, 0.36), name, style.BLUE)
        arrow(axes, (x, 0.58), (x, 1.5), heads="<|-" if name == "y" else "-|>")
    box(axes, (1.65, 0.22), (1.05, 0.36), "silu(gate)", style.RED)
    arrow(axes, (1.85, 1.5), (1.85, 0.58), style.RED)
    arrow(axes, (2.5, 0.58), (2.5, 1.5), style.RED)


@described
def queue() -> None:
    """The host runs ahead of long kernels, and holds up short ones."""
    axes = canvas(2.9)
    colors = style.BLUE, style.ORANGE, style.GREEN, style.PURPLE
    for top, length, title in (
        (2.7, 1.4, "long kernels: the host runs ahead"),
        (1.25, 0.16, "short kernels: the device waits"),
    ):
        label(axes, (0.05, top), title, font=10, align="left")
        label(axes, (0.6, top - 0.37), "host", align="right")
        label(axes, (0.6, top - 0.82), "device", align="right")
        free = 0.0
        for i, color in enumerate(colors):
            box(axes, (0.7 + 0.65 * i, top - 0.52), (0.65, 0.3), f"launch {i + 1}", color, 8)
            start = max(free, 0.7 + 0.65 * (i + 1))
            box(axes, (start, top - 0.97), (length, 0.3), f"kernel {i + 1}" if length > 1 else str(i + 1), color, 8)
            free = start + length
    label(axes, (3.4, 2.33), "← Python is here, and most of the work is still to do", align="left")
    arrow(axes, (5.9, 0.12), (6.95, 0.12), style.GREY)
    label(axes, (5.8, 0.12), "time", style.GREY, align="right")


@described
def timeline(traces: Mapping[str, Mapping[str, Events]]) -> None:
    """A timeline of the host's operations, above the kernels that they launched."""
    style.use()
    height = 0.6 + 1.3 * len(traces)
    _, rows = plt.subplots(len(traces), figsize=(7.2, height), sharex=True, squeeze=False)
    span = max((e["start"] + e["µs"] for trace in traces.values() for e in trace["device"]), default=1)
    for axes, (title, trace) in zip(rows[:, 0], traces.items(), strict=True):
        for y, side in enumerate(["device", "host"]):
            for event in trace[side]:
                name = short(event["name"])
                color = {"GEMM": style.SKY, "silu": style.ORANGE, "mul": style.GREEN}.get(name, style.PURPLE)
                axes.barh(y, event["µs"], 0.75, event["start"], color=color, label=name, edgecolor="white", lw=0.5)
        axes.set(title=title, yticks=[0, 1], yticklabels=["device", "host"], ylim=(-0.5, 1.5), xlim=(0, span * 1.01))
    rows[-1, 0].set_xlabel("µs")
    legend = {name: bar for axes in rows[:, 0] for bar, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    plt.gcf().legend(legend.values(), legend.keys(), loc="outside right center")


def short(name: str) -> str:
    """A word for an operation or a kernel of the MLP. A memset counts with the GEMM that it prepares."""
    words = {"triton": "fused", "silu": "silu", "MulFunctor": "mul", "aten::mul": "mul"}
    return next((word for part, word in words.items() if part in name), "GEMM")
