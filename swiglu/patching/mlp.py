"""A patched MLP, like Llama's or Phi-3's."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from swiglu import recognise
from swiglu.checkpointing import as_in_forward
from swiglu.functional import mlp_fp8
from swiglu.modules import linear_parameters
from swiglu.nn import gated_mlp
from swiglu.patching import migration
from swiglu.patching.base import Patched, Settings, runs_own_forward
from swiglu.torch_internals import is_hooked, weight_and_bias
from swiglu.torch_internals.module_tables import submodules
from swiglu.weights import FP8Weight, QuantizedWeight

# A call runs the class's own `forward`, or `gated_mlp`, which fuses what it can, or `mlp_fp8`.
ORIGINAL, FUSED, FP8 = "original", "fused", "fp8"


def code_of(mlp: nn.Module, act_fn: nn.Module) -> recognise.Methods:
    """The methods that a kernel stands in for: an unpatched MLP's, and its activation's."""
    return recognise.methods(type(mlp), "forward") + recognise.methods(type(act_fn), "forward")


def stands_for(settings: Settings, act_fn: Any) -> bool:
    """Whether the MLP's code and `act_fn` are still those that were read, and nobody would miss the call."""
    if act_fn is None or settings.code is None or not recognise.unchanged(settings.code):
        return False
    own = "forward" not in act_fn.__dict__ or settings.act_from_hub or runs_own_forward(act_fn)
    return own and not is_hooked(act_fn) and type(act_fn) is settings.act_type


class PatchedMLP(Patched):
    """Each call looks at the submodules afresh, since adapters, hooks and sharding may come at any time.

    It holds no weights of its own. The FP8 route needs an `FP8Weight` in every projection at the time of the call.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        settings, layers = self.swiglu, submodules(self)
        if settings is None:
            return super().forward(*args, **kwargs)
        layout = settings.layout
        gate: Any = layers.get("gate_up_proj" if layout else "gate_proj")
        up: Any = None if layout else layers.get("up_proj")
        down: Any = layers.get("down_proj")
        route = as_in_forward(_route(settings, layers.get(settings.act_fn), gate, up, down))
        if settings.fp8 and torch.is_grad_enabled():
            self._refuse_training(*args, *kwargs.values())
        if route == ORIGINAL:
            return super().forward(*args, **kwargs)
        (x,) = (*args, *kwargs.values()) if kwargs else args
        if route == FUSED:
            return gated_mlp(x, gate, up, down, layout, settings.activation, settings.recompute, settings.backend)
        (w, b), (w_down, b_down) = _fp8_operands(gate), _fp8_operands(down)
        w_up, b_up = (None, None) if layout else _fp8_operands(up)
        return mlp_fp8(
            x, w, w_up, w_down, b, b_up, b_down, layout=layout, activation=settings.activation, backend=settings.backend
        )

    def _refuse_training(self, *inputs: Any) -> None:
        parameters = list(self.parameters())
        quantized = any(isinstance(parameter, QuantizedWeight) for parameter in parameters)
        if quantized and any(isinstance(t, Tensor) and t.requires_grad for t in (*inputs, *parameters)):
            raise RuntimeError(
                "patch(fp8=True) is for inference: call the model under torch.no_grad(), or patch it without fp8"
            )

    def read_code(self, settings: Settings) -> recognise.Methods | None:
        twin = self.unpatched()
        try:
            same = recognise.read(twin) == (settings.layout, settings.act_fn, settings.activation)
        except Exception:  # This runs someone else's code, which must not keep a file from loading.
            return None
        return code_of(twin, getattr(twin, settings.act_fn)) if same else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migration.from_flex_mlp(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            # Given a tensor subclass back, torch calls `swap_tensors`, which refuses what torch.compile has seen.
            result = fn(tensor)
            return tensor.data if result is tensor and isinstance(tensor, QuantizedWeight) else result

        return super()._apply(convert, recurse)


def _route(settings: Settings, act_fn: Any, gate: Any, up: Any, down: Any) -> str:
    if gate is None or down is None or (up is None and not settings.layout) or not stands_for(settings, act_fn):
        return ORIGINAL
    in_fp8 = settings.fp8 and _is_fp8(gate) and _is_fp8(down) and (up is None or _is_fp8(up))
    return FP8 if in_fp8 else FUSED


def _is_fp8(layer: nn.Module) -> bool:
    tensors = linear_parameters(layer)
    return tensors is not None and type(tensors[0]) is FP8Weight


def _fp8_operands(layer: Any) -> tuple[Any, Tensor | None]:
    weight, bias = weight_and_bias(layer)
    return weight.operand(), bias  # type: ignore[attr-defined]


# Modules that 0.2.0 saved in FP8 name this as their load hook, which `migration` removes.
_quantise_again = migration.from_flex_mlp
