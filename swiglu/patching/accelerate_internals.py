"""The one private name of accelerate's that `patch` uses. accelerate is not imported."""

from torch import nn


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds the innermost forward. accelerate wraps it to move tensors between devices.

    Under another name, accelerate's wrapper would count as a replaced `forward`, and the module would be left alone.
    """
    return "_old_forward" if "_old_forward" in module.__dict__ else "forward"
