"""A patched MLP, and the choice of a route at each of its calls."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from swiglu.checkpointing import as_in_forward
from swiglu.functional import mlp_fp8
from swiglu.modules import linear_parameters
from swiglu.nn import gated_mlp
from swiglu.patching import migration, steps
from swiglu.patching.base import Patched, Settings, runs_own_forward
from swiglu.patching.reading import formula, guards
from swiglu.torch_internals import is_hooked, weight_and_bias
from swiglu.torch_internals.module_tables import submodules
from swiglu.weights import FP8Weight, QuantizedWeight

# A call runs the class's own `forward`, or `gated_mlp`, which fuses what it can, or `mlp_fp8`. STEPWISE is `gated_mlp`
# with a dropout or a cast before the down projection.
ORIGINAL, FUSED, STEPWISE, FP8 = "original", "fused", "stepwise", "fp8"


def code_of(mlp: nn.Module, act_fn: str) -> guards.Methods:
    """The methods that a kernel stands in for: an unpatched MLP's, and those of its activation's module."""
    modules = (mlp, getattr(mlp, act_fn)) if act_fn else (mlp,)
    return tuple(method for module in modules for method in guards.methods(type(module), "forward"))


def stands_for(settings: Settings, act_fn: Any) -> bool:
    """Whether the MLP's code and `act_fn` are still those that were read, and nobody would miss the call."""
    code = settings.code
    if code is None or not guards.unchanged(code):
        return False
    if act_fn is None:
        return not settings.act_fn
    own = "forward" not in act_fn.__dict__ or settings.act_from_hub or runs_own_forward(act_fn)
    return own and not is_hooked(act_fn) and type(act_fn) is settings.act_type


class PatchedMLP(Patched):
    """Each call looks at the submodules afresh, since adapters, hooks and sharding may come at any time.

    It holds no weights of its own. The FP8 route needs an `FP8Weight` in every projection at the time of the call.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        settings = self.swiglu
        if settings is None:
            return super().forward(*args, **kwargs)
        inputs = (*args, *kwargs.values()) if kwargs else args
        layers, layout, extras = submodules(self), settings.layout, settings.extras
        gate_name, up_name, down_name = settings.projections
        gate: Any = layers.get(gate_name)
        up: Any = None if layout else layers.get(up_name)
        down: Any = layers.get(down_name)
        # `forward` was read with one argument, so a call that gives it an optional one too is its own to answer.
        complete = gate is not None and down is not None and (layout or up is not None)
        if len(inputs) != 1 or not complete or not stands_for(settings, layers.get(settings.act_fn)):
            route = ORIGINAL
        else:
            route = FP8 if settings.fp8 and _is_fp8(gate) and _is_fp8(down) and (layout or _is_fp8(up)) else FUSED
            if extras is not None:
                route = self._route_with(extras, route, inputs[0], layers, gate, up, down)
        route = as_in_forward(route)
        if settings.fp8 and torch.is_grad_enabled():
            self._refuse_training(*inputs)
        if route == ORIGINAL:
            return super().forward(*args, **kwargs)
        x, activation, backend = inputs[0], settings.activation, settings.backend
        if route == FUSED:
            y = gated_mlp(x, gate, up, down, layout, activation, settings.recompute, backend)
        elif route == FP8:
            (w, b), (w_down, b_down) = _fp8_operands(gate), _fp8_operands(down)
            w_up, b_up = (None, None) if layout else _fp8_operands(up)
            y = mlp_fp8(x, w, w_up, w_down, b, b_up, b_down, layout=layout, activation=activation, backend=backend)
        else:
            assert extras is not None
            # `gated_mlp` calls a down projection that is not a plain `nn.Linear`, and fuses the rest.
            second_half: Any = partial(steps.run_then_project, extras.steps[self.training].before, layers, down)
            y = gated_mlp(x, gate, up, second_half, layout, activation, settings.recompute, backend)
        return y if extras is None else steps.run(extras.steps[self.training].after, layers, down, y)

    def _route_with(
        self, extras: formula.Extras, route: str, x: Any, layers: Mapping[str, Any], gate: Any, up: Any, down: Any
    ) -> str:
        """`route`, unless the extras call for another."""
        now = extras.steps[self.training]
        if not guards.still_set(self, extras.attributes) or not steps.can_run(now, layers, down):
            return ORIGINAL
        if extras.ndim is not None and not (isinstance(x, Tensor) and x.ndim == extras.ndim):
            return ORIGINAL
        return route if steps.are_idle(now.before, layers, gate, up, down) else STEPWISE

    def _refuse_training(self, *inputs: Any) -> None:
        parameters = list(self.parameters())
        quantized = any(isinstance(parameter, QuantizedWeight) for parameter in parameters)
        if quantized and any(isinstance(t, Tensor) and t.requires_grad for t in (*inputs, *parameters)):
            raise RuntimeError(
                "patch(fp8=True) is for inference: call the model under torch.no_grad(), or patch it without fp8"
            )

    def read_again(self, settings: Settings) -> Settings:
        twin, settings = self.unpatched(), migration.with_projections(settings)
        try:
            core, extras = formula.read(twin)
        except Exception:  # This runs someone else's code, which must not keep a file from loading.
            return settings
        same = core == (settings.projections, settings.layout, settings.activation, settings.act_fn)
        return settings._replace(code=code_of(twin, core.act_fn), extras=extras) if same else settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migration.from_flex_mlp(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            # Given a tensor subclass back, torch calls `swap_tensors`, which refuses what torch.compile has seen.
            result = fn(tensor)
            return tensor.data if result is tensor and isinstance(tensor, QuantizedWeight) else result

        return super()._apply(convert, recurse)


def _is_fp8(layer: nn.Module) -> bool:
    tensors = linear_parameters(layer)
    return tensors is not None and type(tensors[0]) is FP8Weight


def _fp8_operands(layer: Any) -> tuple[Any, Tensor | None]:
    weight, bias = weight_and_bias(layer)
    return weight.operand(), bias  # type: ignore[attr-defined]


# Modules that 0.2.0 saved in FP8 name this as their load hook, which `migration` removes.
_quantise_again = migration.from_flex_mlp
