"""Comparing an answer's outputs with a float64 reference's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Mismatch:
    output: str
    message: str
    index: tuple[int, ...] | None = None
    is_nan: bool = False


def default_tolerance(dtype: torch.dtype) -> tuple[float, float]:
    """Returns rtol and atol. In 16 bits they leave room for a few roundings, and none for a wrong formula."""
    if not dtype.is_floating_point:
        return 0, 0
    return {8: (1e-9, 1e-12), 4: (1e-5, 1e-5)}.get(dtype.itemsize, (2 * torch.finfo(dtype).eps, 1e-4))


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    strides = "" if value.is_contiguous() else f" with strides {value.stride()}"
    return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}{strides}"


def element(name: str, index: tuple[int, ...]) -> str:
    return f"{name}{list(index) or ''}"


def mismatch(name: str, got: Any, expected: Any, dtype: torch.dtype, tolerance: tuple[float, float]) -> Mismatch | None:
    """How `got` differs from `expected`. If that is a tensor of floats, `got` should be one of `dtype`."""
    if isinstance(expected, Tensor):
        dtype = dtype if expected.is_floating_point() else expected.dtype
        if not isinstance(got, Tensor):
            return Mismatch(
                name, f"{name} should be a tensor, but is {got!r}." + " Is a return missing?" * (got is None)
            )
        if got.shape != expected.shape:
            return Mismatch(name, f"{name} has shape {tuple(got.shape)}, expected {tuple(expected.shape)}.")
        if got.dtype != dtype:
            return Mismatch(name, f"{name} has dtype {got.dtype}, expected {dtype}.")
    elif isinstance(expected, float) and (isinstance(got, (int, float)) or getattr(got, "shape", None) == ()):
        got, expected = torch.tensor(float(got), dtype=torch.float64), torch.tensor(expected, dtype=torch.float64)
    else:
        same = (got.tolist() if hasattr(got, "tolist") else got) == expected
        return None if same else Mismatch(name, f"{name} is {describe(got)}, expected {expected!r}.")

    rtol, atol = tolerance if expected.is_floating_point() else (0, 0)
    got, rounded, expected = got.detach().cpu().double(), expected.to(got.dtype).double(), expected.double()
    wrong = ~(torch.isclose(got, expected, rtol, atol, equal_nan=True) | (got == rounded))
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    a, b = got[index].item(), expected[index].item()
    digits = next((n for n in range(4, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
    count = f" {int(wrong.sum()):,} of {wrong.numel():,} elements are wrong." * (wrong.numel() > 1)
    return Mismatch(
        name, f"{element(name, index)} is {a:.{digits}g}, expected {b:.{digits}g}.{count}", index, math.isnan(a)
    )
