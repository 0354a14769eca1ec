"""Chapter 08: Pallas kernels for a TPU."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor
from torch.nn.functional import silu

from swiglu.course.cases import BFLOAT16, Cases, each, randn
from swiglu.course.grading import Exercise, Value, Wrong
from swiglu.course.pallas.exercise import Pallas

KIB = 2**10


def meta(tokens: int, width: int, count: int) -> Callable[[], tuple]:
    return each(lambda: torch.empty(tokens, width, dtype=BFLOAT16, device="meta"), count)


def matrices(count: int) -> Cases:
    return {
        "one tile": each(lambda: randn(8, 128), count),
        "ragged": each(lambda: randn(300, 2200), count),
        "bfloat16": each(lambda: randn(40, 200, dtype=BFLOAT16, scale=3), count),
    }


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def up_gate(h: Tensor) -> Tensor:
    up, gate = h.chunk(2, dim=1)
    return swiglu(gate, up)


def column_sums(d_gate: Tensor) -> Tensor:
    return d_gate.sum(0, keepdim=True)


def rounded_sums(d_gate: Tensor) -> Tensor:
    return column_sums(torch.stack([block.sum(0).bfloat16() for block in d_gate.split(256)]).double())


def squared_relu_step(gate: Tensor, up: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    relu = gate.relu()
    return relu * relu * up, 2 * relu * up * dy, relu * relu * dy


def with_d_gate(rule: Callable[..., Tensor]) -> Callable[..., tuple]:
    def variant(gate: Tensor, up: Tensor, dy: Tensor) -> tuple:
        y, _, d_up = squared_relu_step(gate, up, dy)
        return y, rule(gate, up, dy), d_up

    return variant


def step(function: Callable[..., Any], gate: Any, up: Any, dy: Any) -> tuple:
    if not isinstance(function, jax.custom_vjp) and "custom_vjp" not in str(jax.make_jaxpr(function)(gate, up)):
        raise Wrong("JAX cannot work out a kernel's gradient by itself: add a rule with `jax.custom_vjp`.")
    y, pull_back = jax.vjp(function, gate, up)
    return y, *pull_back(dy)


def budget(buffers: float, tallest: int) -> dict[str, float]:
    return {"MiB": buffers, "most rows": tallest}


EXERCISES: dict[str, Exercise] = {
    "08.1": Pallas(
        "Packed halves",
        up_gate,
        {
            "one block": each(lambda: randn(16, 256), 1),
            "several blocks": each(lambda: randn(32, 768), 1),
            "ragged tokens": each(lambda: randn(21, 512, dtype=BFLOAT16, scale=3), 1),
        },
        gate="h",
        mistakes={"the halves are swapped. In this layout up comes first.": lambda h: swiglu(*h.chunk(2, dim=1))},
        large=meta(1024, 2 * 14336, 1),
        traffic=lambda h: 3 * h.nbytes // 2,
    ),
    "08.2": Value(
        "Budget a backward kernel",
        budget(10.0, 400),
        mistakes={
            "each operand has two buffers.": budget(5.0, 816),
            "the two outputs have buffers too.": budget(6.0, 672),
            "the rows must make whole tiles, which in bfloat16 have 16.": budget(10.0, 409),
            "that is whole tiles of 8 rows, but a bfloat16 tile has 16.": budget(10.0, 408),
            "a block's sides need not be powers of two.": budget(10.0, 256),
        },
    ),
    "08.3": Pallas(
        "Right, and slow",
        swiglu,
        matrices(2),
        large=meta(4096, 14336, 2),
        traffic=lambda gate, up: 3 * gate.nbytes,
        transfer=512 * KIB,
    ),
    "08.4": Pallas(
        "A bias's gradient",
        column_sums,
        {
            "one tile": each(lambda: randn(8, 128), 1),
            "whole blocks": each(lambda: randn(2048, 4096, dtype=BFLOAT16), 1),
            "ragged": each(lambda: randn(2100, 2200), 1),
        },
        dtype=torch.float32,
        tolerance=(1e-4, 1e-3),
        mistakes={"each block's sum is rounded to bfloat16. Convert to float32 before you add.": rounded_sums},
        large=meta(65536, 14336, 1),  # This is too tall for a block to hold whole columns.
        traffic=lambda d_gate: d_gate.nbytes + 4 * d_gate.shape[1],
        transfer=512 * KIB,
    ),
    "08.5": Pallas(
        "Squared ReLU, with its gradient",
        squared_relu_step,
        matrices(3),
        run=step,
        outputs=("y", "d_gate", "d_up"),
        mistakes={
            "the derivative of a square has a factor of 2.": with_d_gate(lambda gate, up, dy: gate.relu() * up * dy),
            "the slope is zero where the gate is negative.": with_d_gate(lambda gate, up, dy: 2 * gate * up * dy),
            "the gradients are returned in the wrong order.": lambda gate, up, dy: [
                squared_relu_step(gate, up, dy)[i] for i in (0, 2, 1)
            ],
        },
        large=meta(8192, 14336, 3),
        calls=2,
        traffic=lambda gate, up, dy: 8 * gate.nbytes,
        transfer=512 * KIB,
    ),
}
