"""The one cache of plans.

All that a call needs but its addresses follows from its signature: the checks, the backend, the tile and the compiled
kernel. The first call with a signature works them out, and later ones only allocate and launch.

Every layer of a model has the same signature, so each op's last one is also kept as a guard that torch checks in C++.
Inside a Llama on an H100's host, that takes 3 µs where reading the signature in Python takes 17.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from swiglu.torch_internals import tensor_guard

MAX_PLANS = 16384
_PLAIN_TYPES = (Tensor, nn.Parameter)

Tensors = Sequence[Tensor | None]
P = TypeVar("P")


@dataclass(slots=True)
class _Entry:
    plan: Any
    options: Hashable
    alignments: list[int | None]
    count: int  # This many of the operands are not None.
    guard: Callable[..., bool]


_entries: dict[Hashable, _Entry] = {}
_last: dict[object, _Entry] = {}


def clear() -> None:
    """Forget every plan. Compiled kernels stay loaded, so a captured CUDA graph stays valid."""
    _entries.clear()
    _last.clear()


def find(make: Callable[[Any, Any], P], operands: Tensors, options: Hashable) -> P | None:
    """The plan for this signature, from `make(operands, options)` if it is new. None if the operands have none."""
    given, last = [t for t in operands if t is not None], _last.get(make)
    if last and len(given) == last.count and last.guard(*given):  # noqa: SIM102, since the guard vouches for data_ptr
        if last.options == options and last.alignments == _alignments(operands):
            return last.plan
    if (known := signature(operands)) is None:
        return None
    key = make, options, *known
    if (entry := _entries.get(key)) is None:
        entry = _Entry(make(operands, options), options, _alignments(operands), len(given), tensor_guard(given))
        if len(_entries) >= MAX_PLANS:
            clear()
        _entries[key] = entry
    elif entry is last:  # The guard is stricter than the signature: the grad mode has changed, for example.
        entry.guard = tensor_guard(given)
    _last[make] = entry
    return entry.plan


def signature(operands: Tensors) -> list[Hashable] | None:
    """All that a launch depends on but the addresses. None unless every operand is just its memory."""
    key: list[Hashable] = []
    try:
        for t in operands:
            if t is None:
                key.append(None)
            elif type(t) in _PLAIN_TYPES and (address := t.data_ptr()) and not t.is_neg():
                key += t.shape, t.stride(), t.dtype, t.device, address & 15
            else:
                return None
    except RuntimeError:  # Sparse, nested and batched tensors have no address or no strides.
        return None
    return key


def _alignments(operands: Tensors) -> list[int | None]:
    return [None if t is None else t.data_ptr() & 15 for t in operands]
