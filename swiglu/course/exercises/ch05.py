"""Chapter 05: packed layouts, alignment and 64-bit offsets."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swiglu import Activation, reference
from swiglu.course import cases
from swiglu.course.cases import BFLOAT16, FLOAT32, randn
from swiglu.course.exercises.ch03 import at_llamas_size, large, swiglu
from swiglu.course.grading import Compiled, Exercise, Function, Kernel, Value
from swiglu.layout import pack, split


def grouped(h: Tensor, group: int) -> Tensor:
    return swiglu(*h.unflatten(-1, (-1, 2, group)).unbind(-2)).flatten(-2)


def in_groups(tokens: int, width: int, group: int, dtype: torch.dtype = FLOAT32) -> Callable[[], tuple]:
    return lambda: (randn(tokens, 2 * width, dtype=dtype), group)


def interleaved_backward(dy: Tensor, h: Tensor) -> Tensor:
    return packed_gradient(dy, h, "interleaved")


def packed_gradient(dy: Tensor, h: Tensor, written: str) -> Tensor:
    gate, up = split(h, "interleaved")
    silu = Activation()
    d_gate, d_up = reference.gate_gradient(dy, gate, up, silu), reference.up_gradient(dy, gate, up, silu)
    return pack(d_gate, d_up, written)


def with_gradient(tokens: int, width: int, dtype: torch.dtype = FLOAT32) -> Callable[[], tuple]:
    return lambda: (randn(tokens, width, dtype=dtype), randn(tokens, 2 * width, dtype=dtype))


def swapped_pairs(h: Tensor) -> Tensor:
    return h.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


def widest_vector(itemsize: int, offset: int, row_stride: int, width: int) -> int:
    return math.gcd(16, itemsize * offset, itemsize * row_stride, itemsize * width)


def columns_far_apart() -> tuple:
    return tuple(view.T for view in cases.far_apart()["rows 2³⁰ apart"]())


def into_the_same_layout(launch: Any, gate: Tensor, up: Tensor) -> Tensor:
    """The output lies as far apart as the inputs, so its offsets are tested too."""
    y = torch.empty_strided(gate.shape, gate.stride(), dtype=gate.dtype, device=gate.device)
    launch(gate, up, y)
    return y


UP_OF_WEIGHT = {"gate_up": (14336 * 4096, 4096), "up_gate": (0, 4096), "interleaved": (4096, 8192)}

EXERCISES: dict[str, Exercise] = {
    "05.1": Value(
        "Find the up weight",
        UP_OF_WEIGHT,
        mistakes={
            "that is an activation, packed along its columns. A weight is packed along its rows.": (
                {"gate_up": (14336, 28672), "up_gate": (0, 28672), "interleaved": (1, 28672)}
            ),
            "an offset counts elements, and not rows.": (
                {"gate_up": (14336, 4096), "up_gate": (0, 4096), "interleaved": (1, 8192)}
            ),
            "both numbers count elements, and a row has 4096 of them.": (
                {"gate_up": (14336, 1), "up_gate": (0, 1), "interleaved": (1, 2)}
            ),
            "a weight interleaves whole rows, so the first up row starts after one row of the gate.": (
                UP_OF_WEIGHT | {"interleaved": (1, 8192)}
            ),
            "those are bytes. torch counts offsets and strides in elements.": (
                {layout: (2 * offset, 2 * stride) for layout, (offset, stride) in UP_OF_WEIGHT.items()}
            ),
            "interleaved, a row of the gate weight lies between one up row and the next.": (
                UP_OF_WEIGHT | {"interleaved": (4096, 4096)}
            ),
        },
    ),
    "05.2": Kernel(
        "A fourth layout",
        grouped,
        {
            "tiny": in_groups(1, 4, 2),
            "whole blocks": in_groups(2, 1024, 16),
            "ragged": in_groups(5, 352, 16),
            "groups of one": in_groups(3, 7, 1),
            "bfloat16": in_groups(3, 192, 64, BFLOAT16),
        },
        gate="h",
        mistakes={
            "gate and up are swapped: each group of gates comes first.": (
                lambda h, group: grouped(h.unflatten(-1, (-1, 2, group)).flip(-2).flatten(-3), group)
            ),
            "that is the interleaved layout, with groups of one.": lambda h, group: grouped(h, 1),
        },
        traffic=1,
        compiled=Compiled(
            lambda: (large(8192, 28672), 16),
            store_bits=128,
            lacks={
                r"ld\.global(?!\S*\.v4\.b32)": "its loads are narrower than 128 bits: the compiler cannot see that "
                "a group's elements are neighbours. Write each offset as a multiple of GROUP plus `offsets % GROUP`."
            },
        ),
    ),
    "05.3": Kernel(
        "Interleaved backward",
        interleaved_backward,
        {
            "tiny": with_gradient(1, 4),
            "whole blocks": with_gradient(2, 1024),
            "ragged": with_gradient(5, 351),
            "wide": with_gradient(2, 2051),
            "bfloat16": with_gradient(3, 200, BFLOAT16),
        },
        gate="h",
        mistakes={
            "the gradient is written as two halves, and should be interleaved as h is.": (
                lambda dy, h: packed_gradient(dy, h, "gate_up")
            ),
            "d_gate and d_up are stored in each other's places.": (
                lambda dy, h: swapped_pairs(interleaved_backward(dy, h))
            ),
            "gate and up are swapped: the gate is at even indices.": (
                lambda dy, h: interleaved_backward(dy, swapped_pairs(h))
            ),
        },
        traffic=1,
        compiled=Compiled(
            lambda: (large(8192, 14336), large(8192, 28672)),
            store_bits=128,
            lacks={r"ld\.global\S*\.b16": "it loads some elements one at a time. Load whole pairs, and split them."},
        ),
    ),
    "05.4": Function(
        "The widest vector",
        widest_vector,
        {
            "Llama's up half": lambda: (2, 14336, 28672, 14336),
            "2 × 3420": lambda: (2, 3420, 6840, 3420),
            "one element in": lambda: (2, 1, 4096, 1024),
            "rows with one element of padding": lambda: (2, 0, 1025, 1024),
            "a narrow slice": lambda: (2, 0, 4096, 6),
            "float32": lambda: (4, 3420, 6840, 3420),
            "float32, odd": lambda: (4, 3421, 6842, 3421),
            "float32, multiples of 8": lambda: (4, 8, 24, 8),
            "a broadcast row": lambda: (2, 0, 0, 1024),
        },
        mistakes={
            "that counts elements, and the question asks for bytes.": lambda size, offset, stride, width: (
                widest_vector(size, offset, stride, width) // size
            ),
            "the first row must start on a multiple of the vector.": lambda size, offset, stride, width: widest_vector(
                size, 0, stride, width
            ),
            "every row must start on a multiple of the vector, and not only the first.": (
                lambda size, offset, stride, width: widest_vector(size, offset, 0, width)
            ),
            "a vector must not run past the end of a row.": lambda size, offset, stride, width: widest_vector(
                size, offset, stride, 0
            ),
            "no load is wider than 16 bytes.": lambda size, offset, stride, width: (
                size * math.gcd(offset, stride, width)
            ),
        },
    ),
    "05.5": Kernel(
        "Past 2³¹",
        swiglu,
        {"tiny": cases.each(lambda: randn(2, 4)), "wide": cases.each(lambda: randn(2, 2051))}
        | cases.far_apart()
        | {"columns 2³⁰ apart": columns_far_apart},
        run=into_the_same_layout,
        traffic=1,
        large=at_llamas_size(),
    ),
}
