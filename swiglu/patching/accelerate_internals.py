"""The private names of accelerate's that `patch` uses. accelerate is not imported."""

from torch import nn

from swiglu.modules import has_own_forward, written_in

_HOOKS = "accelerate.hooks"


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds the innermost forward. accelerate wraps it to move tensors between devices.

    Under another name, accelerate's wrapper would count as a replaced `forward`, and the module would be left alone.
    """
    return "_old_forward" if "_old_forward" in module.__dict__ else "forward"


def only_moves_inputs(module: nn.Module) -> bool:
    """Whether the module's `forward` is accelerate's wrapper, and all it adds is to send the inputs to a device."""
    hook = module.__dict__.get("_hf_hook")
    if hook is None or (type(hook).__module__, type(hook).__name__) != (_HOOKS, "AlignDevicesHook"):
        return False
    is_wrapper = written_in(getattr(module.forward, "func", None)) == _HOOKS
    return is_wrapper and has_own_forward(module, forward_slot(module)) and not (hook.offload or hook.no_grad)
