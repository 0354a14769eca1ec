"""Simulates a CuTe launcher on the CPU, and records what each thread touches."""

import dataclasses
import inspect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cutlass import cute

from swiglu.course.cute import compiler
from swiglu.course.ptx import kernel
from swiglu.course.ptx.syntax import Unsupported
from swiglu.course.runtime import cute_internals, shipping
from swiglu.course.tracing.bounds import OutOfBounds, View, program_name
from swiglu.course.tracing.trace import Trace
from swiglu.course.tracing.traffic import Access, Step, TensorTraffic

SECTOR_BYTES = 32
MAX_THREADS = 2**17
# The tensors' simulated addresses lie this far apart, so that a stray one still tells which tensor was meant.
_ADDRESS_GAP = 2**44


@dataclass
class _Instruction:
    """One load or store, with a row of `elements` for each thread that executed it."""

    kind: str
    name: str
    threads: np.ndarray
    elements: np.ndarray
    itemsize: int
    sectors: int


@dataclass(repr=False)
class CuteTrace(Trace):
    """A trace whose programs are thread blocks. Its result maps a name to each tensor that was written."""

    threads_per_block: int
    instructions: list[_Instruction]

    @property
    def sectors(self) -> int:
        """How many sectors were asked for, summed over each load and store of each warp."""
        return sum(instruction.sectors for instruction in self.instructions)

    @property
    def sector_use(self) -> float:
        """The share of those sectors' bytes that the threads wanted. It is 1 if every access is coalesced."""
        return self.bytes / (SECTOR_BYTES * self.sectors)

    def widths(self, kind: str) -> dict[int, int]:
        """The bytes that each "load" or "store" moved, by its width in bits. Code that did not run does not count."""
        moved: Counter[int] = Counter()
        for one in self.instructions:
            if one.kind == kind:
                moved[8 * one.itemsize * one.elements.shape[1]] += one.itemsize * one.elements.size
        return dict(sorted(moved.items()))

    def threads(self, block: int = 0) -> Trace:
        """The trace of one block, by its place in the grid, with its threads as the programs."""
        first = block * self.threads_per_block
        tensors = {name: dataclasses.replace(tensor, accesses=[]) for name, tensor in self.tensors.items()}
        for one in self.instructions:
            for thread, elements in zip((one.threads - first).tolist(), one.elements, strict=True):
                if 0 <= thread < self.threads_per_block:
                    tensors[one.name].accesses.append(
                        Access(one.kind, 0, (thread,), elements, one.itemsize * elements.size)
                    )
        step = _step(self.steps[0].name, (self.threads_per_block,), tensors)
        return Trace(self.result, [step], tensors, origin=self.origin, labels=f"the threads of block {block}")


def trace(launcher: Callable, /, *args: Any, **kwargs: Any) -> CuteTrace:
    """Compile a launcher for these very tensors, and run its PTX. CPU tensors are written in place."""
    given = inspect.signature(launcher).bind(*args, **kwargs)
    names = [name for name, value in given.arguments.items() if isinstance(value, torch.Tensor)]
    return record(launcher, names, args, kwargs)


def record(launcher: Callable, names: list[str], args: tuple, kwargs: dict[str, Any]) -> CuteTrace:
    """Traces a launcher. `names` gives a name to each tensor among the arguments, in order."""
    values = [*args, *kwargs.values()]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError("a trace runs the kernel, so its tensors must hold data: these are on the meta device")
    if any(tensor.is_cuda for tensor in tensors):
        tensors = shipping.loads(shipping.dumps(tensors))
    report = compiler.compile_report(launcher, *args, **kwargs)
    if None in (*report.grid, *report.block):
        raise Unsupported("a grid that is known only at run time")
    if (count := math.prod((*report.grid, *report.block))) > MAX_THREADS:
        raise ValueError(f"it launches {count:,} threads, and a trace takes at most {MAX_THREADS:,}")

    # The launcher is folded into its kernel, which then has no parameters but the tensors' addresses.
    def folded(traced: tuple) -> None:
        rest = iter(traced)
        bound = [next(rest) if isinstance(value, torch.Tensor) else value for value in values]
        with cute_internals.launches(instead=lambda launch: launch.body()):
            launcher(*bound[: len(args)], **dict(zip(kwargs, bound[len(args) :], strict=True)))

    @cute.kernel
    def whole(traced: Any) -> None:
        folded(traced)

    @cute.jit
    def outer(traced: Any) -> None:
        whole(traced).launch(grid=report.grid, block=report.block)

    memory = _Memory(dict(zip(names, tensors, strict=True)), report)
    ptx = compiler.build(outer, [tuple(map(compiler.fake, tensors))], {}, "H100").__ptx__
    kernel.run(ptx, report.grid, report.block, memory.pointers, memory)
    return memory.trace()


