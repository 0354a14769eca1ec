"""Stopping an interpreted kernel before it touches memory that is not its own."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from swiglu.course.runtime.observer import Call, Observer

_VERBS = {"load": "load", "store": "store to", "atomic": "update"}
_MAX_TABLE_ENTRIES = 4096  # A tensor of int64 up to this size may be a table of addresses, or of distances.


class OutOfBounds(IndexError):
    """A kernel was about to access memory outside the tensor that its pointer came from."""


def program_name(program: tuple[int, ...]) -> str:
    return str(program[0] if len(program) == 1 else program)


class View:
    """Where a tensor's elements lie. It keeps their storage alive, so that no other tensor gets their addresses."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage, self.itemsize = tensor.untyped_storage(), tensor.element_size()
        self.address = self.storage.data_ptr() + int(tensor.storage_offset()) * self.itemsize
        self.shape, self.strides = tuple(tensor.shape), tensor.stride()
        self.numel, self.contiguous = tensor.numel(), tensor.is_contiguous()
        self.key = self.address, self.shape, self.strides, self.itemsize

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The elements' offsets in rising order, and the flat index of the first element at each."""
        steps = (np.arange(size) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return np.unique(functools.reduce(np.add.outer, steps), return_index=True)

    def locate(self, addresses: np.ndarray) -> np.ndarray:
        """The flat index of the element at each address, or -1 where there is none."""
        offsets = (addresses - self.address) // self.itemsize
        if self.contiguous:
            return np.where((offsets >= 0) & (offsets < self.numel), offsets, -1)
        table, indices = self._table
        nearest = np.searchsorted(table, offsets).clip(max=len(table) - 1)
        return np.where(table[nearest] == offsets, indices[nearest], -1)


def live_views(addresses: np.ndarray) -> Iterator[View]:
    """Finds this process's tensors that hold any of the addresses. A table of pointers may be all that names them."""
    for value in gc.get_objects():
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu:
            with contextlib.suppress(RuntimeError):  # A sparse tensor, for one, has no storage.
                storage = value.untyped_storage()
                offsets = addresses - storage.data_ptr()
                if value.numel() and ((offsets >= 0) & (offsets < storage.nbytes())).any():
                    yield View(value)


class Bounds:
    """The memory that one launch may touch. Its tensor arguments are numbered from 1."""

    def __init__(self, call: Call, inputs: Iterable[View] = ()) -> None:
        self.kernel, self.rank = call.kernel.fn.__name__, len(call.grid)
        leaves = list(call.leaves())
        tensors = [(name, value, described) for name, value, described in leaves if isinstance(value, torch.Tensor)]
        for name, tensor, _ in tensors:
            if tensor.device.type != "cpu":
                raise ValueError(
                    f"the interpreter needs CPU tensors, but {name} of {self.kernel} is on {tensor.device}"
                )
        self.names = [name for name, _, _ in tensors]
        self.views = [View(tensor) for _, tensor, _ in tensors]
        self.described = [described for _, _, described in tensors]
        self.given = [*self.views, *inputs]
        self.integers = {value for _, value, _ in leaves if type(value) is int and value}
        for _, tensor, _ in tensors:
            if tensor.dtype == torch.int64 and tensor.numel() <= _MAX_TABLE_ENTRIES:
                self.integers.update(filter(None, np.ravel(tensor.tolist()).tolist()))

    def number(self, tensor: torch.Tensor) -> int:
        return 1 + [view.key for view in self.views].index(View(tensor).key)

    def reachable(self, number: int, known: Iterable[View], addresses: np.ndarray) -> Iterable[View]:
        """The tensors that the pointers with these addresses may reach.

        Besides its own, they are the arguments that share its storage, since one load can fetch interleaved gate and
        up, and any tensor whose address or distance from it was passed in, since one descriptor can span two weights.
        """
        # The pointer was made from an integer, so it may point into any tensor. The slow search for one comes last.
        if not 0 < number <= len(self.views):
            yield from known
            yield from live_views(addresses)
            return
        own = self.views[number - 1]
        yield own
        yield from (other for other in self.given if other.storage is own.storage and other is not own)
        for other in known:
            if {other.address, (other.address - own.address) / own.itemsize} & self.integers:
                yield other

    def fault(self, kind: str, program: tuple[int, ...], number: int, strays: np.ndarray) -> OutOfBounds:
        who = f"Program {program_name(program[: self.rank])} of {self.kernel} was about to {_VERBS[kind]}"
        if not 0 < number <= len(self.views):
            return OutOfBounds(f"{who} an address that is in none of its tensors.")
        name, view = self.names[number - 1], self.views[number - 1]
        offset = int(strays[0] - view.address) // view.itemsize
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        if offset < 0 and last >= 2**31:
            cause = "The offset has overflowed 32 bits: convert to tl.int64 before multiplying by a stride."
        elif offset < 0:
            cause = "That is before its first element."
        elif view.numel and any(size > 1 and not step for size, step in zip(view.shape, view.strides, strict=True)):
            cause = "With a stride of 0, its elements share memory. Is that stride ignored, or a mask missing?"
        elif offset > last or not view.numel:
            cause = "That is past its last element. Is a mask missing, or does it test the wrong bound?"
        else:
            cause = "That is in a gap between its elements. Is a stride ignored, or a mask missing?"
        return OutOfBounds(
            f"{who} {name} {'-' if offset < 0 else '+'} {abs(offset)}, out of bounds for a tensor of shape "
            f"{view.shape} and strides {view.strides}.\n{cause}"
        )


class Guard(Observer):
    """Watches launches outside any trace, where a stray store would corrupt the notebook's own memory.

    It checks only against a tensor's whole storage, so what is merely wrong on a GPU is merely wrong here.
    """

    def launch(self, call: Call, run: Callable[[], None]) -> None:
        self.bounds = Bounds(call)
        run()

    def number(self, tensor: torch.Tensor) -> int:
        return self.bounds.number(tensor)

    def access(self, kind: str, program: tuple[int, ...], number: int, addresses: np.ndarray, size: int) -> None:
        # A descriptor checks its own bounds, and a pointer that was made from an integer has none that are known.
        if number == 0 or (0 < number <= len(self.bounds.views) and self.bounds.described[number - 1]):
            return
        for view in self.bounds.reachable(number, self.bounds.views, addresses):
            offsets = addresses - view.storage.data_ptr()
            addresses = addresses[(offsets < 0) | (offsets + size > view.storage.nbytes())]
            if not addresses.size:
                return
        raise self.bounds.fault(kind, program, number, addresses)
