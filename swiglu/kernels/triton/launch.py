"""Launching a Triton kernel without paying for the same decisions twice.

`kernel[grid](...)` works out on every call which compiled variant the arguments need, and that takes longer than a
small kernel runs. A launcher only ever sees one signature, so its first call goes through `kernel[grid]`, and later
calls hand fresh addresses to the kernel that this compiled. Every private name of Triton's runtime is in this file.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.tools.tensor_descriptor import TensorDescriptor

from swiglu.kernels import launcher
from swiglu.kernels.launcher import Launcher
from swiglu.layout import rows
from swiglu.operands import unpacked
from swiglu.torch_internals import current_stream

INTERPRETED: bool = knobs.runtime.interpret

if INTERPRETED:
    from swiglu.kernels.triton import interpreter


def is_hopper(device: torch.device) -> bool:
    # The interpreter copies each CUDA tensor to the host on its own, which breaks the distance between two weights.
    return launcher.is_hopper(device) and not (INTERPRETED and device.type == "cuda")


def operand_names(kernel: Any) -> list[str]:
    """The operands that a kernel takes: the one called x goes to its parameter `x` or `x_ptr`."""
    return [parameter.removesuffix("_ptr") for parameter in kernel.arg_names]


class Pointer(NamedTuple):
    """All that a tensor descriptor needs of a tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class Descriptor(NamedTuple):
    """A TMA descriptor but for its address, which is that of the operand called `start`."""

    start: str
    shape: list[int]
    strides: list[int]
    block: list[int]
    second: str | None = None  # If given, the descriptor has one more dimension, which steps to this operand.

    def at(self, operands: Mapping[str, Any]) -> TensorDescriptor:
        start = operands[self.start]
        if self.second is None:
            return TensorDescriptor(start, self.shape, self.strides, self.block)
        distance = (operands[self.second].data_ptr() - start.data_ptr()) // start.dtype.itemsize
        return TensorDescriptor(start, [2, *self.shape], [distance, *self.strides], [2, *self.block])


def describe(name: str, operand: Tensor, block_rows: int, block_columns: int, spread: int = 1) -> Descriptor:
    """For an operand with one row per token. `spread=2` takes in the elements between those of an interleaved view."""
    matrix = rows(operand)
    shape = [matrix.shape[0], matrix.shape[1] * spread]
    return Descriptor(name, shape, [matrix.stride(0), 1], [block_rows, block_columns])


class TritonLauncher(Launcher):
    """Passes each operand to the parameter of its name, unless `arguments` has something else for that parameter."""

    def __init__(
        self, kernel: Any, programs: int, operands: Any, layout: str | None, arguments: dict[str, Any], **options: int
    ) -> None:
        super().__init__(operands, layout)
        self.kernel, self.programs, self.options = kernel, programs, options
        self.constants = [arguments.get(parameter) for parameter in kernel.arg_names]
        self.descriptors = [(slot, each) for slot, each in enumerate(self.constants) if isinstance(each, Descriptor)]
        self.pointers = [
            (slot, self.names.index(name))
            for slot, name in enumerate(operand_names(kernel))
            if name in self.names and kernel.arg_names[slot] not in arguments
        ]
        self.compiled: Any = None  # This keeps the code loaded: Triton unloads it when the object is freed.

    def launch(self, operands: Any, addresses: list[int]) -> None:
        if self.descriptors and self.device >= 0:
            # A descriptor is encoded by the driver, which needs a context. A new thread has none until this call.
            torch.cuda.set_device(self.device)
        if (compiled := self.compiled) is None or _is_profiled():
            return self._launch_through_jit(operands)
        arguments = self.constants.copy()
        for slot, view in self.pointers:
            arguments[slot] = addresses[view]
        if self.descriptors:
            pointers = dict(zip(self.names, map(Pointer, addresses, self.dtypes), strict=True))
            for slot, descriptor in self.descriptors:
                arguments[slot] = descriptor.at(pointers)
        stream = current_stream(self.device)
        compiled.run(self.programs, 1, 1, stream, compiled.function, compiled.packed_metadata, *_NO_HOOKS, *arguments)

    def _launch_through_jit(self, operands: Any) -> None:
        if INTERPRETED:
            interpreter.correct()
        views, arguments = unpacked(operands, self.layout)._asdict(), self.constants.copy()
        for slot, view in self.pointers:
            arguments[slot] = views[self.names[view]]
        for slot, descriptor in self.descriptors:
            arguments[slot] = descriptor.at(views)
        compiled = self.kernel[(self.programs,)](*arguments, **self.options)
        if all(hasattr(compiled, name) for name in ("run", "function", "packed_metadata")):
            self.compiled = compiled


_NO_HOOKS = None, None, None  # The launch's metadata, and the hooks before and after it.


def _is_profiled() -> bool:
    """Whether a launch hook is set. Each is a chain of functions, unless someone has assigned a function or None."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))
