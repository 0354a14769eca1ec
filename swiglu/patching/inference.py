"""A patched MLP's short way to its op, for calls without gradients.

Decoding waits for the host, where the rest of a layer has pushed this code out of the caches. So a call's time goes
with the amount of code that it touches, and the usual case stays clear of all that chooses among the other routes.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from swiglu.modules import linear_parameters
from swiglu.ops import mlp_weight_only
from swiglu.ops.elementwise import Options
from swiglu.ops.mlp import Mlp, Operands
from swiglu.ops.mlp_weight_only import MlpWeightOnly
from swiglu.ops.routing import route
from swiglu.patching.base import Settings, stands_for
from swiglu.weights import FP8Weight, MXFP4Weight, operand_of


def on_bare_layers(x: Tensor, layers: Any, settings: Settings) -> Tensor | None:
    """The result, or None unless the MLP's submodules, `layers`, are plain `nn.Linear`s with one kind of weight."""
    layout, (gate, up, down) = settings.layout, settings.projections
    first, last = linear_parameters(layers.get(gate)), linear_parameters(layers.get(down))
    second = (None, None) if layout else linear_parameters(layers.get(up))
    if first is None or second is None or last is None or settings.recompute or settings.extras is not None:
        return None
    (w, b), (w_up, b_up), (w_down, b_down) = first, second, last
    kind = type(w)
    is_one_kind = type(w_down) is kind and (layout or type(w_up) is kind)
    if not is_one_kind or not stands_for(settings, layers.get(settings.act_fn)):
        return None
    if kind is Parameter:
        options = Options(settings.activation, layout, settings.backend)
        return route(Mlp, Operands(x, w, w_up, b, b_up, w_down, b_down), options)
    if (kind is FP8Weight and settings.fp8) or (kind is MXFP4Weight and settings.mxfp4):
        return on_quantized(x, first, second, last, settings)
    return None


def on_quantized(x: Tensor, gate: Any, up: Any, down: Any, settings: Settings) -> Tensor:
    """Each projection is a weight and a bias. The weights are all in FP8 or all in MXFP4, and a packed up's is None."""
    (w, scale), (w_down, down_scale) = operand_of(gate[0]), operand_of(down[0])
    w_up, up_scale = (None, None) if up[0] is None else operand_of(up[0])
    tensors = x, w, w_up, gate[1], up[1], w_down, down[1], scale, up_scale, down_scale
    options = settings.activation, settings.layout, settings.backend
    if type(gate[0]) is FP8Weight:
        return route(Mlp, Operands(*tensors), Options(*options))
    return route(MlpWeightOnly, mlp_weight_only.Operands(*tensors), mlp_weight_only.Options(*options, recompute=False))
