"""How gate and up share one packed tensor.

Below the public functions, anything that has a gate part and an up part (activations, weights, biases, gradients)
travels as two operands and a layout: `(gate, up, None)` when they are separate, `(packed, None, layout)` when not.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Layout = Literal["gate_up", "up_gate", "interleaved"]
LAYOUTS: tuple[Layout, ...] = ("gate_up", "up_gate", "interleaved")


def check(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}: expected one of {LAYOUTS}")


def split(packed: Tensor, layout: str, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Gate and up as views of `packed`. Weights are packed along `dim=0`."""
    check(layout)
    dim %= packed.ndim
    width = packed.shape[dim] // 2
    if layout == "interleaved":
        pairs = packed.unflatten(dim, (width, 2))
        return pairs.select(dim + 1, 0), pairs.select(dim + 1, 1)
    first, second = packed.narrow(dim, 0, width), packed.narrow(dim, width, width)
    return (first, second) if layout == "gate_up" else (second, first)


def pack(gate: Tensor, up: Tensor, layout: str, dim: int = -1) -> Tensor:
    """A new tensor that `split` takes apart into `gate` and `up`."""
    check(layout)
    dim %= gate.ndim
    if layout == "interleaved":
        # Here and in `rows`, `flatten` would do, but the vmap behind `is_grads_batched` has no rule for it.
        shape = (*gate.shape[:dim], 2 * gate.shape[dim], *gate.shape[dim + 1 :])
        return torch.stack((gate, up), dim + 1).reshape(shape)
    return torch.cat((gate, up) if layout == "gate_up" else (up, gate), dim)


def views(x: Tensor, x_up: Tensor | None, layout: str | None, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Gate and up, whether they came separately or packed."""
    if layout is not None:
        return split(x, layout, dim)
    assert x_up is not None
    return x, x_up


def rows(x: Tensor) -> Tensor:
    """`x` as a matrix with one row per token. A view, unless its leading dimensions cannot be merged."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def are_dense(parts: Sequence[Tensor | None], layout: str | None) -> bool:
    """Whether these gate and up views are all given, and lie as they would in fresh tensors of this layout."""

    def is_dense(view: Tensor) -> bool:
        whole = torch.empty((*view.shape[:-1], view.shape[-1] * (2 if layout else 1)), device="meta")
        return view.stride() == (split(whole, layout)[0] if layout else whole).stride()

    return all(view is not None and is_dense(view) for view in parts)


def addressable(matrix: Tensor) -> bool:
    """Whether TMA can move this matrix: it needs contiguous rows that start on 16-byte boundaries."""
    step = matrix.stride(0) * matrix.element_size()
    aligned = matrix.data_ptr() % 16 == 0 and step % 16 == 0
    return aligned and matrix.stride(1) == 1 and 0 < step < 2**40
