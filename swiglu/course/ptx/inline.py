"""Running inline PTX on the CPU, for Triton's interpreter: straight-line floating-point arithmetic, and no more.

A register is its bits, so a wrong type or constant goes wrong as it would on a GPU. An `.approx` instruction gives
the correctly rounded result: the hardware's own error is not imitated.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

OPERATIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {  # with the number of operands that each reads
    "add": (2, torch.add),
    "sub": (2, torch.sub),
    "mul": (2, torch.mul),
    "fma": (3, lambda a, b, c: a * b + c),
    "div": (2, torch.div),
    "min": (2, torch.fmin),
    "max": (2, torch.fmax),
    "neg": (1, torch.neg),
    "abs": (1, torch.abs),
    "ex2": (1, torch.exp2),
    "rcp": (1, torch.reciprocal),
    "tanh": (1, torch.tanh),
}
_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_WORDS = {16: torch.int16, 32: torch.int32}
_LETTERS = {16: ("h",), 32: ("r", "f")}


def run(asm: str, constraints: str, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], pack: int) -> None:
    """Fill `outputs`. All the arrays have one shape, and only their bits and the size of an element matter."""
    if outputs[0].size % pack:
        raise ValueError(f"pack={pack} does not divide a block of {outputs[0].size}")
    results = [word for x in outputs for word in _words(x, pack)]
    operands = results + [word for x in inputs for word in _words(np.array(x, order="C"), pack)]
    _check(constraints, [8 * word.element_size() for word in operands], len(results), pack)
    sizes = {f"${i}": 8 * word.element_size() for i, word in enumerate(operands)}
    values = {f"${i}": word for i, word in enumerate(operands) if i >= len(results)}

    text = re.sub(r"//.*", "", asm).strip()
    *statements, rest = (text[1:-1] if text[:1] + text[-1:] == "{}" else text).split(";")
    if rest.strip():
        raise ValueError(f"the PTX `{rest.strip()}` does not end with a semicolon")
    for statement in map(str.strip, statements):
        try:
            _execute(statement, sizes, values)
        except ValueError as error:
            raise ValueError(f"in the PTX `{statement}`: {error}") from None
    for i, word in enumerate(results):
        if f"${i}" not in values:
            raise ValueError(f"the PTX never writes its result, ${i}")
        word.copy_(values[f"${i}"])


def _words(x: np.ndarray, pack: int) -> tuple[Tensor, ...]:
    """The registers that hold each `pack` neighbours, as views."""
    size = min(4, x.itemsize * pack)
    return torch.from_numpy(x.reshape(-1, pack).view(f"i{size}")).unbind(1)


def _check(constraints: str, bits: list[int], results: int, pack: int) -> None:
    """LLVM may end the process on a mismatch, so it is better found here."""
    given = [letter.strip() for letter in constraints.split(",")]
    fitting = [["=" * (i < results) + letter for letter in _LETTERS.get(n, ())] for i, n in enumerate(bits)]
    if len(given) != len(fitting) or any(letter not in own for letter, own in zip(given, fitting, strict=True)):
        widths = " and ".join(f"${i} has {n} bits" for i, n in enumerate(bits))
        raise ValueError(
            f"the constraints {constraints!r} do not fit. With pack={pack}, {widths}. Each needs a letter, h for 16 "
            "bits and r or f for 32, and a result has = before it."
        )


def _execute(statement: str, sizes: dict[str, int], values: dict[str, Tensor]) -> None:
    if declared := re.fullmatch(r"\.reg\s*\.[bf](16|32)\s+(.+)", statement, re.DOTALL):
        sizes.update(dict.fromkeys(declared[2].replace(",", " ").split(), int(declared[1])))
        return
    if pair := re.fullmatch(r"mov\.b32\s+(\S+?)\s*,\s*\{\s*(\S+?)\s*,\s*(\S+?)\s*\}", statement):
        target, *halves = pair.groups()  # the low half comes first
        if [sizes.get(register) for register in pair.groups()] != [32, 16, 16]:
            raise ValueError("it joins two registers of 16 bits into one of 32")
        words = [values[half] if half in values else _constant(half, "b16", 16, sizes) for half in halves]
        values[target] = torch.stack(torch.broadcast_tensors(*words), 1).view(torch.int32).flatten()
        return
    parts = re.fullmatch(r"(\w+)((?:\.(?:rn|approx|ftz))*)\.(f32|b32|b16|b?f16(?:x2)?)\s+([^{]+)", statement)
    if not parts or not (parts[1] == "mov" or (parts[1] in OPERATIONS and parts[3] not in ("b32", "b16"))):
        raise ValueError(f"the course's interpreter runs only mov, {', '.join(OPERATIONS)}, on floats in registers")
    name, modifiers, kind, listed = parts.groups()
    target, *sources = (operand.strip() for operand in listed.split(","))
    bits, (count, operation) = 16 if kind.endswith("16") else 32, OPERATIONS.get(name, (1, torch.clone))
    if len(sources) != count:
        raise ValueError(f"{name} takes a result and {count} more, but has {len(sources)}")
    if target not in sizes:
        raise ValueError(f"{target} is neither an operand nor a declared register")
    for register in (target, *sources):
        if sizes.get(register, bits) != bits:
            raise ValueError(f".{kind} works on {bits} bits, but {register} has {sizes[register]}")
    words = [values[source] if source in values else _constant(source, kind, bits, sizes) for source in sources]
    if name == "mov":
        values[target] = words[0]
        return
    dtype = _TYPES[kind.removesuffix("x2")]

    def flush(x: Tensor) -> Tensor:
        return x.where(~(x.abs() < torch.finfo(dtype).tiny), 0 * x) if "ftz" in modifiers else x

    numbers = [flush(word.reshape(-1, 1).contiguous().view(dtype).double()) for word in words]
    values[target] = flush(operation(*numbers)).to(dtype).view(_WORDS[bits]).flatten()


def _constant(text: str, kind: str, bits: int, sizes: dict[str, int]) -> Tensor:
    if text in sizes:
        raise ValueError(f"{text} is read before anything is written to it")
    if kind in ("f32", "b32", "b16") and re.fullmatch(r"0[xXfF][0-9a-fA-F]{1,8}", text):
        return torch.tensor([int(text[2:], 16)]).to(_WORDS[bits])
    if kind == "f32" and re.fullmatch(r"-?\d+\.\d*(e-?\d+)?", text):
        return torch.tensor([float(text)], dtype=torch.float32).view(torch.int32)
    raise ValueError(f"{text} is not an operand, a declared register, or a constant that .{kind} takes")
