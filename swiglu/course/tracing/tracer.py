"""Recording every access that a function's kernels make, and every torch operation that moves data beside them."""

import contextlib
import dataclasses
import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from swiglu.course.runtime import mode, worker
from swiglu.course.runtime.observer import Call, InsideCustomOps, Observer
from swiglu.course.tracing.bounds import Bounds, View
from swiglu.course.tracing.trace import Trace
from swiglu.course.tracing.traffic import Access, Step, TensorTraffic

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_BOOKKEEPING = {"_unsafe_view", "_local_scalar_dense", "set_", "resize_", "is_same_size"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_"}  # These do not read their first argument.
# Each GEMM is listed with the position of its left operand.
_GEMMS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_MAX_POISONED_BYTES = 2**26


def trace(function: Callable, /, *args: Any, **kwargs: Any) -> Trace:
    """Traces a function of torch operations and Triton launches, in whichever process interprets."""
    if mode.is_kernel(function):
        raise TypeError("trace needs a function that launches the kernel, such as `lambda x, y: kernel[(4,)](x, y)`")
    return worker.interpreted(_trace, function, args, kwargs)


def _trace(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Trace:
    try:
        inputs = inspect.signature(function).bind(*args, **kwargs).arguments
    except ValueError:  # Torch's builtins have no signature.
        inputs = {"args": args, **kwargs}
    return record(lambda: function(*args, **kwargs), inputs)


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from named_tensors(item, str(key))
    elif isinstance(value, (tuple, list)):
        for i, item in enumerate(value):
            yield from named_tensors(item, f"{name}[{i}]")


def gemm_flops(name: str, args: tuple, result: Any) -> int:
    """The FLOPs of the torch operation `name`, if it is a GEMM, and otherwise 0."""
    return 2 * result.numel() * args[_GEMMS[name]].shape[-1] if name in _GEMMS else 0


def _size_in_bytes(view: View) -> int:
    return view.itemsize * math.prod(n if step else min(n, 1) for n, step in zip(view.shape, view.strides, strict=True))


def record(call: Callable[[], Any], inputs: dict[str, Any]) -> Trace:
    """Trace `call()` in this process, which must be interpreting. `inputs` gives tensors their names."""
    named = {name: View(tensor) for name, tensor in named_tensors(inputs)}
    recorder = _Recorder(list(named.values()))
    with contextlib.ExitStack() as stack:
        if mode.has_triton():
            from swiglu.course.runtime import triton_internals

            stack.enter_context(triton_internals.watching(recorder))
        stack.enter_context(recorder)
        result = call()
    for name, tensor in named_tensors(result, "out"):
        named.setdefault(name, View(tensor))
    return Trace(result, recorder.steps, recorder.by_tensor(named))


class _Recorder(InsideCustomOps, Observer):
    def __init__(self, inputs: list[View]) -> None:
        super().__init__()
        self.inputs = inputs
        self.steps: list[Step] = []
        self.known = {view.key: view for view in inputs}
        self.written_by_torch: set[int] = set()
        # An access's `elements` are addresses, until `by_tensor` turns them into indices.
        self.accesses: list[tuple[str, View, Access]] = []
        self.launches, self.in_launch = 0, False

    def see(self, tensor: torch.Tensor) -> View:
        view = View(tensor)
        return self.known.setdefault(view.key, view)

    # Kernels

    def launch(self, call: Call, run: Callable[[], None]) -> None:
        self.bounds = Bounds(call, self.inputs)
        self.known.update({view.key: view for view in self.bounds.views})
        self.steps.append(Step(self.bounds.kernel, call.grid))
        self.in_launch = True  # The interpreter's own handling of tensors is not the reader's traffic.
        try:
            run()
        finally:
            self.launches, self.in_launch = self.launches + 1, False

    def number(self, tensor: torch.Tensor) -> int:
        return self.bounds.number(tensor)

    def access(self, kind: str, program: tuple[int, ...], number: int, addresses: np.ndarray, size: int) -> None:
        bounds, step = self.bounds, self.steps[-1]
        step.loaded += addresses.size * size * (kind != "store")
        step.stored += addresses.size * size * (kind != "load")
        name = bounds.names[number - 1] if 0 < number <= len(bounds.names) else "indirect"
        site = hash(tuple((frame.f_code.co_name, frame.f_lasti) for frame, _ in traceback.walk_stack(None)))
        for view in bounds.reachable(number, list(self.known.values()), addresses):
            if size > view.itemsize:  # A pointer that was cast to a larger type covers several elements.
                addresses, size = np.add.outer(addresses, np.arange(0, size, view.itemsize)).ravel(), view.itemsize
            inside = view.locate(addresses) >= 0
            if inside.any():
                access = Access(kind, self.launches, program[: bounds.rank], addresses[inside], size, site)
                self.accesses.append((name, self.known.setdefault(view.key, view), access))
            addresses = addresses[~inside]
            if not addresses.size:
                return
        raise bounds.fault(kind, program, number, addresses)

    def dot(self, flops: int) -> None:
        self.steps[-1].flops += flops

    # Torch

    def torch_op(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.in_launch:
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        views = [self.see(tensor) for _, tensor in named_tensors([args, {**kwargs, "out": None}])]
        # Without autograd to decompose them, `linear` and `reshape` arrive whole.
        if torch.is_inference_mode_enabled():
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        outputs = [self.see(tensor) for _, tensor in named_tensors(result)]
        if name in _ALLOCATIONS:
            _poison(result)
        elif not (op.is_view or name in _BOOKKEEPING or torch.Tag.inplace_view in op.tags):
            read = views[1:] if name in _OVERWRITES or name.endswith("_like") or name.startswith("new_") else views
            flops = gemm_flops(name, args, result)
            self.steps.append(
                Step(name, None, sum(map(_size_in_bytes, read)), sum(map(_size_in_bytes, outputs)), flops)
            )
            self.written_by_torch.update(view.storage.data_ptr() for view in outputs)
        return result

    # Afterwards

    def by_tensor(self, named: dict[str, View]) -> dict[str, TensorTraffic]:
        """Book each access to the input or output that holds it, or else to a tensor named as the kernel names it."""
        views = dict(named)
        accesses: dict[str, list[Access]] = {name: [] for name in named}
        for parameter, through, access in self.accesses:
            unclaimed = np.ones(access.elements.shape, bool)
            if not any(view.key == through.key for view in views.values()):
                holders = [view for view in views.values() if view.storage is through.storage]
                if not np.any([view.locate(access.elements) >= 0 for view in holders], axis=0).all():
                    name = parameter.removesuffix("_ptr")
                    while name in views:
                        name += "'"
                    views[name], accesses[name] = through, []
            for name, view in views.items():
                # An output that is also an input has the loads under one name and the stores under both.
                if view.storage is through.storage and (unclaimed.any() or access.kind != "load"):
                    elements = view.locate(access.elements)
                    mine = (elements >= 0) & (unclaimed | (name in named and access.kind != "load"))
                    unclaimed &= ~mine
                    if mine.any():
                        size = access.bytes * int(mine.sum())
                        accesses[name].append(dataclasses.replace(access, elements=elements[mine], bytes=size))
        return {
            name: TensorTraffic(
                view.shape, _size_in_bytes(view), view.storage.data_ptr() in self.written_by_torch, accesses[name]
            )
            for name, view in views.items()
        }


def _poison(tensor: torch.Tensor) -> None:
    """Fill fresh memory with NaN. Left alone, it often still holds the right answer from an earlier call."""
    if not tensor.is_meta and tensor.untyped_storage().nbytes() <= _MAX_POISONED_BYTES:
        tensor.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
