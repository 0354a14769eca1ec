"""Working with torch's non-reentrant checkpoint, which replays a region of the forward pass during backward.

A replay must save the same tensors, in the same order, as the forward pass did. It stops at the last of them.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from swiglu.torch_internals import Checkpoint, current_checkpoint
from swiglu.weights import ExpandedWeight

T = TypeVar("T")

_choices: WeakKeyDictionary[object, list[Any]] = WeakKeyDictionary()  # What each region's forward pass chose.
_replays: WeakKeyDictionary[object, Iterator[Any]] = WeakKeyDictionary()  # How far each replay has come in that list.


def as_in_forward(choice: T) -> T:
    """`choice`, except that a checkpoint's replay gets what the same call got in the forward pass.

    A module that chooses its route by its hooks would otherwise save other tensors once a hook has come or gone.
    """
    if not torch.is_grad_enabled() or is_compiling() or (checkpoint := current_checkpoint()) is None:
        return choice
    choices = _choices.setdefault(checkpoint.region, [])
    if checkpoint.replaying:
        return next(_replays.setdefault(checkpoint.pack, iter(choices)), choice)
    choices.append(choice)
    return choice


def current_replay() -> Checkpoint | None:
    checkpoint = current_checkpoint()
    return checkpoint if checkpoint and checkpoint.replaying else None


@contextmanager
def saving_first(replay: Checkpoint, saved: Iterable[Tensor | None]) -> Iterator[None]:
    """Run an op that saves only these inputs, having handed them to the replay first.

    If they are the last that it needs, the replay ends here and the op is never computed. torch's own ops save first
    too, but an `autograd.Function` saves only after it has computed.
    """
    for tensor in saved:
        if tensor is not None and type(tensor) is not ExpandedWeight:  # Ops keep those where no hook sees them.
            replay.pack(tensor)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):  # Or it would get them twice.
        yield
