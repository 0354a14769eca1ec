"""Chapter 09: inline PTX, a JAX primitive, and races between threads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from swiglu.course import cases
from swiglu.course.cases import each, randn
from swiglu.course.grading import Compiled, Exercise, Kernel, Value, Wrong
from swiglu.course.runtime import worker
from swiglu.course.runtime.mode import is_kernel
from swiglu.course.runtime.observer import Observer

# 09.1 and 09.2: the reader writes an activation, and the grader puts it into a kernel.


def activate(function: Any, gate: Tensor) -> Tensor:
    from swiglu.course.exercises.activate import activate_kernel

    if not is_kernel(function):
        raise Wrong("Pass the function itself, with its `@triton.jit`.")
    y = torch.empty_like(gate)
    activate_kernel[(-(-len(gate) // 1024),)](gate, y, len(gate), function)
    return y


def exact(gate: Tensor) -> Tensor:
    return silu(gate)


def large(dtype: torch.dtype) -> Callable[[], tuple]:
    return lambda: (torch.empty(2**20, dtype=dtype, device="meta"),)


def scaled(even: float, odd: float) -> Callable[[Tensor], Tensor]:
    """The packed SiLU with these in place of the 0.5 for the even and for the odd elements."""

    def variant(gate: Tensor) -> Tensor:
        h = gate * torch.tensor([even, odd], dtype=gate.dtype).repeat(len(gate))[: len(gate)]
        return h + h * h.tanh()

    return variant


# 09.3

ELEMENTS = 8192 * 14336
SFU_US, MEMORY_US = ELEMENTS / (132 * 16 * 1980), 6 * ELEMENTS / 3.07e6


def times(sigmoid: float, tanh: float, whole: float) -> dict[str, float]:
    return {"sigmoid's units": sigmoid, "tanh's units": tanh, "whole kernel": whole}


# 09.4


def judge_primitive(function: Any) -> None:
    from swiglu.course.exercises.primitive import judge_divide

    judge_divide(function)


# 09.5


def hadamard(y: Tensor) -> Tensor:
    matrix = torch.ones(1, 1, dtype=y.dtype)
    for _ in range(7):
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1], [1, -1]]))
    return (y.view(-1, 128) @ matrix).flatten()


def transform(kernel: Any, y: Tensor) -> Tensor:
    z = torch.empty_like(y)
    kernel[(len(y) // 128,)](y, z)
    return z


class Races(Observer):
    """Records one program's accesses between its barriers. Each position in a block is taken for a thread."""

    def __init__(self) -> None:
        # Each stretch holds the accesses from one barrier to the next.
        self.stretches: list[list[tuple[str, np.ndarray]]] = [[]]

    def access(self, kind: str, program: tuple[int, ...], number: int, addresses: np.ndarray, size: int) -> None:
        self.stretches[-1].append((kind, addresses))

    def barrier(self) -> None:
        self.stretches.append([])


def race(accesses: list[tuple[str, np.ndarray]]) -> str | None:
    for i, (second, later) in enumerate(accesses):
        for first, earlier in accesses[:i]:
            clashes = [(a, b) for a, b in np.argwhere(earlier[:, None] == later).tolist() if a != b]
            if clashes and "store" in (first, second):
                a, b = clashes[0]
                if first == "store":
                    return f"thread {b} may {second} an element before thread {a} has stored it."
                return f"thread {b} may overwrite an element before thread {a} has loaded its old value."
    return None


def find_races(kernel: Any) -> None:
    from swiglu.course.runtime import triton_internals

    with triton_internals.watching(races := Races()):
        transform(kernel, torch.zeros(128))
    stretches = races.stretches
    for passed, accesses in enumerate(stretches):
        if fault := race(accesses):
            where = f"after barrier number {passed}" if passed else "before any barrier"
            raise Wrong(f"Right in the interpreter, but there is a race {where}: {fault}")
    for i in range(1, len(stretches)):
        if not race(stretches[i - 1] + stretches[i]):
            raise Wrong(f"Right and safe, but of its {len(stretches) - 1} barriers, number {i} prevents no race.")


class Racy(Kernel):
    """Races are looked for before anything runs on a GPU, where they would show only as wrong numbers."""

    def _grade_more(self, answer: Any) -> list[str]:
        worker.interpreted(find_races, answer)
        return ["no races", *super()._grade_more(answer)]


EXERCISES: dict[str, Exercise] = {
    "09.1": Kernel(
        "A lean sigmoid",
        exact,
        {name: make for name, make in cases.vectors(1).items() if name != "one element"} | cases.extreme(1, dims=1),
        run=activate,
        mistakes={
            "that is 2 to the power −gate. Scale the exponent by log₂e.": lambda gate: gate / (1 + (-gate).exp2()),
            "the exponent's sign is wrong.": lambda gate: gate * (-gate).sigmoid(),
            "the exponent is the bare gate. It needs a sign and a factor.": lambda gate: gate / (1 + gate.exp2()),
            "the factor is ln 2, where log₂e is needed.": lambda gate: gate / (1 + (-gate * np.log(2)).exp2()),
        },
        compiled=Compiled(
            large(torch.bfloat16),
            has={
                r"ex2\.approx\.ftz": "it has no ex2.approx.ftz.f32.",
                r"rcp\.approx\.ftz": "it has no rcp.approx.ftz.f32.",
            },
            lacks={r"\bdiv\.": "it still has a division. Every `/` is one, even by a constant: multiply."},
        ),
    ),
    "09.2": Kernel(
        "Ported to float16",
        exact,
        {"tiny": each(lambda: randn(4, dtype=torch.float16), 1), "ragged": each(lambda: randn(3001).half(), 1)},
        run=activate,
        # The tolerance is loose because 1 + tanh cancels, which the chapter goes on to measure.
        tolerance=(4e-3, 4e-3),
        mistakes={
            "the constant is not 0.5 in float16, and it fills only the low 16 bits.": scaled(1.75, 0),
            "those are the bits of 0.5 in bfloat16. Read as float16 they are 1.75.": scaled(1.75, 1.75),
            "every second element is multiplied by zero: the constant fills only the low 16 bits.": scaled(0.5, 0),
        },
        compiled=Compiled(large(torch.float16), has={r"tanh\.approx\.f16x2": "its tanh is not two at a time."}),
    ),
    "09.3": Value(
        "Predict the gain",
        times(2 * SFU_US, SFU_US, MEMORY_US),
        rtol=0.02,
        mistakes={
            "the times are added, but arithmetic goes on while loads are in flight.": times(
                2 * SFU_US, SFU_US, MEMORY_US + SFU_US
            ),
            "the kernel has to move its bytes too.": times(2 * SFU_US, SFU_US, SFU_US),
            "`y` is stored too, which makes 6 bytes per element.": times(2 * SFU_US, SFU_US, MEMORY_US * 4 / 6),
            "a sigmoid takes two SFU instructions.": times(SFU_US, SFU_US, MEMORY_US),
        },
    ),
    "09.4": Exercise("A primitive with two operands", judge=judge_primitive),
    "09.5": Racy(
        "The whole transform",
        hadamard,
        {"one block": each(lambda: randn(128), 1), "three blocks": each(lambda: randn(384), 1)},
        run=transform,
        tolerance=(1e-5, 1e-4),
        write_once=False,
    ),
}
