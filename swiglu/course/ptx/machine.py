"""Running a kernel's PTX on the CPU, for all its threads at once: arithmetic, branches and global memory.

A register is its bits. An `.approx` instruction gives the correctly rounded result, so a GPU's last bits differ.
Threads cannot talk to each other: there is no shared memory, barrier, shuffle or tensor core.
"""

import math
import operator
import re
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from swiglu.course.ptx import inline

Bits = np.ndarray  # uint64, one for each running thread

_TYPE = re.compile(r"[bsu](8|16|32|64)|f32|b?f16(x2)?|pred")
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_ON_FLOATS: dict[str, Callable] = {name: function for name, (_, function) in inline.OPERATIONS.items()}
_ON_FLOATS |= {"sqrt": torch.sqrt, "rsqrt": torch.rsqrt, "lg2": torch.log2, "copysign": lambda a, b: b.copysign(a)}
_WHOLE = {"rni": torch.round, "rzi": torch.trunc, "rmi": torch.floor, "rpi": torch.ceil}
_ON_INTEGERS: dict[str, Callable] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": np.minimum, "max": np.maximum},
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "rem": np.fmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "bfe": lambda a, first, count: a << (64 - first - count) >> (64 - count),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Unsupported(NotImplementedError):
    """The kernel needs something that is not simulated."""

    def __str__(self) -> str:
        return f"the simulator does not handle {self.args[0]}"


class Memory(Protocol):
    def load(self, threads: np.ndarray, addresses: Bits, size: int) -> np.ndarray:
        """`size` bytes for each thread, as uint8."""

    def store(self, threads: np.ndarray, addresses: Bits, data: np.ndarray) -> None: ...


def run(ptx: str, grid: tuple[int, ...], block: tuple[int, ...], pointers: list[int], memory: Memory) -> None:
    """Run a kernel whose parameters are all pointers. Threads are numbered through each block in turn."""
    body = re.sub(r"//.*|\.pragma.*", "", ptx[ptx.index("{", ptx.index(".entry")) :])
    body = re.sub(r"(?m)^\s*[{}]|(?<=;)\s*\}", "", body)  # scopes, which only declare temporaries
    statements = [" ".join(part.split()) for part in re.findall(r"\$\w+:|[^;\s][^;]*", body)]
    statements = [statement for statement in statements if not statement.startswith(".reg")]
    machine = _Machine(grid, block, pointers, memory)
    places = np.zeros(machine.count, int)  # the threads that are furthest behind go next, so branches meet again
    with np.errstate(all="ignore"):
        while (place := places.min()) < len(statements):
            machine.threads = np.flatnonzero(places == place)
            places[machine.threads] += 1
            parts = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", statements[place])
            assert parts
            guard, opcode, rest = parts.groups()
            if guard:
                machine.threads = machine.threads[machine.read(guard) != 0]
            if opcode in ("ret", "exit", "bra", "bra.uni"):
                places[machine.threads] = statements.index(f"{rest}:") if rest else len(statements)
            elif machine.threads.size and not opcode.endswith(":"):
                machine.execute(opcode, re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest))


