"""The names of transformers' that `patch` uses and that are private or undocumented. transformers is not imported."""

from typing import Any

from torch import nn

# Experts call this method on the output of their gate-up GEMM. `PatchedExperts` overrides it.
GATING = "_apply_gate"

# These are transformers' ways to run the experts that pass through that method.
IMPLEMENTATIONS_WITH_GATING = (None, "eager", "batched_mm", "grouped_mm", "deepgemm", "auto")


def experts_implementation(experts: nn.Module) -> Any:
    """The name of the code that runs these experts, or None if they do not say."""
    return getattr(getattr(experts, "config", None), "_experts_implementation", None)


def uses_hub_kernels(model: nn.Module) -> bool:
    """Whether `use_kernels=True` was set on the model, or on a part of it."""
    return any(getattr(module, "use_kernels", False) is True for module in model.modules())


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether `use_kernels=True` may give this module the `forward` of a kernel from the hub."""
    return hasattr(module, "kernel_layer_name")
