"""Runs inline PTX, which may be straight-line floating-point arithmetic and no more.

A reader writes this PTX by hand, and no assembler has seen it yet. So each statement is checked before the machine
executes it, and a mistake is explained.
"""

import re
from collections.abc import Sequence

import numpy as np

from swiglu.course.ptx.machine import Machine
from swiglu.course.ptx.syntax import Instruction, elements, parse, width

# These are the instructions that inline PTX may use, each with the number of its sources.
_ARITY = dict(mov=1, add=2, sub=2, mul=2, fma=3, div=2, min=2, max=2, neg=1, abs=1, ex2=1, rcp=1, tanh=1)
_FLOAT_TYPES = ("f32", "f16", "f16x2", "bf16", "bf16x2")
_CONSTRAINT_LETTERS = {16: ("h",), 32: ("r", "f")}


def run(asm: str, constraints: str, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], pack: int) -> None:
    """Fills `outputs`. All the arrays have one shape, and only their bits and the size of an element matter."""
    if outputs[0].size % pack:
        raise ValueError(f"pack={pack} does not divide a block of {outputs[0].size}")
    results = [words for x in outputs for words in _registers(x, pack)]
    arguments = [words for x in inputs for words in _registers(np.array(x, order="C"), pack)]
    widths = [8 * words.itemsize for words in results + arguments]
    _check_constraints(constraints, widths, len(results), pack)

    machine, scope = Machine(len(results[0])), _Scope(widths, len(results))
    for i, words in enumerate(arguments, len(results)):
        machine.write(f"${i}", words)
    for statement in _statements(asm):
        if declaration := re.fullmatch(r"\.reg\s*\.[bf](16|32)\s+(.+)", statement, re.DOTALL):
            scope.declare(elements(declaration[2]), int(declaration[1]))
            continue
        instruction = parse(statement)
        try:
            scope.admit(instruction)
        except ValueError as error:
            raise ValueError(f"in the PTX `{statement}`: {error}") from None
        machine.execute(instruction)
    for i, words in enumerate(results):
        if f"${i}" not in scope.written:
            raise ValueError(f"the PTX never writes its result, ${i}")
        words[:] = machine.read(f"${i}")


def _registers(x: np.ndarray, pack: int) -> list[np.ndarray]:
    """Returns a view of `x` for each register that a thread needs to hold `pack` neighbouring elements."""
    return list(x.reshape(-1, pack).view(f"u{min(4, x.itemsize * pack)}").T)


def _statements(asm: str) -> list[str]:
    text = re.sub(r"//.*", "", asm).strip()
    *statements, rest = (text[1:-1] if text[:1] + text[-1:] == "{}" else text).split(";")
    if rest.strip():
        raise ValueError(f"the PTX `{rest.strip()}` does not end with a semicolon")
    return [statement.strip() for statement in statements]


def _check_constraints(constraints: str, widths: list[int], results: int, pack: int) -> None:
    """LLVM may end the process if the constraints do not fit the operands, so it is better to find that here."""
    given = [letter.strip() for letter in constraints.split(",")]
    fitting = [
        ["=" * (i < results) + letter for letter in _CONSTRAINT_LETTERS.get(bits, ())] for i, bits in enumerate(widths)
    ]
    if len(given) != len(fitting) or any(letter not in own for letter, own in zip(given, fitting, strict=True)):
        described = " and ".join(f"${i} has {bits} bits" for i, bits in enumerate(widths))
        raise ValueError(
            f"the constraints {constraints!r} do not fit. With pack={pack}, {described}. Each needs a letter, h for 16 "
            "bits and r or f for 32, and a result has = before it."
        )


class _Scope:
    """The registers that a snippet may name, and which of them hold a value so far. The results come first."""

    def __init__(self, widths: list[int], results: int) -> None:
        self.widths = {f"${i}": bits for i, bits in enumerate(widths)}
        self.written = set(list(self.widths)[results:])

    def declare(self, registers: list[str], bits: int) -> None:
        self.widths.update(dict.fromkeys(registers, bits))

    def admit(self, instruction: Instruction) -> None:
        """Raises `ValueError` at a mistake, and otherwise notes that the instruction's target now holds a value."""
        has_vector = any("{" in operand for operand in instruction.operands)
        packs = has_vector and _packs_two_halves(instruction)
        if instruction.guard or not _is_allowed(instruction) or (has_vector and not packs):
            raise ValueError(f"the course's interpreter runs only {', '.join(_ARITY)}, on floats in registers")
        sources = self._check_packing(instruction) if packs else self._check_operands(instruction)
        for source in sources:
            self._check_readable(source, instruction.type)
        self.written.add(instruction.target)

    def _check_packing(self, instruction: Instruction) -> Sequence[str]:
        """Checks the widths of a `mov` that packs two halves, and returns its sources."""
        halves = elements(instruction.sources[0])
        if [self.widths.get(register) for register in (instruction.target, *halves)] != [32, 16, 16]:
            raise ValueError("it joins two registers of 16 bits into one of 32")
        return halves

    def _check_operands(self, instruction: Instruction) -> Sequence[str]:
        """Checks the number and the widths of any other instruction's operands, and returns its sources."""
        name, sources, bits = instruction.name, instruction.sources, width(instruction.type)
        if len(sources) != _ARITY[name]:
            raise ValueError(f"{name} takes a result and {_ARITY[name]} more, but has {len(sources)}")
        if instruction.target not in self.widths:
            raise ValueError(f"{instruction.target} is neither an operand nor a declared register")
        for register in instruction.operands:
            if (actual := self.widths.get(register, bits)) != bits:
                raise ValueError(f".{instruction.type} works on {bits} bits, but {register} has {actual}")
        return sources

    def _check_readable(self, source: str, type: str) -> None:
        if source in self.written:
            return
        if source in self.widths:
            raise ValueError(f"{source} is read before anything is written to it")
        hexadecimal = type in ("f32", "b32", "b16") and re.fullmatch(r"0[xXfF][0-9a-fA-F]{1,8}", source)
        decimal = type == "f32" and re.fullmatch(r"-?\d+\.\d*(e-?\d+)?", source)
        if not (hexadecimal or decimal):
            raise ValueError(f"{source} is not an operand, a declared register, or a constant that .{type} takes")


def _is_allowed(instruction: Instruction) -> bool:
    """Whether it is a `mov`, or arithmetic on floats with no modifiers but `.rn`, `.approx` and `.ftz`."""
    if instruction.name not in _ARITY or not instruction.modifiers:
        return False
    *modifiers, type = instruction.modifiers
    types = _FLOAT_TYPES + ("b32", "b16") * (instruction.name == "mov")
    return type in types and set(modifiers) <= {"rn", "approx", "ftz"}


def _packs_two_halves(instruction: Instruction) -> bool:
    """Whether it has the form `mov.b32 target, {low, high}`."""
    return instruction.opcode == "mov.b32" and [len(elements(operand)) for operand in instruction.operands] == [1, 2]