class _Machine:
    def __init__(self, grid: tuple[int, ...], block: tuple[int, ...], pointers: list[int], memory: Memory) -> None:
        self.count, self.pointers, self.memory = math.prod(grid) * math.prod(block), pointers, memory
        self.threads = np.arange(self.count)
        ids = np.unravel_index(self.threads, (*block, *grid), order="F")
        special = {"%laneid": self.threads % math.prod(block) % 32}
        for i, axis in enumerate("xyz"):
            special |= {f"%tid.{axis}": ids[i], f"%ctaid.{axis}": ids[3 + i]}
            special |= {f"%ntid.{axis}": 0 * ids[i] + block[i], f"%nctaid.{axis}": 0 * ids[i] + grid[i]}
        self.registers = {name: values.astype(np.uint64) for name, values in special.items()}

    def read(self, operand: str) -> Bits:
        if operand.startswith("!"):
            return 1 - self.read(operand[1:])
        if re.fullmatch(r"-?\d+U?|0[xf][0-9A-Fa-f]+U?", operand):
            return np.full(len(self.threads), int(operand.replace("0f", "0x").rstrip("U"), 0) % 2**64, np.uint64)
        if operand not in self.registers and not re.fullmatch(r"%[a-z]+\d+", operand):
            raise Unsupported(operand)
        return self._register(operand)[self.threads]

    def write(self, register: str, values: np.ndarray, bits: int) -> None:
        self._register(register)[self.threads] = values.astype(np.uint64) & np.uint64(2**bits - 1)

    def _register(self, name: str) -> Bits:
        return self.registers.setdefault(name, np.zeros(self.count, np.uint64))

    def integer(self, operand: str, kind: str) -> np.ndarray:
        """In 64 bits, signed if `kind` is."""
        spare = 64 - _width(kind)
        return (self.read(operand) << spare).view(np.int64 if kind[0] == "s" else np.uint64) >> spare

    def floats(self, operand: str, kind: str) -> torch.Tensor:
        """In float64, with a column for each number in the register."""
        words = self.read(operand).astype(f"u{_width(kind) // 8}")[:, None]
        return torch.from_numpy(words.view(np.uint8)).view(_FLOATS[kind.removesuffix("x2")]).double()

    def write_floats(self, register: str, exact: torch.Tensor, kind: str, modifiers: list[str]) -> None:
        exact = exact.nan_to_num(0).clamp(0, 1) if "sat" in modifiers else exact
        result = exact.to(_FLOATS[kind.removesuffix("x2")])
        for name, beyond, towards in (
            ("rm", result > exact, -math.inf),
            ("rp", result < exact, math.inf),
            ("rz", result.abs() > exact.abs(), 0),
        ):
            if name in modifiers:
                result = result.nextafter(torch.full_like(result, towards)).where(beyond, result)
        if "ftz" in modifiers:
            result = (0 * result).where(result.abs() < torch.finfo(result.dtype).tiny, result)
        self.write(register, result.view(torch.uint8).numpy().view(f"u{_width(kind) // 8}")[:, 0], _width(kind))

    def execute(self, opcode: str, operands: list[str]) -> None:
        name, *modifiers = opcode.split(".")
        kinds = [modifier for modifier in modifiers if _TYPE.fullmatch(modifier)]
        if not kinds or {"f64", "cc", "relu", "NaN"} & set(modifiers) or "|" in operands[0]:
            raise Unsupported(opcode)
        (target, *sources), kind = operands, kinds[-1]
        if name == "ld" and "param" in modifiers and (number := re.fullmatch(r"\[\w+_param_(\d+)\]", sources[0])):
            self.write(target, np.array(self.pointers[int(number[1])]), 64)
        elif name in ("ld", "st") and "global" in modifiers:
            registers, place = operands[:2] if name == "ld" else operands[1::-1]
            self._access(name, registers, place, kind)
        elif name in ("mov", "cvta"):
            parts, whole = _parts(sources[0]), _width(kind)
            value: Any = sum(self.read(part) << (i * whole // len(parts)) for i, part in enumerate(parts))
            for i, part in enumerate(parts := _parts(target)):
                self.write(part, value >> (i * whole // len(parts)), whole // len(parts))
        elif name == "selp":
            self.write(target, np.where(self.read(sources[2]), *map(self.read, sources[:2])), _width(kind))
        elif name == "prmt" and len(modifiers) == 1:
            low, high, choice = (self.integer(source, kind) for source in sources)
            picked = [((high << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255, choice >> 4 * i & 8) for i in range(4)]
            value = sum(np.where(sign, (byte >> 7) * 255, byte) << 8 * i for i, (byte, sign) in enumerate(picked))
            self.write(target, value, 32)
        elif name == "setp" and modifiers[0][:2] in _COMPARISONS and len(sources) == 2:
            a, b = (self.floats(s, kind).numpy()[:, 0] if "f" in kind else self.integer(s, kind) for s in sources)
            unordered = (a != a) | (b != b)
            self.write(target, np.where(unordered, modifiers[0][2:] == "u", _COMPARISONS[modifiers[0][:2]](a, b)), 1)
        elif name == "cvt" and len(kinds) == 2:
            self._convert(target, sources, kinds[0], kind, modifiers)
        elif "f" in kind and name in _ON_FLOATS:
            self.write_floats(target, _ON_FLOATS[name](*(self.floats(s, kind) for s in sources)), kind, modifiers)
        elif name in ("mul", "mad"):
            a, b = (self.integer(source, kind) for source in sources[:2])
            product = ((a.astype(object) * b.astype(object)) >> _width(kind)) % 2**64 if "hi" in modifiers else a * b
            total = product.astype(np.uint64) + (self.read(sources[2]) if name == "mad" else 0)
            self.write(target, total, _width(kind) * (2 if "wide" in modifiers else 1))
        elif name in _ON_INTEGERS and "f" not in kind:
            self.write(target, _ON_INTEGERS[name](*(self.integer(source, kind) for source in sources)), _width(kind))
        else:
            raise Unsupported(opcode)

    def _access(self, name: str, registers: str, place: str, kind: str) -> None:
        addresses: Any = sum(map(self.read, place.strip("[] ").replace(" ", "").split("+")))
        parts, size = _parts(registers), _width(kind) // 8
        if name == "st":
            words = np.stack([self.read(part).astype(f"u{size}") for part in parts], 1)
            self.memory.store(self.threads, addresses, words.view(np.uint8))
            return
        words = self.memory.load(self.threads, addresses, size * len(parts)).view(f"{'ui'[kind[0] == 's']}{size}")
        for part, word in zip(parts, words.T, strict=True):
            self.write(part, word, 64)

    def _convert(self, target: str, sources: list[str], to: str, kind: str, modifiers: list[str]) -> None:
        if "f" not in kind and "f" not in to:
            self.write(target, self.integer(sources[0], kind), 64)
            return
        if "f" in kind:
            exact = torch.cat([self.floats(source, kind) for source in reversed(sources)], 1)  # the low half is last
        else:
            exact = torch.from_numpy(self.integer(sources[0], kind).astype(float))[:, None]
        exact = _WHOLE.get(modifiers[0], torch.clone)(exact)
        if "f" in to:
            self.write_floats(target, exact, to, modifiers)
        else:
            self.write(target, exact[:, 0].nan_to_num(0).long().numpy(), _width(to))


def _parts(operand: str) -> list[str]:
    return operand.strip("{}").replace(",", " ").split()


def _width(kind: str) -> int:
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bfsu"))
