"""Changing what kind of tensor an object is, while everyone who holds the object keeps it."""

from typing import Any

import torch
from torch import Tensor


def _own_attributes(tensor: Tensor) -> dict[str, Any]:
    """The attributes that belong to the tensor's class."""
    names = (*getattr(tensor, "OWN_ATTRIBUTES", ()), *getattr(tensor, "BUFFERS", ()))
    return {name: value for name, value in vars(tensor).items() if name in names}


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    """The attributes that others have set, such as transformers' `_is_hf_initialized`."""
    own = _own_attributes(tensor)
    return {name: value for name, value in vars(tensor).items() if name not in own}


def exchange(kept: Tensor, other: Tensor) -> None:
    """Makes the object `kept` the tensor that `other` is, and the reverse. `kept` keeps its gradient and attributes.

    `torch.utils.swap_tensors` does the same, but refuses a tensor that has a view, or that torch.compile has seen.
    """
    if kept.is_leaf and kept.grad is not None and kept.shape == other.shape:
        other.grad = kept.grad.to(other.device, other.dtype)
    before = type(kept), type(other), vars(kept), vars(other)
    # A reference from `other` to itself would keep its device memory until the next garbage collection.
    handed_over = {name: value for name, value in _own_attributes(kept).items() if value is not other}
    after = type(other), type(kept), users_attributes(kept) | vars(other), handed_over
    try:
        # Python delivers a Ctrl-C only around calls and loops, so none can come between these two lines.
        kept.__class__, other.__class__, kept.__dict__, other.__dict__ = after
        torch._C._swap_tensor_impl(kept, other)
    except RuntimeError:
        kept.__class__, other.__class__, kept.__dict__, other.__dict__ = before
        raise
    if other.is_leaf:
        other.grad = None
