"""What `patch` returns."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from swiglu import peft_internals as peft
from swiglu import projections
from swiglu.activation import Activation
from swiglu.patching import steps, wrappers
from swiglu.patching.base import Settings, runs_own_forward
from swiglu.patching.experts import is_worth_fusing
from swiglu.patching.reading.formula import CAST, Extras
from swiglu.patching.transformers_internals import WEIGHTS, experts_implementation
from swiglu.recognise import fusable_linear

FOUND_NOTHING = (
    "Found no gated MLP. It looked for a module whose own two or three linear layers compute down(act(gate) · up), "
    "under any names, and for routed experts with stacks of such weights. An MLP without a gate, as in GPT-2 and BERT, "
    "has nothing to fuse."
)


@dataclass(repr=False)
class Report:
    """What `patch` did, by each module's name in the model. It prints with one line for each kind of module.

    Attributes:
        patched: The modules that were patched, each with its activation and how much of it is fused.
        left: The gated MLPs and experts that were left as they are, each with the reason.
        experts: The names in either of those that are routed experts, and not one MLP.
    """

    patched: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    experts: set[str] = field(default_factory=set)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("swiglu.patch changes the model in place and returns a report: call the model itself")

    def _counts(self) -> str:
        found = self.patched.keys() | self.left.keys()
        kinds = {"gated MLPs": found - self.experts, "layers of routed experts": found & self.experts}
        counts = [
            f"{len(names & self.patched.keys())} of {len(names)} {kind}" for kind, names in kinds.items() if names
        ]
        return f"Patched {', and '.join(counts)}." if counts else FOUND_NOTHING

    def __repr__(self) -> str:
        lines = [self._counts()]
        for verb, modules in (("patched", self.patched), ("left", self.left)):
            kinds: dict[tuple[str, str], list[str]] = {}
            for name, text in modules.items():
                kinds.setdefault((re.sub(r"\b\d+\b", "*", name), text), []).append(name)
            for (pattern, text), names in kinds.items():
                where = f"{len(names)} × {pattern}" if len(names) > 1 else names[0] or "the module"
                lines.append(f"  {verb} {where}: {text}")
        return "\n".join(lines)


def describe_mlp(mlp: Any) -> str:
    """A patched MLP's line in the report."""
    settings = mlp.swiglu
    notes = _describe_gating(settings)
    if settings.recompute:
        notes.append("recomputed")
    notes.append(_describe_fusion(mlp, settings))
    if optional := list(inspect.signature(type(mlp).forward).parameters)[2:]:
        notes.append(f"but not in a call that passes {' or '.join(optional)}")
    return ", ".join(notes)


def describe_experts(experts: Any, around: list[nn.Module]) -> str:
    """A patched layer of experts' line in the report. `around` holds PEFT's wrappers, from the outside in."""
    settings, reading = experts.swiglu, experts.swiglu.experts
    notes, stacks, reason = _describe_gating(settings), reading.stacks, reading.why_not_whole
    implementation = experts_implementation(experts)
    if stacks and stacks.registry is not None and implementation not in stacks.implementations:
        reason = f"the {implementation!r} implementation runs"
    if settings.backend == "pallas":
        reason = "Pallas has no kernels for experts"
    if reason:
        notes.append(f"only the gating fused, as {reason}")
    if settings.recompute:
        notes.append("so not recomputed" if reason else "recomputed")
    adapted = _adapted_parameters(around, experts)
    if stacks and not reason:
        fused, weight = [] if isinstance(adapted, str) else adapted, getattr(experts, WEIGHTS[0])
        notes.append(_whole(fused))
        if not weight.is_meta and not is_worth_fusing(settings, stacks, weight, bool(fused)):
            where = f"{str(weight.dtype).removeprefix('torch.')} on {weight.device}"
            notes[-1] += f" where there are kernels, but not in {where}"
    if isinstance(adapted, str):
        notes.append(f"and PEFT builds W + BA, as {adapted}")
    elif adapted and reason:
        notes.append("and PEFT builds W + BA")
    return ", ".join(notes)


def _adapted_parameters(around: list[nn.Module], experts: nn.Module) -> list[str] | str:
    """The parameters that have an active adapter, or the reason why their adapters are not fused."""
    if not around:
        return []
    if not runs_own_forward(around[0]):
        return "a wrapper has had its forward replaced"
    if isinstance(adapters := wrappers.active_adapters(around, experts), str):
        return adapters
    return [peft.adapted_parameter(wrapper)[0] for wrapper, name in zip(around, adapters, strict=True) if name][::-1]


def _describe_gating(settings: Settings) -> list[str]:
    activation = _describe_activation(settings.activation)
    return [activation, f"packed as {settings.layout}"] if settings.layout else [activation]


def _describe_activation(activation: Activation) -> str:
    plain = Activation(activation.name)
    constants = [f"{name} {value}" for name, value in vars(activation).items() if value != getattr(plain, name)]
    return f"{activation.name} with {' and '.join(constants)}" if constants else activation.name


def _describe_fusion(mlp: nn.Module, settings: Settings) -> str:
    layers = {name: getattr(mlp, name) for name in settings.projection_names()}
    reader = projections.mxfp4_linear if settings.mxfp4 else projections.plain_or_expanded
    read = dict(zip(layers, projections.read_together(list(layers.values()), reader), strict=True))
    found = {name: each for name, each in read.items() if not fusable_linear(layers[name])}
    reasons = {name: each for name, each in found.items() if isinstance(each, str)}
    adapted = [name for name, each in found.items() if not isinstance(each, str) and each.lora is not None]
    if reasons:
        text = f"fused around calls to {', '.join(name for name in found if name in reasons or name in adapted)}"
        if not any(peft.is_tuner(layer) for layer in layers.values()):
            return text
        name, reason = next(iter(reasons.items()))
        return f"{text}, with no adapter fused, as {name} {reason}"
    before = {step for mode in (settings.extras or Extras()).steps for step in mode.before}
    gate, up, down = settings.projections
    if CAST in before and not steps.share_dtype(layers[gate], layers.get(up), layers[down]):
        text = f"fused up to its cast to the dtype of {down}"
        return f"{text}, so with no adapter fused" if adapted else text
    text = _whole(adapted) + (" when training on its 4-bit weights" if projections.four_bit_dtype(read[gate]) else "")
    return text + (" while its dropout is off" if before - {CAST} else "")


def _whole(adapted: list[str]) -> str:
    return f"fused whole with the adapters of {', '.join(adapted)}" if adapted else "fused whole"
