"""The operands of the kernels around an adapter: one packs a call's adapters into factors, and one multiplies.

A factor is [rank, n], or [experts, rank, n], contiguous and in the GEMMs' dtype. Gate and up share one GEMM, and so one
u. Their ranks lie one below the other in `factor_a`, and each `factor_b` has zeros in the other's rows.
"""

from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu.lora import padded
from swiglu.operands import Axes
from swiglu.reference import upcast


class Skinny(NamedTuple):
    """projected = wide · factorᵀ + wide_up · factor_upᵀ, d_factor = narrowᵀ · wide, and d_factor_up likewise.

    Any output may be None, and every operand is contiguous. Given a flat `grouped.Routing`, each expert has a factor
    and a d_factor for its own rows, there is no up half, and `weighted` is `projected` times each row's routing weight.
    """

    wide: Annotated[Tensor, Axes("... n")]
    wide_up: Annotated[Tensor | None, Axes("... n")]
    factor: Annotated[Tensor, Axes("... rank n")]
    factor_up: Annotated[Tensor | None, Axes("rank n")]
    narrow: Annotated[Tensor | None, Axes("... rank")]
    weights: Annotated[Tensor | None, Axes("... k")]
    routing: Annotated[Tensor | None, Axes("routing")]
    projected: Annotated[Tensor | None, Axes("... rank")]
    weighted: Annotated[Tensor | None, Axes("... rank")]
    d_factor: Annotated[Tensor | None, Axes("... rank n")]
    d_factor_up: Annotated[Tensor | None, Axes("rank n")]

    @property
    def rows(self) -> int:
        return next(each for each in (self.projected, self.narrow) if each is not None).shape[:-1].numel()


class Pack(NamedTuple):
    """The adapters' matrices, which may have any strides and dtypes, and their factors. Or the gradients of both."""

    lora_a: Annotated[Tensor | None, Axes("... rank hidden")]
    lora_a_up: Annotated[Tensor | None, Axes("... up_rank hidden")]
    lora_b: Annotated[Tensor | None, Axes("... n rank")]
    lora_b_up: Annotated[Tensor | None, Axes("... n up_rank")]
    lora_a_down: Annotated[Tensor | None, Axes("... down_rank width")]
    lora_b_down: Annotated[Tensor | None, Axes("... out down_rank")]
    factor_a: Annotated[Tensor | None, Axes("... both_ranks hidden")] = None
    factor_b: Annotated[Tensor | None, Axes("... both_ranks n")] = None
    factor_b_up: Annotated[Tensor | None, Axes("... both_ranks n")] = None
    factor_a_down: Annotated[Tensor | None, Axes("... padded_rank width")] = None
    factor_b_down: Annotated[Tensor | None, Axes("... padded_rank out")] = None


MATRICES = Pack._fields[:6]


class Piece(NamedTuple):
    """The rows of a factor from `start` to `stop`. Those from `first` on hold a matrix, scaled, and the rest zeros."""

    matrix: str
    factor: str
    start: int
    stop: int
    first: int
    rank: int  # It is 0 if the piece is all zeros, and then the matrix only gives its shape.
    scale: float = 1.0

    def oriented(self, matrix: Tensor) -> Tensor:
        """Turns B, which is stored with the rank last, to lie as its factor does. It also turns it back."""
        return matrix.transpose(-1, -2) if self.matrix.startswith("lora_b") else matrix


def pieces(t: Pack, scales: tuple[float, ...], separate: bool) -> list[Piece]:
    """All the rows of all the factors, in order. `scales` are those of gate, up and down."""
    gate, up, down = (0 if a is None else a.shape[-2] for a in (t.lora_a, t.lora_a_up, t.lora_a_down))
    middle, both = padded(gate), padded(gate) + padded(up)
    found = [
        Piece("lora_a", "factor_a", 0, middle, 0, gate, scales[0]),
        Piece("lora_a_up", "factor_a", middle, both, middle, up, scales[1]),
        Piece("lora_b" if gate else "lora_b_up", "factor_b", 0, both, 0, gate),
        Piece("lora_b_up" if up else "lora_b", "factor_b_up", 0, both if separate else 0, middle, up),
        Piece("lora_a_down", "factor_a_down", 0, padded(down), 0, down, scales[2]),
        Piece("lora_b_down", "factor_b_down", 0, padded(down), 0, down),
    ]
    return [piece for piece in found if piece.start < piece.stop]


def packed(t: Pack, parts: list[Piece], dtype: torch.dtype) -> dict[str, Tensor]:
    """The factors, in plain torch."""
    blocks: dict[str, list[Tensor]] = {}
    for piece in parts:
        block = _scaled(piece.oriented(getattr(t, piece.matrix)).narrow(-2, 0, piece.rank), piece.scale, dtype)
        above, below = piece.first - piece.start, piece.stop - piece.first - piece.rank
        blocks.setdefault(piece.factor, []).append(F.pad(block, (0, 0, above, below)))
    return {name: torch.cat(each, -2) for name, each in blocks.items()}


def unpacked(t: Pack, parts: list[Piece]) -> dict[str, Tensor]:
    """The matrices' gradients, given the factors' in `t`, in plain torch."""
    found = {}
    for piece in parts:
        block = getattr(t, piece.factor).narrow(-2, piece.first, piece.rank)
        found[piece.matrix] = piece.oriented(_scaled(block, piece.scale, getattr(t, piece.matrix).dtype))
    return found


def _scaled(block: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return (upcast(block.to(torch.promote_types(block.dtype, dtype))) * scale).to(dtype)
