"""The names of transformers' that `patch` uses and that are private or undocumented. transformers is not imported."""

import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from swiglu.modules import written_in

# Experts call this method on the output of their gate-up GEMM. `PatchedExperts` overrides it.
GATING = "_apply_gate"

# These are the names of the experts' parameters, of the arguments of their `forward`, and of their flags.
WEIGHTS = ("gate_up_proj", "down_proj")
BIASES = ("gate_up_proj_bias", "down_proj_bias")
ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
FLAGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")

# An implementation is the code that runs the experts. These names stand for the class's own loop over them.
EAGER = (None, "eager")
# These are shared by all classes, and compute only what the flags and the gating say.
GENERIC = ("batched_mm", "grouped_mm", "auto")
IMPLEMENTATIONS_WITH_GATING = (*EAGER, *GENERIC, "deepgemm")

_INTERFACE_MODULE = "transformers.integrations.moe"
_LLAMA_4_FORWARD = ("transformers.models.llama4.modeling_llama4", "Llama4TextExperts.forward")


def experts_implementation(experts: nn.Module) -> Any:
    """The name of the code that runs these experts, or None if they do not say."""
    config = getattr(experts, "config", None)
    if not is_compiling():
        # A configuration's own look-up is written in Python, and takes several microseconds to reach this attribute.
        try:
            return object.__getattribute__(config, "_experts_implementation_internal")
        except AttributeError:
            pass
    return getattr(config, "_experts_implementation", None)


def dispatch_of(forward: Any) -> tuple[Mapping[Any, Any], Callable[..., Any]] | None:
    """The registry of implementations and the eager one, if `use_experts_implementation` made this `forward`."""
    if written_in(forward) != _INTERFACE_MODULE:
        return None
    cells = inspect.getclosurevars(forward).nonlocals
    registry, eager = cells.get("experts_interface"), cells.get("original_forward")
    return None if registry is None or eager is None else (registry, eager)


def generic_implementations(registry: Mapping[Any, Any]) -> dict[Any, Any]:
    """The generic implementations by name, apart from any whose name someone has registered other code under."""
    return {name: registry[name] for name in GENERIC if written_in(registry.get(name)) == _INTERFACE_MODULE}


def is_llama_4s(forward: Any) -> bool:
    """Whether this is the `forward` of Llama 4's experts, which are outside the interface."""
    return (written_in(forward), getattr(forward, "__qualname__", None)) == _LLAMA_4_FORWARD


def wrapped_forwards(module: nn.Module, wrapper: Any) -> list[tuple[Any, str]]:
    """Where a wrapper for tensor or expert parallelism keeps the module's bound `forward`, as (object, attribute).

    It is in the wrapper's closure, or in the `EPImplementation`s that the closure holds.
    """
    found, holders = [], [wrapper]
    for holder in holders:
        places: list[tuple[Any, str]] = []
        if written_in(holder).startswith(("transformers.distributed.", "transformers.integrations.tensor_parallel")):
            places = [(cell, "cell_contents") for cell in holder.__closure__ or ()]
        elif any(base.__name__ == "EPImplementation" for base in type(holder).__mro__):
            places = [(holder, name) for name in vars(holder)]
        for place in places:
            value = getattr(*place)
            if isinstance(value, MethodType) and value.__self__ is module:
                found.append(place)
            elif not any(value is seen for seen in holders):
                holders.append(value)
    return found


def uses_hub_kernels(model: nn.Module) -> bool:
    """Whether `use_kernels=True` was set on the model, or on a part of it."""
    return any(getattr(module, "use_kernels", False) is True for module in model.modules())


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether `use_kernels=True` may give this module the `forward` of a kernel from the hub."""
    return hasattr(module, "kernel_layer_name")
