"""Chapter 06: the fused gate-up GEMM."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from swiglu.course.cases import Cases, randn
from swiglu.course.grading import Compiled, Exercise, Kernel, Wrong
from swiglu.course.grading.function import Named
from swiglu.course.tracing.trace import Trace

BFLOAT16 = torch.bfloat16
ONE_ROUNDING = (2**-7, 1e-3)  # These relative and absolute tolerances allow float32 sums in any order.
# A size is (tokens, hidden, width).
SIZES = {"tiny": (2, 16, 8), "whole tiles": (64, 128, 64), "ragged": (70, 88, 104)}


def operands(tokens: int, hidden: int, width: int) -> tuple[Tensor, ...]:
    weights = (randn(width, hidden, dtype=BFLOAT16, scale=hidden**-0.5) for _ in range(2))
    return randn(tokens, hidden, dtype=BFLOAT16), *weights


def sized(make: Callable[..., tuple], sizes: dict[str, tuple[int, int, int]] = SIZES) -> Cases:
    return {name: functools.partial(make, *size) for name, size in sizes.items()}


def meta(*shapes: tuple[int, ...]) -> Callable[[], tuple]:
    return lambda: tuple(torch.empty(shape, dtype=BFLOAT16, device="meta") for shape in shapes)


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    return silu(x @ w_gate.T) * (x @ w_up.T)


def activated_each_step(step: int, x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    blocks = zip(*(t.split(step, 1) for t in (x, w_gate, w_up)), strict=True)
    return torch.stack([gate_up(*block) for block in blocks]).sum(0)


def gate_activated_each_step(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    blocks = zip(x.split(32, 1), w_gate.split(32, 1), strict=True)
    return torch.stack([silu(a @ b.T) for a, b in blocks]).sum(0) * (x @ w_up.T)


INSIDE_THE_LOOP: dict[str, Callable] = {
    f"the activation is inside the K loop, and sees sums of {step} terms. It needs the whole sum: silu(a + b) is not "
    "silu(a) + silu(b).": functools.partial(activated_each_step, step)
    for step in (16, 32, 64, 128, 256)
}
SWAPPED = "gate and up are swapped: the activation belongs on the gate."


def biased_operands(tokens: int, hidden: int, width: int) -> tuple[Tensor, ...]:
    x, *weights = operands(tokens, hidden, width)
    return x, *(w.T.contiguous() for w in weights), *(randn(width, dtype=BFLOAT16) for _ in weights)


def biased(x: Tensor, w_gate: Tensor, w_up: Tensor, b_gate: Tensor, b_up: Tensor) -> Tensor:
    return silu(x @ w_gate + b_gate) * (x @ w_up + b_up)


BIAS_MISTAKES: dict[str, Callable] = {
    "the biases are never added.": lambda x, g, u, bg, bu: biased(x, g, u, 0 * bg, 0 * bu),
    "b_gate is added after the activation, and belongs before it.": (
        lambda x, g, u, bg, bu: (silu(x @ g) + bg) * (x @ u + bu)
    ),
    "the biases are added at every step of the K loop. Add them once, after it.": (
        lambda x, g, u, bg, bu: biased(x, g, u, -(-len(g) // 32) * bg, -(-len(g) // 32) * bu)
    ),
    "the weights are read as [width, hidden], and these are [hidden, width].": (
        lambda x, g, u, bg, bu: biased(x, g.view(-1, len(g)).T, u.view(-1, len(u)).T, bg, bu)
    ),
}


def large_tile_traffic(x: Tensor, w_gate: Tensor, w_up: Tensor) -> int:
    """What 128 × 128 tiles request."""
    tokens, width = len(x), len(w_gate)
    return x.nbytes * width // 128 + 2 * w_gate.nbytes * tokens // 128 + 2 * tokens * width


def interleaved_operands(tokens: int, hidden: int, width: int) -> tuple[Tensor, ...]:
    return operands(tokens, hidden, 2 * width)[:2]


def interleaved(x: Tensor, w: Tensor) -> Tensor:
    return gate_up(x, w[0::2], w[1::2])


def split_in_halves(x: Tensor, w: Tensor) -> Tensor:
    h = torch.nn.functional.pad(x @ w.T, (0, -len(w) % 128)).unflatten(1, (-1, 2, 64))
    return (silu(h[:, :, 0]) * h[:, :, 1]).flatten(1)[:, : len(w) // 2]


def rows_not_doubled(x: Tensor, w: Tensor) -> Tensor:
    columns = torch.arange(len(w) // 2)
    rows = columns // 64 * 64 + columns % 64 * 2
    return gate_up(x, w[rows], w[rows + 1])


def judge_order(tile_at: Callable[..., Any]) -> None:
    for rows, columns, group in ((4, 3, 2), (6, 5, 3), (8, 4, 1), (5, 3, 2), (11, 4, 4), (3, 7, 16), (64, 112, 16)):
        order = sorted((i // group, j, i) for i in range(rows) for j in range(columns))
        for index, (_, j, i) in enumerate(order):
            got = tile_at(index, rows, columns, group)
            if got not in ((i, j), [i, j]):
                group_id, number = divmod(index, group * columns)
                height = min(group, rows - group_id * group)
                causes = {
                    (
                        group_id * group + index % height,
                        j,
                    ): "the row is counted from tile 0, not from the group's first.",
                    (group_id * group + number % group, number // group): (
                        f"this is the last group, whose height is {height} and not {group}."
                    ),
                }
                cause = next((f"\nLikely cause: {text}" for at, text in causes.items() if got in (at, list(at))), "")
                raise Wrong(f"tile_at({index}, {rows}, {columns}, {group}) is {got!r}, expected {(i, j)}.{cause}")


def weights_read_once(trace: Trace, x: Tensor, w_gate: Tensor, w_up: Tensor) -> None:
    for name in ("w_gate", "w_up"):
        if (times := trace[name].loaded / w_gate.nbytes) > 1:
            raise Wrong(f"Right, but it reads {name} {times:.3g} times over, and the weights are all that takes time.")
        if times < 1:
            raise Wrong(f"Right, but {name} is read by torch, and not by your kernel.")


class SumOfProducts(Kernel):
    """Blames a near miss on rounding. No variant of the reference can, since the result depends on the sum's order."""

    def _known_cause(self, got: Named, case: str) -> str | None:
        if dataclasses.replace(self, tolerance=(0.03, 0.03))._mismatch(got, self.reference, case):
            return super()._known_cause(got, case)
        return "it is close, so products or sums are probably rounded to bfloat16. Convert before you multiply."


