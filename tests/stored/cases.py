"""What is stored, made with public names only, so that every release can run this file."""

import torch

import swiglu
from swiglu.flex import DelayedScale, FlexMLP
from swiglu.nn import GatedMLP

from .modules import GptOssLike, LlamaLike, PhiLike


def patched(module, **options):
    assert swiglu.patch(module, **options).patched
    return module


def flex_mlp(bias, delayed):
    # The intermediate width is no multiple of 16, so the stored weights are padded.
    return FlexMLP.from_module(GatedMLP(16, 24, bias, activation="gelu"), delayed=delayed)


MODULES = {
    "gated_mlp": lambda: GatedMLP(16, 8),
    "gated_mlp_options": lambda: GatedMLP(16, 8, True, activation="gpt_oss", recompute=True, backend="torch"),
    "flex_mlp": lambda: flex_mlp(bias=False, delayed=False),
    "flex_mlp_bias": lambda: flex_mlp(bias=True, delayed=False),
    "flex_mlp_delayed": lambda: flex_mlp(bias=False, delayed=True),
    "flex_mlp_delayed_bias": lambda: flex_mlp(bias=True, delayed=DelayedScale(4, 3.0)),
    "delayed_scale": lambda: DelayedScale(4, 1.5),
    "patched_llama": lambda: patched(LlamaLike(intermediate=8, bias=True)),
    "patched_phi": lambda: patched(PhiLike(intermediate=8)),
    "patched_recompute": lambda: patched(LlamaLike(intermediate=8), recompute=True),
    "patched_llama_fp8": lambda: patched(LlamaLike(bias=True).bfloat16(), fp8=True),
    "patched_phi_fp8": lambda: patched(PhiLike().half(), fp8=True),
    "patched_experts": lambda: patched(GptOssLike(intermediate=4)),
}


def tokens(count):
    """Inputs that are exact in every dtype, and depend on no random number generator."""
    return (torch.arange(count * 16).square().remainder(127).view(count, 16) - 63) / 32


@torch.no_grad()
def output(module):
    """What the module gives next. 300 tokens are enough for a delayed scale to be used, and the last four are kept."""
    if isinstance(module, DelayedScale):
        return module.expected_scale
    weight = next(module.parameters(), torch.empty(0))
    return module(tokens(300).to(weight))[-4:].clone()


class Exported(torch.nn.Module):
    """Its exported program holds each op in 16 or 32 bits that a forward pass of 0.2.0 has."""

    def __init__(self):
        super().__init__()
        self.mlp = swiglu.nn.GatedMLP(16, 32)

    def forward(self, x):
        x = swiglu.mlp(self.mlp(x), *self.mlp.parameters(), recompute=True)
        return swiglu.swiglu(x, x)
