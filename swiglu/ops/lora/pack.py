"""`swiglu::lora_pack`: one autograd node from all of a call's adapters to their factors, and `swiglu::lora_unpack`.

After it, no other op meets a scale, an odd rank, a float32 adapter or a strided one.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from swiglu.kernels import lora
from swiglu.kernels.lora import FACTORS, MATRICES, Piece
from swiglu.lora import MAX_RANK, public_name
from swiglu.operands import Axes, Field
from swiglu.ops import checks
from swiglu.ops.experts import steps
from swiglu.ops.library import register
from swiglu.ops.operator import Allocator, ByName, Op, saved
from swiglu.torch_internals import is_dtensor


class Matrices(NamedTuple):
    lora_a: Annotated[Tensor | None, Axes("... rank hidden")]
    lora_a_up: Annotated[Tensor | None, Axes("... up_rank hidden")]
    lora_b: Annotated[Tensor | None, Axes("... n rank")]
    lora_b_up: Annotated[Tensor | None, Axes("... n up_rank")]
    lora_a_down: Annotated[Tensor | None, Axes("... down_rank width")]
    lora_b_down: Annotated[Tensor | None, Axes("... out down_rank")]


class Options(NamedTuple):
    scales: tuple[float, ...]  # These are the gate's, the up's and the down projection's.
    separate: bool  # Gate and up have a weight each.
    dtype: torch.dtype
    backend: str | None


class Factors(NamedTuple):
    a: Tensor | None
    b: Tensor | None
    b_up: Tensor | None
    a_down: Tensor | None
    b_down: Tensor | None


def check(fields: Sequence[Field], t: Any, layout: str | None) -> None:
    """`checks.operands`, and what the axes of an op's operands do not say about its adapters."""
    if any(map(is_dtensor, t)):
        raise TypeError("adapters cannot be fused on DTensors: pass each rank's plain tensors, or apply them yourself")
    checks.operands(fields, t, layout)
    for name in ("lora_a", "lora_a_up", "lora_a_down"):
        if (a := getattr(t, name, None)) is not None and not 1 <= a.shape[-2] <= MAX_RANK:
            shape = f"{public_name(name, layout is not None)} has shape {tuple(a.shape)}"
            raise ValueError(f"{shape}, but its rank must be from 1 to {MAX_RANK}")


def factors(t: Matrices, o: Options) -> Factors:
    found = dict(zip(_factor_names(_pieces(t, o)), Pack.call(t, o), strict=True))
    return Factors(*[found.get(name) for name in FACTORS])


def _pieces(t: Any, o: Options) -> list[Piece]:
    return lora.pieces(t, o.scales, o.separate)


def _factor_names(parts: list[Piece]) -> list[str]:
    return [piece.factor for piece in parts if piece.start == 0]


@register
class Pack(Op[Matrices, Options, list[Tensor]]):
    """Returns the factors that these adapters have, in the order of `Factors`."""

    name = "lora_pack"
    gradients_are_gemms = outputs_are_per_token = False

    def __init__(self, t: Matrices, o: Options) -> None:
        parts, outputs = _pieces(t, o), self.allocate(t, o)
        self.new = {name: Allocator(each).new for name, each in zip(_factor_names(parts), outputs, strict=True)}
        self.beside = MATRICES.index(parts[0].matrix)
        operands = lora.Pack(*t, **dict(zip(self.new, outputs, strict=True)))
        self.pack = steps.require(o.backend, outputs, lambda backend: backend.lora_pack(operands, parts, False))

    def run(self, t: Matrices) -> list[Tensor]:
        outputs = {name: new(t[self.beside]) for name, new in self.new.items()}  # type: ignore[arg-type]
        self.pack(lora.Pack(*t, **outputs))
        return list(outputs.values())

    @staticmethod
    def allocate(t: Matrices, o: Options) -> list[Tensor]:
        last = {piece.factor: piece for piece in _pieces(t, o)}.values()
        matrices = [(piece.oriented(getattr(t, piece.matrix)), piece.stop) for piece in last]
        return [m.new_empty((*m.shape[:-2], rank, m.shape[-1]), dtype=o.dtype) for m, rank in matrices]

    @classmethod
    def in_torch(cls, t: Matrices, o: Options) -> list[Tensor]:
        return list(lora.packed(lora.Pack(*t), _pieces(t, o), o.dtype).values())

    @staticmethod
    def save(t: Matrices, o: Options, outputs: Sequence[Tensor], wanted: Matrices) -> ByName:
        return t._asdict()  # Only their shapes, strides and dtypes are read.

    @staticmethod
    def constant_outputs(t: Matrices, o: Options, outputs: Sequence[Tensor], wanted: Matrices) -> list[Tensor]:
        parts = _pieces(t, o)
        trained = [piece.factor for piece in parts if piece.rank and getattr(wanted, piece.matrix)]
        return [factor for name, factor in zip(_factor_names(parts), outputs, strict=True) if name not in trained]

    @staticmethod
    def gradient(ctx: Any, o: Options, wanted: Matrices, *grads: Any) -> ByName:
        matrices, found = saved(ctx), dict.fromkeys(MATRICES)
        t = lora.Pack(**matrices, **dict(zip(_factor_names(_pieces(Matrices(**matrices), o)), grads, strict=True)))
        if names := [piece.matrix for piece in _pieces_with_gradients(t, o)]:
            found.update(zip(names, Unpack.call(t, o), strict=True))
        return found


def _pieces_with_gradients(t: lora.Pack, o: Options) -> list[Piece]:
    return [piece for piece in _pieces(t, o) if piece.rank and getattr(t, piece.factor) is not None]


@register
class Unpack(Op[lora.Pack, Options, list[Tensor]]):
    """Given some factors' gradients, returns those of their matrices. Each lies in memory as its matrix does."""

    name = "lora_unpack"
    outputs_are_per_token = False

    def __init__(self, t: lora.Pack, o: Options) -> None:
        parts, outputs = _pieces_with_gradients(t, o), self.allocate(t, o)
        self.new = {piece.matrix: Allocator(each).new for piece, each in zip(parts, outputs, strict=True)}
        operands = t._replace(**dict(zip(self.new, outputs, strict=True)))
        given = [getattr(t, piece.factor) for piece in parts]
        self.unpack = steps.require(o.backend, given, lambda backend: backend.lora_pack(operands, parts, True))

    def run(self, t: lora.Pack) -> list[Tensor]:
        outputs = {name: new(getattr(t, name)) for name, new in self.new.items()}
        self.unpack(t._replace(**outputs))
        return list(outputs.values())

    @staticmethod
    def allocate(t: lora.Pack, o: Options) -> list[Tensor]:
        return [torch.empty_like(getattr(t, piece.matrix)) for piece in _pieces_with_gradients(t, o)]

    @classmethod
    def in_torch(cls, t: lora.Pack, o: Options) -> list[Tensor]:
        return list(lora.unpacked(t, _pieces_with_gradients(t, o)).values())
