"""An op's records of operands and options, as the flat arguments of simple types that `torch.library` wants."""

import functools
import string
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swiglu.activation import Activation
from swiglu.operands import fields

_ACTIVATION = "str name, float alpha, float? limit, float up_offset, bool approx"  # It travels as its fields.
_TYPES: dict[Any, str] = {
    str: "str",
    str | None: "str?",
    bool: "bool",
    int: "SymInt",
    torch.dtype: "ScalarType",
    tuple[str, ...]: "str[]",
    tuple[float, ...]: "float[]",
}
_RETURNS: dict[Any, str] = {Tensor: "Tensor", list[Tensor]: "Tensor[]", None: "()"}
_activation = functools.lru_cache(Activation)


class Schema:
    """An option that is an `Activation` must be the first.

    Flat arguments are the operands and then the options. For torch alone, the operands after the first `leading` come
    last instead, and default to None. So an op can gain operands, and programs that were exported before still load.
    """

    def __init__(self, operands: Any, options: Any, returns: Any = None, *, leading: int | None = None) -> None:
        self.operands, self.options, self.fields = operands, options, fields(operands)
        self.returns = _RETURNS[returns]
        self.has_activation = options._fields[0] == "activation"
        self.leading = len(self.fields) if leading is None else leading
        self.trailing = len(self.fields) - self.leading
        self.options_end = self.leading + len(options._fields) + _ACTIVATION.count(",") * self.has_activation

    def __str__(self) -> str:
        operands = [
            f"Tensor{f'({alias}!)' * field.written}{'?' * field.optional} {field.name}"
            for field, alias in zip(self.fields, string.ascii_lowercase, strict=False)
        ]
        hints = typing.get_type_hints(self.options).items()
        options = [_ACTIVATION if kind is Activation else f"{_TYPES[kind]} {name}" for name, kind in hints]
        trailing = [f"{operand}=None" for operand in operands[self.leading :]]
        return f"({', '.join(operands[: self.leading] + options + trailing)}) -> {self.returns}"

    def for_torch(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if not self.trailing:
            return arguments
        count = len(self.fields)
        return (*arguments[: self.leading], *arguments[count:], *arguments[self.leading : count])

    def from_torch(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """torch leaves out the last arguments if they have their defaults."""
        if not self.trailing:
            return arguments
        trailing = (*arguments[self.options_end :], *[None] * self.trailing)[: self.trailing]
        return (*arguments[: self.leading], *trailing, *arguments[self.leading : self.options_end])

    def flatten(self, operands: Any, options: Any) -> tuple[Any, ...]:
        if not self.has_activation:
            return (*operands, *options)
        a, *rest = options
        return (*operands, a.name, a.alpha, a.limit, a.up_offset, a.approx, *rest)

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Any, Any]:
        operands, options = arguments[: len(self.fields)], arguments[len(self.fields) :]
        if self.has_activation:
            options = _activation(*options[:5]), *options[5:]
        return self.operands(*operands), self.options(*[tuple(o) if type(o) is list else o for o in options])
