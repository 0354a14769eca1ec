"""Changing what kind of tensor an object is, while everyone who holds the object keeps it."""

from typing import Any

from torch import Tensor

from swiglu.torch_internals.tensors import swap_with_python_state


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
    # A reference from `other` to itself would keep its device memory until the next garbage collection.
    handed_over = {name: value for name, value in _own_attributes(kept).items() if value is not other}
    swap_with_python_state(kept, other, (type(other), type(kept), users_attributes(kept) | vars(other), handed_over))
    if other.is_leaf:
        other.grad = None
