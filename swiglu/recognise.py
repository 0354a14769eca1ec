"""Reading a gated MLP out of someone else's module, and making sure of it.

Names prove little: a module may clamp, scale or normalise on the way. `read` settles that from the module's code alone,
and `recognise` from what its weights compute. Whatever fails here raises ValueError, with the reason.
"""

import inspect
from collections.abc import Callable
from copy import copy
from functools import partial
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
from swiglu.torch_internals.module_tables import submodules, with_submodules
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
    if not (tensors := fusable_linear(layer)) or tensors[0].is_meta:
        raise ValueError(f"{name} is not a plain, loaded nn.Linear: merge its adapters and remove its hooks first")
    if is_dtensor(tensors[0]):
        raise ValueError(f"{name} is sharded")
    return tensors


def _activation(mlp: nn.Module) -> Activation:
    if isinstance(mlp, GatedMLP):
        return mlp.activation
    for attribute in ACT_FNS:
        if callable(function := getattr(mlp, attribute, None)) and (activation := _named(function)):
            return activation
    raise ValueError(f"{type(mlp).__name__} has no act_fn that is one of {NAMES}: pass activation=")


def _named(act_fn: Callable[[Tensor], Tensor]) -> Activation | None:
    return next((a for a in map(resolve, NAMES) if computes(lambda gate, up: act_fn(gate) * up, a)), None)


def computes(function: Callable[[Tensor, Tensor], Tensor], activation: Activation) -> bool:
    """Whether `function(gate, up)` is this activation, near zero and far beyond any clamp."""
    sizes = torch.logspace(-2, 6, 81, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid(torch.cat([-sizes, sizes]), sizes.new_tensor([-1e6, -1.5, 0.5, 1e6]), indexing="ij")
    got, want = function(gate.clone(), up.clone()), reference.swiglu(gate, up, activation=activation)
    return got.shape == want.shape and torch.allclose(got / up, want / up, atol=1e-6)


Methods = tuple[tuple[type, str, Any], ...]


def methods(cls: type, name: str) -> Methods:
    """The code behind a method, as (class, name, function): the method, those that it names, and the bases' of each.

    What `read` or `read_experts` found holds for as long as the classes still have these functions.
    """
    classes = [base for base in cls.__mro__ if base not in nn.Module.__mro__]
    found, names = [], [name]
    for name in names:
        for base in classes:
            function = getattr(base, name, None)
            if inspect.isfunction(function) and function is not getattr(nn.Module, name, None):
                found.append((base, name, function))
                code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                names.extend([other for other in code.co_names if other not in names])
    # Anything else that is callable may be a new object at each look-up, and then never counts as unchanged.
    return tuple(found) or ((cls, names[0], getattr(cls, names[0], None)),)


def unchanged(code: Methods) -> bool:
    for cls, name, function in code:  # noqa: SIM110 (A generator would double the time of this check.)
        if getattr(cls, name, None) is not function:
            return False
    return True


class _Term:
    """Stands in for a tensor, and spells out how it was made. It can do only what a gated MLP does, or else raises."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term(" · ".join(sorted((self.text, other.text))))

    def chunk(self, chunks: int, dim: int = 0) -> list["_Term"]:
        return [_Term(f"{self.text}.chunk({chunks}, {dim})[{i}]") for i in range(chunks)]


_HALF = "gate_up_proj(x).chunk(2, -1)[{}]".format
_OPERANDS: dict[Layout | None, tuple[str, str]] = {
    None: ("gate_proj(x)", "up_proj(x)"),
    "gate_up": (_HALF(0), _HALF(1)),
    "up_gate": (_HALF(1), _HALF(0)),
}
_FORMULAS = {
    f"down_proj({act_fn}({gate}) · {up})": (layout, act_fn)
    for layout, (gate, up) in _OPERANDS.items()
    for act_fn in ACT_FNS
}


def read(mlp: nn.Module) -> tuple[Layout | None, str, Activation]:
    """The layout, the name of the activation's module and the activation, if `mlp.forward` does nothing else.

    No weight is touched and no hook runs, so the weights may be sharded, offloaded or not yet loaded.
    """
    formula, in_training = _formula(mlp, False), _formula(mlp, True)
    if formula != in_training or formula not in _FORMULAS:
        raise ValueError(f"it computes {formula}" if formula == in_training else f"training, it computes {in_training}")
    layout, name = _FORMULAS[formula]
    act_fn = mlp.get_submodule(name)
    if act_fn.state_dict() or not (activation := _named(partial(type(act_fn).forward, act_fn))):
        raise ValueError(f"its {name}, a {type(act_fn).__name__}, is none of {', '.join(NAMES)}")
    return layout, name, activation


def _formula(mlp: nn.Module, training: bool) -> str:
    """What the class's `forward` makes of x, on a twin whose submodules only spell their names."""
    calls: list[str] = []

    def call(name: str, x: _Term) -> _Term:
        calls.append(name)
        return _Term(f"{name}({x.text})")

    twin, forward = object.__new__(type(mlp)), type(mlp).forward
    state = with_submodules(vars(mlp) | {"training": training}, {name: partial(call, name) for name in submodules(mlp)})
    vars(twin).update({name: copy(value) if type(value) in (list, dict) else value for name, value in state.items()})
    try:
        formula = forward(twin, _Term("x")).text
        # Whatever it keeps, or calls on the side, would be lost too.
        pure = vars(twin) == state and all(f"{name}(" in formula for name in calls) and len(set(calls)) == len(calls)
    except Exception:  # someone else's code, given something that is not a tensor
        formula, pure = "", False
    if not pure or len(inspect.signature(forward).parameters) != 2:
        raise ValueError("its forward is more than down_proj(act_fn(gate) · up), or is another library's kernel")
    return formula
