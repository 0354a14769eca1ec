"""Executes PTX arithmetic on registers, for many threads at once.

A register holds only bits, so a wrong type or constant goes wrong as it would on a GPU. An `.approx` instruction gives
the correctly rounded result: the hardware's own error is not imitated.
"""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swiglu.course.ptx.syntax import Instruction, Unsupported, elements, is_float, literal, width

Bits = np.ndarray  # This holds a uint64 for each active thread.

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_FLOAT_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "fma": lambda a, b, c: a * b + c,
    "div": torch.div,
    "min": torch.fmin,
    "max": torch.fmax,
    "neg": torch.neg,
    "abs": torch.abs,
    "copysign": lambda a, b: b.copysign(a),
    "ex2": torch.exp2,
    "lg2": torch.log2,
    "rcp": torch.reciprocal,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "tanh": torch.tanh,
}
_INTEGER_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": operator.add,
    "sub": operator.sub,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # PTX rounds towards zero, and `//` alone rounds down.
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": operator.neg,
    "abs": operator.abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "bfe": lambda a, first, count: a << (64 - first - count) >> (64 - count),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ROUND_TO_INTEGER = {"rni": torch.round, "rzi": torch.trunc, "rmi": torch.floor, "rpi": torch.ceil}


class Machine:
    """The registers of `count` threads. Reads, writes and instructions apply to the threads listed in `active`."""

    def __init__(self, count: int) -> None:
        self.active = np.arange(count)
        self._registers: dict[str, Bits] = defaultdict(lambda: np.zeros(count, np.uint64))

    def read(self, operand: str) -> Bits:
        if operand.startswith("!"):
            return 1 - self.read(operand[1:])
        if (constant := literal(operand)) is not None:
            return np.full(len(self.active), constant, np.uint64)
        if operand not in self._registers and not re.fullmatch(r"%[a-z]+\d+", operand):
            raise Unsupported(operand)  # It names a special register or a variable.
        return self._registers[operand][self.active]

    def write(self, register: str, values: np.ndarray, bits: int = 64) -> None:
        self._registers[register][self.active] = values.astype(np.uint64) & np.uint64(2**bits - 1)

    def execute(self, instruction: Instruction) -> None:
        """Executes an instruction that touches only registers, and raises `Unsupported` for any other."""
        instruction.check_supported()
        with np.errstate(all="ignore"):
            self._handler(instruction)(instruction)

    def _handler(self, instruction: Instruction) -> Callable[[Instruction], None]:
        name, modifiers = instruction.name, instruction.modifiers
        if name in ("mov", "cvta"):
            return self._move
        if name == "selp":
            return self._select
        if name == "prmt" and len(modifiers) == 1:
            return self._permute_bytes
        if name == "setp" and modifiers[0][:2] in _COMPARISONS and len(instruction.sources) == 2:
            return self._compare
        if name == "cvt" and len(instruction.types) == 2:
            return self._convert
        if is_float(instruction.type):
            if name in _FLOAT_OPERATIONS:
                return self._float_arithmetic
        elif name in ("mul", "mad"):
            return self._multiply_integers
        elif name in _INTEGER_OPERATIONS:
            return self._integer_arithmetic
        raise Unsupported(instruction.opcode)

    # Instructions

    def _move(self, instruction: Instruction) -> None:
        """Either side may be a vector, so this also packs and unpacks."""
        bits, sources, targets = width(instruction.type), elements(instruction.sources[0]), elements(instruction.target)
        packed: Any = sum(self.read(source) << (i * bits // len(sources)) for i, source in enumerate(sources))
        for i, target in enumerate(targets):
            self.write(target, packed >> (i * bits // len(targets)), bits // len(targets))

    def _select(self, instruction: Instruction) -> None:
        if_true, if_false, predicate = map(self.read, instruction.sources)
        self.write(instruction.target, np.where(predicate, if_true, if_false), width(instruction.type))

    def _permute_bytes(self, instruction: Instruction) -> None:
        """Each nibble of the selector picks one of eight bytes. Its top bit asks for copies of that byte's sign."""
        low, high, selector = self._integer_sources(instruction)
        result = np.zeros_like(low)
        for i in range(4):
            nibble = selector >> 4 * i & 15
            byte = (high << 32 | low) >> 8 * (nibble & 7) & 255
            result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * i
        self.write(instruction.target, result, 32)

    def _compare(self, instruction: Instruction) -> None:
        """A comparison with NaN is false, unless it is an unordered one, whose name ends in u as in `ltu`."""
        if is_float(instruction.type):
            a, b = (values.numpy()[:, 0] for values in self._float_sources(instruction))
        else:
            a, b = self._integer_sources(instruction)
        comparison, has_nan = instruction.modifiers[0], (a != a) | (b != b)
        self.write(instruction.target, np.where(has_nan, comparison[2:] == "u", _COMPARISONS[comparison[:2]](a, b)), 1)

    def _convert(self, instruction: Instruction) -> None:
        target_type, source_type = instruction.types
        if is_float(source_type):
            exact = torch.cat(self._float_sources(instruction)[::-1], 1)  # The source of the low half is listed last.
        elif is_float(target_type):
            exact = torch.from_numpy(self._integer_sources(instruction)[0].astype(float))[:, None]
        else:
            self.write(instruction.target, self._integer_sources(instruction)[0])
            return
        exact = _ROUND_TO_INTEGER.get(instruction.modifiers[0], torch.clone)(exact)
        if is_float(target_type):
            self._write_floats(instruction, exact)
        else:
            self.write(instruction.target, exact[:, 0].nan_to_num(0).long().numpy(), width(target_type))

    def _float_arithmetic(self, instruction: Instruction) -> None:
        sources = self._float_sources(instruction)
        if "ftz" in instruction.modifiers:
            sources = [_flush_subnormals(values, _dtype(instruction.type)) for values in sources]
        self._write_floats(instruction, _FLOAT_OPERATIONS[instruction.name](*sources))

    def _multiply_integers(self, instruction: Instruction) -> None:
        bits, (a, b, *_) = width(instruction.type), self._integer_sources(instruction)
        product = a * b
        if "hi" in instruction.modifiers:  # Python's integers hold the 128 bits that this may need.
            product = ((a.astype(object) * b.astype(object)) >> bits) % 2**64
        total = product.astype(np.uint64) + (self.read(instruction.sources[2]) if instruction.name == "mad" else 0)
        self.write(instruction.target, total, 2 * bits if "wide" in instruction.modifiers else bits)

    def _integer_arithmetic(self, instruction: Instruction) -> None:
        result = _INTEGER_OPERATIONS[instruction.name](*self._integer_sources(instruction))
        self.write(instruction.target, result, width(instruction.type))

    # Between bits and numbers

    def _integer_sources(self, instruction: Instruction) -> list[np.ndarray]:
        """Returns each source extended to 64 bits, with its sign if the type has one."""
        spare = 64 - width(instruction.type)
        dtype = np.int64 if instruction.type.startswith("s") else np.uint64
        return [(self.read(source) << spare).view(dtype) >> spare for source in instruction.sources]

    def _float_sources(self, instruction: Instruction) -> list[Tensor]:
        """Returns each source in float64, with a row for each thread and a column for each number in the register."""
        words = (self.read(source).astype(f"u{width(instruction.type) // 8}") for source in instruction.sources)
        return [torch.from_numpy(w[:, None].view(np.uint8)).view(_dtype(instruction.type)).double() for w in words]

    def _write_floats(self, instruction: Instruction, exact: Tensor) -> None:
        """Rounds float64 results as the instruction's modifiers ask, and writes them to its target."""
        modifiers, dtype, bits = instruction.modifiers, _dtype(instruction.types[0]), width(instruction.types[0])
        if "sat" in modifiers:
            exact = exact.nan_to_num(0).clamp(0, 1)
        result = exact.to(dtype)
        for mode, overshot, towards in (
            ("rm", result > exact, -math.inf),
            ("rp", result < exact, math.inf),
            ("rz", result.abs() > exact.abs(), 0),
        ):
            if mode in modifiers:
                result = result.nextafter(torch.full_like(result, towards)).where(overshot, result)
        if "ftz" in modifiers:
            result = _flush_subnormals(result, dtype)
        self.write(instruction.target, result.view(torch.uint8).numpy().view(f"u{bits // 8}")[:, 0], bits)


def _dtype(type: str) -> torch.dtype:
    return _DTYPES[type.removesuffix("x2")]


def _flush_subnormals(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Replaces what is subnormal in `dtype` with a zero of the same sign."""
    return (0 * values).where(values.abs() < torch.finfo(dtype).tiny, values)