WEIGHT = (14336, 4096)
LLAMA = meta((8192, 4096), WEIGHT, WEIGHT)

EXERCISES: dict[str, Exercise] = {
    "06.1": Kernel(
        "Transposed weights, with biases",
        biased,
        sized(biased_operands),
        gate="x",
        mistakes=BIAS_MISTAKES,
        tolerance=ONE_ROUNDING,
        large=meta((8192, 4096), WEIGHT[::-1], WEIGHT[::-1], WEIGHT[:1], WEIGHT[:1]),
    ),
    "06.2": Kernel(
        "Right for small inputs",
        gate_up,
        sized(operands, SIZES | {"tiny": (2, 32, 8)}),
        gate="x",
        mistakes=INSIDE_THE_LOOP | {"the gate is still activated inside the K loop.": gate_activated_each_step},
        tolerance=ONE_ROUNDING,
        large=LLAMA,
    ),
    "06.3": Kernel(
        "A tile for a smaller GPU",
        gate_up,
        sized(operands, {"whole tiles": (256, 64, 256)}),
        gate="x",
        tolerance=ONE_ROUNDING,
        traffic=large_tile_traffic,
        compiled=Compiled(
            LLAMA,
            gpu="RTX 4090",
            spills=0,
            has={r"cp\.async": "it has no asynchronous copy, so nothing is pipelined. That takes two stages or more."},
        ),
    ),
    "06.4": Kernel(
        "Interleaved weights, with TMA",
        interleaved,
        sized(interleaved_operands),
        gate="x",
        mistakes={
            SWAPPED: lambda x, w: gate_up(x, w[1::2], w[0::2]),
            "the accumulator is cut into a left and a right half, but here its columns alternate.": split_in_halves,
            "a column of y takes two rows of w, so a tile's rows start at twice its first column.": rows_not_doubled,
        },
        tolerance=ONE_ROUNDING,
        compiled=Compiled(
            meta((8192, 4096), (28672, 4096)),
            tma=True,
            spills=0,
            has={"m64n128k16": "its wgmma is not 128 columns wide. Use one accumulator, of shape [64, 128]."},
        ),
    ),
    "06.5": Exercise("The order, in arithmetic", judge=judge_order, seconds=2),
    "06.6": SumOfProducts(
        "One token, no tensor cores",
        gate_up,
        sized(operands, {"tiny": (1, 16, 8), "long": (1, 2048, 32), "ragged": (1, 1100, 37)}),
        gate="x",
        mistakes=INSIDE_THE_LOOP | {SWAPPED: lambda x, w_gate, w_up: gate_up(x, w_up, w_gate)},
        tolerance=ONE_ROUNDING,
        verify=weights_read_once,
        # A split-K needs a second step for the activation, which may be a kernel or torch's.
        launches=None,
        torch_ops=None,
        compiled=Compiled(
            meta((1, 4096), WEIGHT, WEIGHT),
            load_bits=128,
            spills=0,
            lacks={r"mma": "it uses the tensor cores. Multiply and add with `*` and `tl.sum`."},
        ),
        large=meta((1, 896), (4864, 896), (4864, 896)),
        programs=264,
    ),
}
