"""This package's kernels in someone else's model. Modules are read, not looked up, so transformers is not imported."""

import warnings
from typing import Any

from torch import nn

from swiglu import backends, recognise
from swiglu.nn import GatedMLP, plain_linear
from swiglu.patching.base import Patched, Settings, runs_own_forward
from swiglu.patching.experts import IMPLEMENTATIONS, PatchedExperts
from swiglu.patching.mlp import PatchedMLP, stands_for
from swiglu.patching.report import Report

__all__ = ["Report", "patch", "unpatch"]


def patch(model: nn.Module, *, recompute: bool = False, fp8: bool = False, backend: str | None = None) -> Report:
    """Fuse the gated MLPs of `model` in place, and report what was patched, what was left and why.

    A module is patched only if its code is certain to compute what the kernels do. Parameters and state-dict keys stay
    as they are. A second call replaces the first one's options. It warns if it finds nothing to patch.

    Args:
        model: A transformers model, or any module that holds MLPs like Llama's or Phi-3's, or gpt-oss's experts.
        recompute: Save only each MLP's input for backward, as `swiglu.mlp` does.
        fp8: For inference: compute with FP8 copies of the MLPs' weights, and move the originals to host memory.
            The state dict still holds the originals.
        backend: As for `swiglu.mlp`.
    """
    _check_model(model)
    backends.check(backend)
    for option, value in (("recompute", recompute), ("fp8", fp8)):
        if not isinstance(value, bool):
            raise TypeError(f"{option} must be True or False, but is {value!r}")
    if fp8 and recompute:
        raise ValueError("fp8=True is for inference and recompute=True is for training: choose one")
    report = Report()
    use_kernels = any(getattr(module, "use_kernels", False) is True for module in model.modules())
    for name, module in list(model.named_modules()):
        if not (hasattr(module, "down_proj") and (hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj"))):
            continue
        if "down_proj" not in vars(module) | module._modules | module._parameters | module._buffers:
            continue  # a wrapper that passes on its child's attributes
        if isinstance(module, Patched):
            module.uninstall()
        try:
            if isinstance(module.down_proj, nn.Module):
                text = _patch_mlp(module, recompute, fp8, backend, use_kernels)
            else:
                parent = model.get_submodule(name.rpartition(".")[0])
                text = _patch_experts(module, parent, recompute or fp8, backend)
        except ValueError as reason:
            report.left[name] = f"{type(module).__name__}; {reason}"
        else:
            report.patched[name] = f"{type(module).__name__}; {text}"
    if not report.patched:
        warnings.warn(f"swiglu.patch changed nothing in this {type(model).__name__}. {report}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. After `fp8=True`, the original weights return to the device, bit for bit."""
    _check_model(model)
    for module in list(model.modules()):
        if isinstance(module, Patched):
            module.uninstall()


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")


def _patch_mlp(mlp: Any, recompute: bool, fp8: bool, backend: str | None, use_kernels: bool) -> str:
    if isinstance(mlp, GatedMLP):
        raise ValueError("it is fused already, and has options of its own")
    if not runs_own_forward(mlp):
        raise ValueError("its forward was replaced, as Liger's patch does")
    layout, act_fn, activation = recognise.read(mlp)
    layer = getattr(mlp, act_fn)
    from_hub = use_kernels and hasattr(layer, "kernel_layer_name")
    settings = Settings(layout, activation, backend, recompute, act_fn, type(layer), from_hub)
    if not stands_for(settings, layer):
        raise ValueError(f"its {act_fn} is hooked or replaced, and a fused kernel would not call it")
    PatchedMLP.install(mlp, settings)
    called = [name for name in recognise.projections(layout is not None) if not plain_linear(getattr(mlp, name))]
    notes = [activation.name, f"packed as {layout}" if layout else "", "recomputed" if recompute else ""]
    notes.append(f"fused around calls to {', '.join(called)}" if called else "fused whole")
    if fp8:
        try:
            mlp.enter_fp8()
            notes.append("in FP8")
        except ValueError as reason:
            notes.append(f"not in FP8, as {reason}")
    return ", ".join(filter(None, notes))


def _patch_experts(experts: Any, parent: nn.Module, has_options: bool, backend: str | None) -> str:
    activation = recognise.read_experts(experts)
    implementation = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"the {implementation!r} implementation is not known to call _apply_gate")
    if "_apply_gate" in vars(experts):
        raise ValueError("its _apply_gate was replaced")
    if hasattr(parent, "kernel_layer_name") and not runs_own_forward(parent):
        raise ValueError(f"a kernel from the hub runs in place of {type(parent).__name__}")
    PatchedExperts.install(experts, Settings("interleaved", activation, backend))
    text = f"silu with alpha {activation.alpha} and limit {activation.limit}, interleaved, only the gating fused"
    return f"{text}; recompute and fp8 do not apply to experts" if has_options else text
