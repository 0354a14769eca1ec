"""Reading a gated MLP out of someone else's module, and making sure of it.

Names prove little: a module may clamp, scale or normalise on the way. `recognise` settles that from what its weights
compute. Whatever fails here raises ValueError, with the reason.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swiglu import reference
from swiglu.activation import NAMES, Activation, resolve
from swiglu.layout import Layout, split
from swiglu.modules import linear_parameters, plain_linear
from swiglu.nn import GatedMLP
from swiglu.torch_internals import is_dtensor
from swiglu.weights import QuantizedWeight

ACT_FNS = ("act_fn", "activation_fn")


class Found(NamedTuple):
    w_gate: Tensor
    w_up: Tensor
    w_down: Tensor
    b_gate: Tensor | None
    b_up: Tensor | None
    b_down: Tensor | None
    activation: Activation


def projections(packed: bool) -> tuple[str, ...]:
    return ("gate_up_proj", "down_proj") if packed else ("gate_proj", "up_proj", "down_proj")


@torch.no_grad()
def recognise(mlp: nn.Module, activation: str | Activation | None = None) -> Found:
    """The weights and activation of `mlp`, if they explain what it makes of a test input.

    Of a quantised weight, the original is taken.
    """
    originals = {name: w.read() for name, w in mlp.named_parameters() if isinstance(w, QuantizedWeight)}
    # A packed projection is read in Phi-3's order; the comparison below catches another.
    tensors = _weights(mlp, "gate_up" if hasattr(mlp, "gate_up_proj") else None, originals)
    found = Found._make((*tensors, resolve(activation or _activation(mlp))))

    # Large inputs reach the clamps.
    x = torch.randn(2, 8, found.w_gate.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.to(found.w_gate)
    x = x * (x.new_tensor([1, 16]) / F.linear(x, found.w_gate).float().std().clamp(min=1e-3).to(x))[:, None, None]
    gate, up = F.linear(x, found.w_gate, found.b_gate), F.linear(x, found.w_up, found.b_up)
    want = F.linear(reference.swiglu(gate, up, activation=found.activation), found.w_down, found.b_down).float()
    got = torch.func.functional_call(mlp, originals, (x,)) if originals else mlp(x)
    same_shape = isinstance(got, Tensor) and got.shape == want.shape
    if not (same_shape and ((got - want).norm(dim=(1, 2)) <= 0.02 * want.norm(dim=(1, 2))).all()):
        raise ValueError(
            f"{type(mlp).__name__} does not compute down_proj(act(gate) · up) with {found.activation}. "
            "If it clamps or offsets, pass the Activation that describes it"
        )
    return found


def _weights(mlp: nn.Module, layout: Layout | None, originals: dict[str, Tensor]) -> tuple[Any, ...]:
    """The three weights and then the three biases, if all are here in full."""
    layers = {name: linear(mlp, name) for name in projections(layout is not None)}
    *first, (w_down, b_down) = ((originals.get(f"{name}.weight", w), b) for name, (w, b) in layers.items())
    if layout:
        ((w, b),) = first
        first = list(zip(split(w, layout, 0), (None, None) if b is None else split(b, layout, 0), strict=True))
    (w_gate, b_gate), (w_up, b_up) = first
    return w_gate, w_up, w_down, b_gate, b_up, b_down


def fusable_linear(layer: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """`plain_linear`, which also accepts this package's quantised weights."""
    tensors = linear_parameters(layer)
    return tensors if tensors and isinstance(tensors[0], QuantizedWeight) else plain_linear(layer)


def linear(mlp: nn.Module, name: str) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a projection, if a kernel may stand in for it and they are here in full."""
    layer = getattr(mlp, name, None)
    if layer is None:
        raise ValueError(
            f"{type(mlp).__name__} has no {name}: expected gate_proj and up_proj, or gate_up_proj, and down_proj"
        )
    return loaded_linear(layer, name)


def loaded_linear(layer: nn.Module, name: str) -> tuple[Tensor, Tensor | None]:
    """`linear`, given the layer itself."""
    if not (tensors := fusable_linear(layer)) or tensors[0].is_meta:
        raise ValueError(f"{name} is not a plain, loaded nn.Linear: merge its adapters and remove its hooks first")
    if is_dtensor(tensors[0]):
        raise ValueError(f"{name} is sharded")
    return tensors


def _activation(mlp: nn.Module) -> Activation:
    if isinstance(mlp, GatedMLP):
        return mlp.activation
    for attribute in ACT_FNS:
        if callable(function := getattr(mlp, attribute, None)) and (activation := named_activation(function)):
            return activation
    raise ValueError(f"{type(mlp).__name__} has no act_fn that is one of {NAMES}: pass activation=")


def named_activation(act_fn: Callable[[Tensor], Tensor]) -> Activation | None:
    """The activation that this function computes, if it is one of those that have a name."""
    return next((a for a in map(resolve, NAMES) if computes(lambda gate, up: act_fn(gate) * up, a)), None)


def computes(function: Callable[[Tensor, Tensor], Tensor], activation: Activation) -> bool:
    """Whether `function(gate, up)` is this activation, near zero and far beyond any clamp."""
    sizes = torch.logspace(-2, 6, 81, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid(torch.cat([-sizes, sizes]), sizes.new_tensor([-1e6, -1.5, 0.5, 1e6]), indexing="ij")
    got, want = function(gate.clone(), up.clone()), reference.swiglu(gate, up, activation=activation)
    return got.shape == want.shape and torch.allclose(got / up, want / up, atol=1e-6)
