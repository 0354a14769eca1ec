"""Inputs to grade on. A set of cases maps a name to a function that builds the arguments; join sets with `|`.

Cases run in order, so the tiny ones come first: a reader can check those by eye.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Cases = dict[str, Callable[[], tuple]]
FLOAT32, BFLOAT16 = torch.float32, torch.bfloat16


def randn(*shape: int, dtype: torch.dtype = FLOAT32, scale: float = 1.0) -> Tensor:
    """Normal numbers that are the same on every CPU, which torch's float32 ones are not. The grader sets the seed."""
    return (scale * torch.randn(shape, dtype=torch.float64)).to(dtype)


def each(make: Callable[[], Tensor], count: int = 2) -> Callable[[], tuple]:
    """A case of `count` tensors made in the same way."""
    return lambda: tuple(make() for _ in range(count))


def vectors(count: int = 2) -> Cases:
    """Contiguous vectors."""
    return {
        "tiny": each(lambda: randn(4), count),
        "whole blocks": each(lambda: randn(4096), count),
        "ragged": each(lambda: randn(5003), count),
        "one element": each(lambda: randn(1), count),
        "bfloat16": each(lambda: randn(1000, dtype=BFLOAT16, scale=3), count),
    }


def matrices(count: int = 2) -> Cases:
    """Contiguous matrices."""
    return {
        "tiny": each(lambda: randn(2, 4), count),
        "whole blocks": each(lambda: randn(4, 1024), count),
        "ragged": each(lambda: randn(5, 352), count),
        "wide": each(lambda: randn(2, 5003), count),
        "bfloat16": each(lambda: randn(3, 200, dtype=BFLOAT16, scale=3), count),
    }


def row_strided(count: int = 2) -> Cases:
    """Matrices with contiguous rows, and a different row stride for each."""
    return {"sliced columns": lambda: tuple(randn(5, 96 + 8 * i)[:, i : 64 + i] for i in range(count))}


def strided(count: int = 2) -> Cases:
    """Matrices with any strides."""
    return row_strided(count) | {
        "transposed": lambda: (randn(40, 6).T, *(randn(6, 40) for _ in range(count - 1))),
        "every other column": lambda: tuple(randn(3, 50 * (i + 2))[:, :: i + 2] for i in range(count)),
        "broadcast": lambda: (*(randn(3, 40) for _ in range(count - 1)), randn(1, 1).expand(3, 40)),
    }


def extreme(count: int = 2, dims: int = 2) -> Cases:
    """Gates at which a careless exponential overflows, and a NaN, which must come out again."""
    gates = [0, 1e-20, -12, 12, -40, 40, -100, 100, -1e4, 1e4, -1e12, 1e12, float("nan")]
    shape = (1,) * (dims - 1) + (len(gates),)
    return {"extreme": lambda: (torch.tensor(gates).view(shape), *(randn(*shape) for _ in range(count - 1)))}


def far_apart(count: int = 2, width: int = 8) -> Cases:
    """Three short rows, the last of them 2³¹ elements in. On a CPU, the memory between them is never touched."""

    def make() -> tuple:
        memory = torch.empty(2**31 + count * width, dtype=BFLOAT16)
        views = [memory.as_strided((3, width), (2**30, 1), i * width) for i in range(count)]
        return tuple(view.copy_(randn(3, width)) for view in views)

    return {"rows 2³⁰ apart": make}
