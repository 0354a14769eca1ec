"""The private names that a tensor subclass needs. Quantised weights and `patch`'s stand-ins use them.

Each is looked up when it is called, so a rename in torch cannot break `import swiglu`. It can break
quantised weights, or make `patch` leave modules alone.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)

# `nn.Parameter(t)` sets this attribute on a tensor of a subclass, and `isinstance(t, nn.Parameter)` reads it.
PARAMETER_FLAG = "_is_param"


def wrapper_tensor(cls: type[T], shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> T:
    """A tensor of class `cls` that has this metadata and no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def subclass_over(cls: type[T], memory: Tensor) -> T:
    """A tensor of class `cls` that shares this tensor's memory, and no autograd history."""
    return Tensor._make_subclass(cls, memory)


def forbid_data_pointer(tensor: Tensor, message: str) -> None:
    """Makes whoever asks for the address of this tensor's storage get a RuntimeError with this message."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def swap_with_python_state(a: Tensor, b: Tensor, state: tuple[Any, Any, Any, Any]) -> None:
    """Swaps the C++ tensors behind two objects, and gives them `state`: the class of each, then the `__dict__` of each.

    It does all of that or none, even at a Ctrl-C.
    """
    swap, before = torch._C._swap_tensor_impl, (type(a), type(b), vars(a), vars(b))
    try:
        # Python delivers a Ctrl-C only around calls and loops, so none can come between these two lines.
        a.__class__, b.__class__, a.__dict__, b.__dict__ = state
        swap(a, b)
    except RuntimeError:
        a.__class__, b.__class__, a.__dict__, b.__dict__ = before
        raise


def without_torch_function() -> AbstractContextManager[Any]:
    """A context in which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def is_conversion(op: Any) -> bool:
    """Whether this is the operator behind a `Tensor.to` that makes a copy."""
    return op is torch.ops.aten._to_copy.default


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, by their names in the operator's schema."""
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def written_names(op: Any) -> list[str]:
    """The names of the arguments that the operator's schema says it writes to."""
    return [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]


def leaves(tree: Any) -> list[Any]:
    """All that is in these nested tuples, lists and dicts."""
    from torch.utils._pytree import tree_leaves

    return tree_leaves(tree)


def map_leaves(cls: type[T], function: Callable[[T], Any], tree: Any) -> Any:
    """These nested tuples, lists and dicts, with `function` applied to each instance of `cls` in them."""
    from torch.utils._pytree import tree_map_only

    return tree_map_only(cls, function, tree)
