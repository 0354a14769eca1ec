"""What the tests of PEFT's adapters share."""

import copy

import pytest
import torch

import swiglu

from .small import ops_in

peft = pytest.importorskip("peft")

# These are what `LoraConfig` adapts in a dense model, and in one whose only MLPs are routed experts.
TARGETS = {
    "llama": {"target_modules": "all-linear"},
    "qwen3_moe": {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}
families = pytest.mark.parametrize("family", TARGETS)
when = pytest.mark.parametrize("patch_first", [False, True], ids=["patched after", "patched before"])


def config(**options):
    """B starts at zero by default, which would hide most mistakes."""
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False, **options})


def adapted_twins(stock, lora_config, patch_first=True, **options):
    """A patched and a stock `PeftModel`, with the same weights and adapters."""
    model, twins = copy.deepcopy(stock), []
    if patch_first:
        swiglu.patch(model, **options)
    for each in (model, stock):
        torch.manual_seed(0)
        twins.append(peft.get_peft_model(each, copy.deepcopy(lora_config)))
    if not patch_first:
        swiglu.patch(twins[0], **options)
    return twins


def on_both(twins, change):
    """Makes the same change to both, with the same random numbers."""
    for each in twins:
        torch.manual_seed(2)
        change(each)


def fuses_adapters(call):
    return any(name.startswith("lora") for name in ops_in(call))


def line(model, **options):
    """The report's line for the first module that is patched."""
    return next(iter(swiglu.patch(model, **options).patched.values()))


def negate(monkeypatch, owner, name="forward"):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: -method(*args, **kwargs))


def double(module):
    return module.register_forward_hook(lambda module, args, output: 2 * output)