class _Memory:
    def __init__(self, tensors: dict[str, torch.Tensor], report: compiler.CuteReport) -> None:
        self.tensors, self.report, self.block_size = tensors, report, math.prod(report.block)
        self.grid = report.grid[: max([1, *(i + 1 for i, size in enumerate(report.grid) if size > 1)])]
        self.pointers = [
            _ADDRESS_GAP * i + int(t.storage_offset()) * t.itemsize for i, t in enumerate(tensors.values(), 1)
        ]
        self.instructions: list[_Instruction] = []

    def load(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        storage, places = self._check("load", threads, addresses.astype(np.int64), size)
        return storage[places]

    def store(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
        storage, places = self._check("store", threads, addresses.astype(np.int64), data.shape[1])
        storage[places] = data

    def _check(self, kind: str, threads: np.ndarray, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Checks and records an access. Returns the tensor's storage as bytes, and those that each thread accesses."""
        number = int(np.clip(round(addresses[0] / _ADDRESS_GAP), 1, len(self.tensors)))
        name, tensor = list(self.tensors.items())[number - 1]
        view, places = View(tensor), np.add.outer(addresses - _ADDRESS_GAP * number, np.arange(size))
        elements = view.locate(view.storage.data_ptr() + places[:, :: view.itemsize])
        if (stray := (elements < 0) | (addresses % size != 0)[:, None]).any():
            row, column = np.argwhere(stray)[0]
            offset = places[row, 0] // view.itemsize + column - tensor.storage_offset()
            who = f"Thread {threads[row] % self.block_size} of block {program_name(self._block(threads[row]))}"
            what = f"{who} was about to {'load' if kind == 'load' else 'store to'} {name} + {offset}"
            if elements[row, column] >= 0:
                raise OutOfBounds(f"{what} as part of {size} bytes, at an address that is not a multiple of {size}.")
            raise OutOfBounds(
                f"{what}, out of bounds for a tensor of shape {view.shape} and strides {view.strides}.\n"
                "Is a predicate missing, or does it test the wrong coordinate?"
            )
        warps = threads // self.block_size * 32 + threads % self.block_size // 32
        sectors = len(set(zip(warps.tolist(), (addresses // SECTOR_BYTES).tolist(), strict=True)))
        self.instructions.append(_Instruction(kind, name, threads, elements, view.itemsize, sectors))
        return torch.empty(0, dtype=torch.uint8).set_(view.storage).numpy(), places

    def _block(self, thread: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(thread // self.block_size, self.grid, order="F")))

    def trace(self) -> CuteTrace:
        tensors = {name: TensorTraffic(tuple(t.shape), t.nbytes, False) for name, t in self.tensors.items()}
        for one in self.instructions:
            blocks = one.threads // self.block_size
            for block in np.unique(blocks):
                elements = one.elements[blocks == block].ravel()
                access = Access(
                    one.kind, 0, self._block(block * self.block_size), elements, one.itemsize * elements.size
                )
                tensors[one.name].accesses.append(access)
        written = {name: tensor for name, tensor in self.tensors.items() if tensors[name].stored}
        steps = [_step(self.report.kernel, self.grid, tensors)]
        words = {"origin": "Simulated from the kernel's PTX", "labels": "block ids"}
        return CuteTrace(written, steps, tensors, self.block_size, self.instructions, **words)


def _step(name: str, grid: tuple[int, ...], tensors: dict[str, TensorTraffic]) -> Step:
    return Step(name, grid, sum(t.loaded for t in tensors.values()), sum(t.stored for t in tensors.values()))
