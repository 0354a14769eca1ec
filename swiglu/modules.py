"""Whether a kernel may stand in for a call of someone else's module."""

from types import MethodType

from torch import Tensor, nn

from swiglu.torch_internals import has_global_hook, is_dtensor, is_hooked, is_stand_in, weight_and_bias

WeightAndBias = tuple[Tensor, Tensor | None]


def is_linear_stock() -> bool:
    """Whether `nn.Linear.forward` is still torch's. A wrapper can copy a function's name, but not its globals."""
    return getattr(nn.Linear.forward, "__globals__", None) is _LINEAR_GLOBALS


_LINEAR_GLOBALS = vars(nn.modules.linear)


def linear_parameters(layer: nn.Module) -> WeightAndBias | None:
    """The weight and bias, if calling `layer` is exactly `F.linear` on them."""
    if type(layer) is not nn.Linear or is_hooked(layer) or has_global_hook() or not is_linear_stock():
        return None
    if "forward" in layer.__dict__ and not has_own_forward(layer):
        return None
    return weight_and_bias(layer)


def plain_linear(layer: nn.Module) -> WeightAndBias | None:
    """`linear_parameters`, unless the weight is of a subclass that gives `F.linear` a meaning of its own."""
    if (parameters := linear_parameters(layer)) is None:
        return None
    weight = parameters[0]
    return parameters if type(weight) in (nn.Parameter, Tensor) or is_dtensor(weight) or is_stand_in(weight) else None


def has_own_forward(layer: nn.Module, slot: str = "forward") -> bool:
    """Whether the instance has no such attribute but its class's `forward`, which unwrapping often leaves there."""
    if slot not in layer.__dict__:
        return True
    method = layer.__dict__[slot]
    return isinstance(method, MethodType) and method.__func__ is type(layer).forward and method.__self__ is layer
