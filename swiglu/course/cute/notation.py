"""Layouts written as CuTe prints them, such as "(4,(2,3)):(6,(3,1))". Call these inside a `scratchpad`."""

import ast
from typing import Any

from cutlass import cute

from swiglu.course.grading.exercise import Wrong

MAX_SIZE = 2**14  # The graders evaluate a layout at every coordinate, so it must be small.


def parse(text: Any) -> cute.Layout:
    """Returns the layout that a reader wrote, or raises `Wrong`."""
    if isinstance(text, cute.Layout):
        raise Wrong(f'That is the layout itself. Pass it as a string, "{text}".')
    try:
        shape, stride = (ast.literal_eval(half.strip()) for half in text.split(":"))
    except (AttributeError, SyntaxError, ValueError):
        raise Wrong(f'Write a layout as a string, shape:stride, like "(4,2):(1,4)". This is {text!r}.') from None
    if not _congruent(shape, stride):
        raise Wrong(
            f"In {text}, each size must be a positive integer with one stride to match, nested in the same way."
        )
    layout = cute.make_layout(shape, stride=stride)
    if cute.size(layout) > MAX_SIZE:
        raise Wrong(f"{text} has {cute.size(layout):,} elements, which is far too many.")
    return layout


def _congruent(shape: Any, stride: Any) -> bool:
    if isinstance(shape, tuple):
        return isinstance(stride, tuple) and len(shape) == len(stride) > 0 and all(map(_congruent, shape, stride))
    return type(shape) is type(stride) is int and 0 < shape <= MAX_SIZE and abs(stride) < 2**31


def sizes(layout: cute.Layout) -> tuple[int, ...]:
    """The size of each of the layout's modes."""
    return tuple(map(cute.size, layout.shape)) if isinstance(layout.shape, tuple) else (layout.shape,)


def offsets(layout: cute.Layout) -> list[int]:
    """The layout's offset at each index, in order."""
    return [layout(index) for index in range(cute.size(layout))]
