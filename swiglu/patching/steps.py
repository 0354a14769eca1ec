"""The dropouts and the cast beside an MLP's down projection. No kernel does them, so they run in torch.

A step before the down projection keeps the MLP from being fused whole, but only at a call where it has work to do.
"""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from swiglu.modules import has_own_forward
from swiglu.patching.reading.formula import CAST, DTYPES, Step, Steps, is_dropout
from swiglu.recognise import fusable_linear
from swiglu.torch_internals import has_global_hook, is_hooked


def can_run(steps: Steps, layers: Mapping[str, Any], down: Any) -> bool:
    """Whether the steps are still what `forward` would do. It was read for floating-point weights only."""
    for op, argument in steps.before + steps.after:
        if op == "call" and layers.get(argument) is None:
            return False
    if CAST not in steps.before:
        return True
    weight = getattr(down, "weight", None)
    return isinstance(weight, Tensor) and weight.dtype in DTYPES


def are_idle(steps: tuple[Step, ...], layers: Mapping[str, Any], gate: Any, up: Any, down: Any) -> bool:
    """Whether these steps would hand on their input as it is, and nobody would miss them."""
    for op, argument in steps:
        if op == "dropout" or not (share_dtype(gate, up, down) if op == "cast" else _is_off(layers[argument])):
            return False
    return True


def share_dtype(gate: nn.Module, up: nn.Module | None, down: nn.Module) -> bool:
    """Whether the projections are known to have weights of one dtype. `up` is None if `gate` is packed."""
    first, second, last = fusable_linear(gate), fusable_linear(gate if up is None else up), fusable_linear(down)
    if first is None or second is None or last is None:
        return False
    return first[0].dtype == second[0].dtype == last[0].dtype


def _is_off(layer: Any) -> bool:
    if not is_dropout(layer) or is_hooked(layer) or has_global_hook() or not has_own_forward(layer):
        return False
    return _has_torchs_forward(type(layer)) and (type(layer) is nn.Identity or not layer.training or layer.p == 0)


def _has_torchs_forward(cls: type[nn.Module]) -> bool:
    """Monte Carlo dropout may replace it. A wrapper can copy a function's name, but not its globals."""
    return getattr(cls.forward, "__globals__", {}).get("__name__") == cls.__module__


def run(steps: tuple[Step, ...], layers: Mapping[str, Any], down: Any, h: Tensor) -> Tensor:
    for op, argument in steps:
        if op == "cast":
            h = h.to(down.weight.dtype)
        elif op == "dropout":
            h = F.dropout(h, argument)
        else:
            h = layers[argument](h)
    return h


def run_then_project(steps: tuple[Step, ...], layers: Mapping[str, Any], down: Any, h: Tensor) -> Tensor:
    return down(run(steps, layers, down, h))
