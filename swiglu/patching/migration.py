"""Opening patched modules that earlier releases saved."""

from typing import Any

from swiglu.patching import quantizing
from swiglu.patching.base import Settings
from swiglu.patching.transaction import Transaction
from swiglu.torch_internals.module_tables import submodules
from swiglu.weights import FP8Weight


def with_projections(settings: Settings) -> Settings:
    """0.2.0 patched only layers that had Llama's or Phi-3's names, and did not save those."""
    if any(settings.projections):
        return settings
    gate, up = ("gate_up_proj", "") if settings.layout else ("gate_proj", "up_proj")
    return settings._replace(projections=(gate, up, "down_proj"))


def from_flex_mlp(mlp: Any) -> None:
    """0.2.0 kept FP8 copies in a hidden `FlexMLP`, and the projections' parameters in host memory.

    The copies may have been stale when they were saved, so only their device is taken from them.
    """
    flex_mlp = submodules(mlp).get("swiglu_fp8")
    if flex_mlp is None:
        return
    del mlp.swiglu_fp8
    vars(mlp).pop("_on_load").remove()
    device, settings = next(flex_mlp.buffers()).device, mlp.swiglu
    for name in settings.projection_names():
        getattr(mlp, name).to(device)
    # If a projection had been hooked since the last call, 0.2.0 would have left FP8 too.
    if not quantizing.fp8_refusal(mlp, settings):
        quantizing.enter_mlp(mlp, settings, FP8Weight, Transaction())
        mlp.swiglu = settings._replace(fp8=True)
