"""The dropouts and the cast beside an MLP's down projection. No kernel does them, so they run in torch.

A step before the down projection keeps the MLP from being fused whole, but only at a call where it has work to do.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swiglu import projections
from swiglu.modules import is_dropout_stock
from swiglu.patching.reading.formula import CAST, DTYPES, Step, Steps
from swiglu.recognise import fusable_linear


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
    dtype = _dtype(gate)
    return dtype is not None and dtype == _dtype(down) and (up is None or dtype == _dtype(up))


def _dtype(layer: nn.Module) -> torch.dtype | None:
    found = fusable_linear(layer) or projections.read(layer, fusable_linear)
    return None if isinstance(found, str) else found[0].dtype


def _is_off(layer: Any) -> bool:
    return is_dropout_stock(layer) and (type(layer) is nn.Identity or not layer.training or layer.p == 0)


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
