"""Parses one PTX instruction, such as `@%p1 add.rn.f32 %f3, %f1, 0f3F800000`."""

import re
from dataclasses import dataclass

import torch

_TYPE = re.compile(r"[bsu](8|16|32|64)|f32|b?f16(x2)?|pred")
_UNSUPPORTED_MODIFIERS = {"f64", "cc", "relu", "NaN"}
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^{\[]*[}\]])")


class Unsupported(NotImplementedError):
    """The kernel needs something that is not simulated."""

    def __str__(self) -> str:
        return f"the simulator does not handle {self.args[0]}"


@dataclass(frozen=True)
class Instruction:
    """In the example above, the guard is `%p1`, the name is `add`, and the modifiers are `rn` and `f32`."""

    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]

    @property
    def opcode(self) -> str:
        return ".".join([self.name, *self.modifiers])

    @property
    def target(self) -> str:
        return self.operands[0]

    @property
    def sources(self) -> tuple[str, ...]:
        return self.operands[1:]

    @property
    def types(self) -> list[str]:
        """The modifiers that name a type. Only `cvt` has two: its target's, and then its sources'."""
        return [modifier for modifier in self.modifiers if _TYPE.fullmatch(modifier)]

    @property
    def type(self) -> str:
        """The type of the sources."""
        return self.types[-1]

    def check_supported(self) -> None:
        """Refuses an instruction with no known type, with a modifier that is not simulated, or with two targets."""
        if not self.types or _UNSUPPORTED_MODIFIERS & set(self.modifiers) or "|" in self.target:
            raise Unsupported(self.opcode)


def parse(statement: str) -> Instruction:
    """Parses a statement without its semicolon. A label comes out as an instruction whose name ends in a colon."""
    words = statement.split()
    guard = words.pop(0)[1:] if words and words[0].startswith("@") else None
    name, *modifiers = (words[0] if words else "").split(".")
    operands = _COMMA_OUTSIDE_BRACKETS.split(" ".join(words[1:])) if words[1:] else []
    return Instruction(guard, name, tuple(modifiers), tuple(map(str.strip, operands)))


def width(type: str) -> int:
    """The bits that a value of this type takes in a register."""
    return 1 if type == "pred" else 32 if type.endswith("x2") else int(type.lstrip("bfsu"))


def is_float(type: str) -> bool:
    return "f" in type


def elements(operand: str) -> list[str]:
    """The registers of a vector operand such as `{%r1, %r2}`, lowest first. Any other operand is its own element."""
    return operand.strip("{}").replace(",", " ").split()


def literal(operand: str) -> int | None:
    """The bits of a constant, or None if the operand is not one. A number with a decimal point is a float32."""
    if re.fullmatch(r"0[xXfF][0-9A-Fa-f]+U?", operand):
        return int(operand[2:].rstrip("U"), 16)
    if re.fullmatch(r"-?\d+U?", operand):
        return int(operand.rstrip("U")) % 2**64
    if re.fullmatch(r"-?\d+\.\d*(e-?\d+)?", operand):
        return int(torch.tensor(float(operand), dtype=torch.float32).view(torch.int32)) % 2**32
    return None
