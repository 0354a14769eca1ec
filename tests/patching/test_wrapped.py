"""Projections that are more than an `nn.Linear`, whether they became so before patching or after."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import swiglu

from .harness import DEVICE, MLPS, WHOLE, assert_same_step, error, logits, ops, tiny, twins

peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")

when = pytest.mark.parametrize("patch_first", [False, True], ids=["patched after", "patched before"])


def changed(change, patch_first, family="llama", **options):
    """A patched and a stock model, both changed in the same way."""
    model, stock = twins(family)
    if patch_first:
        swiglu.patch(model, **options)
    results = []
    for each in (model, stock):
        torch.manual_seed(0)
        results.append(change(each) or each)
    if not patch_first:
        assert len(swiglu.patch(results[0], **options).patched) == 2
    return results


def lora(*targets, **options):
    config = {"r": 2, "target_modules": list(targets), "init_lora_weights": False, **options}
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(**config))


@when
@pytest.mark.parametrize(
    ("family", "targets", "fused"),
    [
        ("llama", ["gate_proj"], "swiglu"),
        ("llama", ["gate_proj", "up_proj", "down_proj"], "swiglu"),
        ("llama", ["down_proj"], "gate_up"),
        ("llama", ["q_proj"], "down"),
        ("phi3", ["gate_up_proj"], "swiglu"),
        ("phi3", ["down_proj"], "gate_up"),
    ],
)
def test_dora_is_called(patch_first, family, targets, fused):
    model, stock = changed(lora(*targets, use_dora=True), patch_first, family)
    assert_same_step(model, stock)
    assert fused in ops(model)
    want, merged = logits(stock), model.merge_and_unload()
    assert error(logits(merged), want) < 1e-4
    assert ops(merged, logits) == {"mlp"}


@when
def test_dora_with_dropout_is_recomputed_with_the_same_mask(patch_first):
    gradients = []
    for each in changed(lora("up_proj", lora_dropout=0.5, use_dora=True), patch_first, recompute=True):
        torch.manual_seed(1)
        each.train()(torch.arange(9, device=DEVICE)[None]).logits.square().sum().backward()
        gradients.append([p.grad for p in each.parameters() if p.requires_grad])
    assert max(map(error, *gradients)) < 2e-4


@when
def test_an_mlp_that_peft_trains_whole(patch_first):
    model, stock = twins()
    wrap = lora("q_proj", modules_to_save=["layers.0.mlp"])
    if patch_first:
        swiglu.patch(model)
    model, stock = wrap(model), wrap(stock)
    stock.load_state_dict(model.state_dict())
    assert not swiglu.patch(model).left
    assert_same_step(model, stock)


@when
def test_offloaded_experts(patch_first):
    def offload(model):
        return accelerate.cpu_offload(model, DEVICE)

    model, stock = changed(offload, patch_first, "gpt_oss", backend=WHOLE)
    assert model.model.layers[0].mlp.experts.down_proj.is_meta
    assert error(logits(model), logits(stock)) < 1e-4 and ops(model, logits) == {"experts"}


class Int8Linear(nn.Linear):
    """As bitsandbytes' layers are: a subclass whose `weight` is not the matrix that it multiplies with."""

    def forward(self, x):
        return F.linear(x, self.weight / 100)


class Int8Weight(torch.Tensor):
    """As torchao's are: a plain layer, and a weight that knows its own GEMM."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], args[1].as_subclass(torch.Tensor) / 100)
        return super().__torch_function__(function, types, args, kwargs)


def quantise(layer, subclass):
    weight = (100 * layer.weight.detach()).clamp(-127, 127).to(torch.int8)
    layer.weight = nn.Parameter(weight if subclass else weight.as_subclass(Int8Weight), requires_grad=False)
    layer.__class__ = Int8Linear if subclass else nn.Linear


CHANGES = {
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, output: 2 * output),
    "backward hook": lambda layer: layer.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],)),
    "quantised layer": lambda layer: quantise(layer, subclass=True),
    "quantised weight": lambda layer: quantise(layer, subclass=False),
}


@when
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
def test_a_hooked_or_quantised_projection_is_called(patch_first, change, name):
    def apply(model):
        CHANGES[change](model.get_submodule(f"{MLPS[0]}.{name}"))

    model, stock = changed(apply, patch_first)
    assert_same_step(model, stock)
    assert f"calls to {name}" in swiglu.patch(model).patched[MLPS[0]]


@pytest.mark.parametrize("change", ["hook", "forward", "replace"])
def test_an_activation_that_is_changed_later_is_called(change):
    def apply(model):
        mlp = model.model.layers[0].mlp
        if change == "hook":
            CHANGES["hook"](mlp.act_fn)
        else:
            mlp.act_fn = nn.Tanh() if change == "replace" else mlp.act_fn
            mlp.act_fn.forward = torch.tanh

    model, stock = changed(apply, patch_first=True)
    assert_same_step(model, stock)
    assert list(swiglu.patch(model).left) == MLPS[:1]


@when
def test_offloaded_weights(patch_first):
    def offload(model):
        accelerate.cpu_offload(model, DEVICE)

    model, stock = changed(offload, patch_first)
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    assert error(logits(model), logits(stock)) < 1e-5
    assert ops(model, logits) == {"swiglu"}
    swiglu.unpatch(model)
    assert torch.equal(logits(model), logits(stock)) and not ops(model, logits)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert list(swiglu.patch(model).patched) == MLPS
    assert ops(model.to(DEVICE), logits) == {"mlp"}


def test_a_device_map_with_a_layer_on_disk(tmp_path):
    stock = tiny()
    stock.save_pretrained(tmp_path)
    here = 0 if DEVICE == "cuda" else "cpu"
    parts = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), here)
    model = type(stock).from_pretrained(
        tmp_path, device_map=parts | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk"
    )
    assert list(swiglu.patch(model).patched) == MLPS
    assert error(logits(model), logits(stock)) < 1e-5
    assert "swiglu" in ops(model, logits)
    assert "not in FP8" in swiglu.patch(model, fp8=True).patched[MLPS[1]]
