"""Whether a kernel may stand in for a call of someone else's module."""

from types import FunctionType, MethodType

from torch import Tensor, nn

from swiglu.torch_internals import has_global_hook, is_dtensor, is_hooked, is_stand_in, weight_and_bias

WeightAndBias = tuple[Tensor, Tensor | None]
PLAIN_TENSORS = (nn.Parameter, Tensor)

# It may have been replaced before this import. A wrapper can copy a function's name, but not its globals.
_is_torchs = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
_STOCK_FORWARD = nn.Linear.forward if _is_torchs else None


def is_linear_stock() -> bool:
    return nn.Linear.forward is _STOCK_FORWARD


def linear_parameters(layer: nn.Module, any_weight: bool = True) -> WeightAndBias | None:
    """The weight and bias, if calling `layer` is exactly `F.linear` on them.

    Unless `any_weight`, the weight must not be of a subclass that gives `F.linear` a meaning of its own.
    """
    if type(layer) is not nn.Linear or nn.Linear.forward is not _STOCK_FORWARD or is_hooked(layer) or has_global_hook():
        return None
    if "forward" in layer.__dict__ and not has_own_forward(layer):
        return None
    weight, _ = parameters = weight_and_bias(layer)
    is_readable = any_weight or type(weight) in PLAIN_TENSORS or is_dtensor(weight) or is_stand_in(weight)
    return parameters if is_readable else None


def is_plain(tensor: Tensor) -> bool:
    """Whether this is all here and is what it seems. A subclass may be sharded or quantised."""
    return type(tensor) in PLAIN_TENSORS or is_stand_in(tensor)


def plain_linear(layer: nn.Module) -> WeightAndBias | None:
    """The weight and bias, if a kernel may read them in the place of a call of `layer`."""
    return linear_parameters(layer, any_weight=False)


def is_dropout_stock(layer: nn.Module) -> bool:
    """Whether calling `layer` is exactly torch's dropout, or nothing at all. Monte Carlo dropout may replace it."""
    cls = type(layer)
    if (cls is not nn.Dropout and cls is not nn.Identity) or is_hooked(layer) or has_global_hook():
        return False
    return has_own_forward(layer) and written_in(cls.forward) == cls.__module__


def written_in(function: object) -> str:
    """The module that holds a function's code. A wrapper can copy a function's name, but not its globals."""
    return function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""


def has_own_forward(layer: nn.Module, slot: str = "forward") -> bool:
    """Whether the instance has no such attribute but its class's `forward`, which unwrapping often leaves there."""
    if slot not in layer.__dict__:
        return True
    method = layer.__dict__[slot]
    return isinstance(method, MethodType) and method.__func__ is type(layer).forward and method.__self__ is layer
