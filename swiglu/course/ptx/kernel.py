"""Runs a whole kernel's PTX, for all its threads at once: arithmetic, branches and global memory.

Threads cannot talk to each other: there is no shared memory, barrier, shuffle or tensor core.
"""

import math
import re
from typing import Any, Protocol

import numpy as np

from swiglu.course.ptx.machine import Bits, Machine
from swiglu.course.ptx.syntax import Instruction, Unsupported, elements, parse, width


class GlobalMemory(Protocol):
    def load(self, threads: np.ndarray, addresses: Bits, size: int) -> np.ndarray:
        """Returns a row of `size` bytes for each thread, as uint8."""

    def store(self, threads: np.ndarray, addresses: Bits, data: np.ndarray) -> None:
        """Stores a row of `data`, which is uint8, for each thread."""


def run(ptx: str, grid: tuple[int, ...], block: tuple[int, ...], pointers: list[int], memory: GlobalMemory) -> None:
    """Runs a kernel whose parameters are all pointers. Threads are numbered through each block in turn."""
    program = _parse_body(ptx)
    labels = {label.name.removesuffix(":"): i for i, label in enumerate(program) if label.name.endswith(":")}
    machine = _launch(grid, block)
    counters = np.zeros(len(machine.active), int)  # Each thread has a program counter of its own.
    # The threads that are furthest behind go next, so that those which diverged at a branch meet again.
    while (counter := counters.min()) < len(program):
        instruction = program[counter]
        machine.active = np.flatnonzero(counters == counter)
        counters[machine.active] += 1
        if instruction.guard:
            machine.active = machine.active[machine.read(instruction.guard) != 0]
        if not machine.active.size or instruction.name.endswith(":"):
            continue
        if instruction.opcode in ("ret", "exit"):
            counters[machine.active] = len(program)
        elif instruction.name == "bra":
            counters[machine.active] = labels[instruction.target]
        elif instruction.name in ("ld", "st"):
            _access(machine, instruction, pointers, memory)
        else:
            machine.execute(instruction)


def _parse_body(ptx: str) -> list[Instruction]:
    body = re.sub(r"//.*|\.pragma.*", "", ptx[ptx.index("{", ptx.index(".entry")) :])
    body = re.sub(r"(?m)^\s*[{}]|(?<=;)\s*\}", "", body)  # Scopes can go, because they only declare temporaries.
    statements = re.findall(r"\$\w+:|[^;\s][^;]*", body)
    return [parse(statement) for statement in statements if not statement.startswith(".reg")]


def _launch(grid: tuple[int, ...], block: tuple[int, ...]) -> Machine:
    """Returns a machine for every thread of the grid, with its special registers set."""
    threads = np.arange(math.prod(grid) * math.prod(block))
    machine, ids = Machine(len(threads)), np.unravel_index(threads, (*block, *grid), order="F")
    machine.write("%laneid", threads % math.prod(block) % 32)
    for i, axis in enumerate("xyz"):
        machine.write(f"%tid.{axis}", ids[i])
        machine.write(f"%ctaid.{axis}", ids[3 + i])
        machine.write(f"%ntid.{axis}", np.array(block[i]))
        machine.write(f"%nctaid.{axis}", np.array(grid[i]))
    return machine


def _access(machine: Machine, instruction: Instruction, pointers: list[int], memory: GlobalMemory) -> None:
    """Executes a load of a kernel parameter, or a load or store in global memory."""
    instruction.check_supported()
    is_load, size = instruction.name == "ld", width(instruction.type) // 8
    vector, address = instruction.operands[:2] if is_load else instruction.operands[1::-1]
    if is_load and "param" in instruction.modifiers and (parameter := re.fullmatch(r"\[\w+_param_(\d+)\]", address)):
        machine.write(vector, np.array(pointers[int(parameter[1])]))
        return
    if "global" not in instruction.modifiers:
        raise Unsupported(instruction.opcode)
    addresses: Any = sum(map(machine.read, address.strip("[] ").replace(" ", "").split("+")))
    registers = elements(vector)
    if is_load:
        dtype = f"i{size}" if instruction.type.startswith("s") else f"u{size}"
        words = memory.load(machine.active, addresses, size * len(registers)).view(dtype)
        for register, word in zip(registers, words.T, strict=True):
            machine.write(register, word)
    else:
        words = np.stack([machine.read(register).astype(f"u{size}") for register in registers], 1)
        memory.store(machine.active, addresses, words.view(np.uint8))
