"""An account of the memory that a training step holds, kept on the "meta" device, where tensors are only shapes."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swiglu.course.runtime import mode, torch_internals, worker
from swiglu.course.runtime.observer import Call, Observer
from swiglu.course.tracing.tracer import gemm_flops, named_tensors


@dataclass(frozen=True)
class Entry:
    """One torch operation or launch. `moved` is the size of its operands and results, and `held` is all that lives."""

    name: str
    flops: int
    moved: int
    held: int


@dataclass(frozen=True, repr=False)
class Ledger:
    """Bytes beyond the inputs. The first `forward` entries are the forward pass."""

    entries: list[Entry]
    forward: int
    saved: int  # This much is held between the two passes, not counting the output.
    results: int  # This is the size of the output and the gradients.

    @property
    def peak(self) -> int:
        return max((entry.held for entry in self.entries), default=0)

    @property
    def working(self) -> int:
        return self.peak - self.results

    @property
    def flops(self) -> int:
        return sum(entry.flops for entry in self.entries)

    def __repr__(self) -> str:
        width = max([len("operation"), *(len(entry.name) for entry in self.entries)])
        lines = [f"{'':<10}{'operation':<{width}}  MiB held"]
        for i, entry in enumerate(self.entries):
            phase = "forward" if i == 0 else "backward" if i == self.forward else ""
            lines.append(f"{phase:<10}{entry.name:<{width}}  {entry.held / 2**20:>8,.0f}")
        totals = {"saved": self.saved, "peak": self.peak, "working": self.working}
        return "\n".join([*lines, ", ".join(f"{name} {size / 2**20:,.0f} MiB" for name, size in totals.items())])


def ledger(function: Callable[..., Tensor], /, *args: Any) -> Ledger:
    """Account for `function(*args)`, and for its backward pass if the result needs one. Nothing is computed.

    The tensors must be on the "meta" device. Gradients are taken for those in `args` that require them, and for a
    module's parameters. A custom op is one entry: what it allocates and frees inside is not seen.

    Args:
        function: A function or a module that returns a tensor.
        *args: Its positional arguments.
    """
    for _, tensor in named_tensors(_inputs(function, args)):
        if not tensor.is_meta:
            raise ValueError(f'a ledger needs tensors on the "meta" device, but one is on {tensor.device}')
    return worker.interpreted(_ledger, function, args)


def _inputs(function: Callable, args: tuple) -> list[Any]:
    return [*args, *(function.parameters() if isinstance(function, torch.nn.Module) else ())]


def _ledger(function: Callable[..., Tensor], args: tuple) -> Ledger:
    keeper = _Bookkeeper()
    with contextlib.ExitStack() as stack:
        if mode.has_triton():
            from swiglu.course.runtime import triton_internals

            stack.enter_context(triton_internals.watching(keeper))
        with keeper:
            out = function(*args)
        if not isinstance(out, Tensor):
            raise TypeError(f"a ledger needs a function that returns one tensor, but it returned {type(out).__name__}")
        forward, saved, results = len(keeper.entries), keeper.held() - out.nbytes, [out]
        if out.requires_grad:
            leaves = [tensor for _, tensor in named_tensors(_inputs(function, args)) if tensor.requires_grad]
            d_out = torch.empty_like(out)
            with keeper:
                results += torch.autograd.grad(out, leaves, d_out, allow_unused=True)
    return Ledger(keeper.entries, forward, saved, sum(tensor.nbytes for _, tensor in named_tensors(results)))


class _Bookkeeper(torch_internals.DispatchMode, Observer):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def held(self) -> int:
        return sum(storage.nbytes() for storage in self.alive)

    def launch(self, call: Call, run: Callable[[], None]) -> None:
        moved = sum(value.nbytes for _, value, _ in call.leaves() if isinstance(value, Tensor))
        self.entries.append(Entry(call.kernel.fn.__name__, 0, moved, self.held()))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        # An output that is given needs no work, and torch 2.11 has no rule for addmm's `out_dtype` on this device.
        result = kwargs["out"] if "out" in kwargs and kwargs["out"].numel() else op(*args, **kwargs)
        operands, results = ([tensor for _, tensor in named_tensors(value)] for value in (args, result))
        old = {tensor.untyped_storage() for _, tensor in named_tensors([args, kwargs])}
        new = {tensor.untyped_storage() for tensor in results} - old
        self.alive |= new
        if new or torch_internals.mutates(op):
            moved = 0 if "empty" in name else sum(tensor.nbytes for tensor in operands + results)
            self.entries.append(Entry(name, gemm_flops(name, args, result), moved, self.held()))
        return result
