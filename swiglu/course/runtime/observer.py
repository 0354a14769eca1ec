"""What the course's tools are told about launches and torch operations, in terms that need no Triton."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from swiglu.course.runtime import torch_internals


@dataclass
class Call:
    """One `kernel[grid](...)`. `options` holds `num_warps` and the like, and `auxiliary` is as in a compile report."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    options: dict[str, Any]
    auxiliary: bool = False

    def leaves(self) -> Iterator[tuple[str, Any, bool]]:
        """Each argument's name and value, with tuples opened, and whether it is part of a tensor descriptor."""

        def walk(name: str, value: Any) -> Iterator[tuple[str, Any, bool]]:
            if isinstance(value, tuple):
                for i, item in enumerate(value):
                    yield from walk(f"{name}[{i}]", item)
            elif type(value).__name__ == "TensorDescriptor":
                yield from ((name, item, True) for item in (value.base, *value.strides))
            else:
                yield name, value, False

        for name, value in self.arguments.items():
            yield from walk(name, value)

    def with_tensors(self, convert: Callable[[torch.Tensor], Any]) -> "Call":
        """Returns the same launch with each tensor converted, those in tuples and tensor descriptors included."""

        def walk(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return convert(value)
            if type(value).__name__ == "TensorDescriptor":
                return replace(value, base=walk(value.base))
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(map(walk, value))
            return value

        return replace(self, arguments={name: walk(value) for name, value in self.arguments.items()})


class Observer:
    """Is told of each interpreted launch, and of what its programs do."""

    def launch(self, call: Call, run: Callable[[], None]) -> None:
        """Stands in for a launch, and calls `run` to let it happen."""
        run()

    def number(self, tensor: torch.Tensor) -> int:
        """A small number that `access` gets back with every pointer derived from this argument."""
        return 0

    def access(self, kind: str, program: tuple[int, ...], number: int, addresses: np.ndarray, size: int) -> None:
        """Called before a "load", "store" or "atomic" of `size` bytes at each address. May raise to prevent it."""

    def dot(self, flops: int) -> None:
        """Called for each `tl.dot`."""

    def barrier(self) -> None:
        """Called for each `tl.debug_barrier`."""


class InsideCustomOps(torch_internals.DispatchMode):
    """Runs the body of every custom op, for meta tensors too, and passes torch's own operations to `torch_op`."""

    def torch_op(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten":
            return self.torch_op(op, args, kwargs)
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        with self:
            return torch_internals.call_cpu_implementation(op, args, kwargs)
