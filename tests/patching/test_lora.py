"""PEFT's LoRA on a dense MLP, against stock PEFT: the output, every gradient, and the route that was taken."""

import copy
import subprocess
import sys

import pytest
import torch
import torch._functorch.config as functorch_config
from stored.modules import LlamaLike, PhiLike
from torch import nn
from torch.utils.checkpoint import checkpoint

import swiglu
from swiglu import peft_internals
from swiglu.nn import GatedMLP

from .adapters import adapted_twins, config, double, fuses_adapters, line, negate, on_both, peft, when
from .harness import assert_same_step, ids, tiny
from .small import DEVICE, assert_same_results, error, ops_in, run, stock_mlp, tokens

ALL = ["gate_proj", "up_proj", "down_proj"]


def twins(targets=ALL, cls=LlamaLike, patch_first=True, dtype=torch.float32, recompute=False, **options):
    stock = stock_mlp(cls, dtype)
    return adapted_twins(stock, config(target_modules=targets, **options), patch_first, recompute=recompute)


def is_fused(model):
    return fuses_adapters(lambda: model(tokens()))


def assert_fused(model, stock):
    assert_same_results(model, stock)
    assert is_fused(model)


@torch.no_grad()
def assert_fused_without_adapters(model, stock):
    assert ops_in(lambda: model(tokens())) == {"mlp"}
    assert error(model(tokens()), stock(tokens())) < 1e-5


@when
@pytest.mark.parametrize(
    ("cls", "targets"),
    [(LlamaLike, [name for bit, name in enumerate(ALL) if subset >> bit & 1]) for subset in range(1, 8)]
    + [(PhiLike, names) for names in (["gate_up_proj"], ["down_proj"], ["gate_up_proj", "down_proj"])],
)
def test_any_subset_of_the_projections(cls, targets, patch_first):
    model, stock = twins(targets, cls, patch_first)
    assert_fused(model, stock)
    assert line(model).endswith(f"fused whole with the adapters of {', '.join(targets)}")
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"rank_pattern": {"gate_proj": 1, "up_proj": 256, "down_proj": 17}},
        {"use_rslora": True, "alpha_pattern": {"up_proj": 40}},
        {"recompute": True},
        {"dtype": torch.float64},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(options):
    model, stock = twins(**options)
    x = tokens(options.get("dtype", torch.float32))
    assert_same_results(model, stock, x)
    assert fuses_adapters(lambda: model(x))


def test_a_base_that_is_trained_too():
    assert_fused(*(each.requires_grad_() for each in twins()))


def test_gated_mlp_takes_adapters_with_no_patch():
    stock, mlp = stock_mlp(), GatedMLP(32, 48, bias=True, device=DEVICE)
    mlp.load_state_dict(stock.state_dict())
    on_both((mlp, stock), lambda each: peft.inject_adapter_in_model(config(target_modules=ALL), each))
    assert_fused(mlp, stock)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_a_16_bit_base_are_as_accurate_as_under_autocast(autocast):
    model, stock = twins(dtype=torch.bfloat16)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    x, upstream = torch.randn(2, 256, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)

    def step(each, dtype, enabled):
        leaves = [x.to(dtype).requires_grad_(), *(p for p in each.parameters() if p.requires_grad)]
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            y = each(leaves[0])
        return [y, *torch.autograd.grad(y, leaves, upstream.to(dtype))]

    exact = step(copy.deepcopy(stock).double(), torch.float64, False)
    for got, peers, want in zip(step(model, x.dtype, autocast), step(stock, x.dtype, True), exact, strict=True):
        assert got.dtype == peers.dtype and error(got, want) <= 1.25 * error(peers, want)
    assert fuses_adapters(lambda: step(model, x.dtype, autocast))


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_is_on_only_in_training(recompute):
    model, stock = twins(lora_dropout=0.5, recompute=recompute)
    assert_fused(model.eval(), stock.eval())
    quiet = model(tokens())
    assert_fused(model.train(), stock.train())  # The masks are drawn in the same order, so they are the same.
    assert error(model(tokens()), quiet) > 0.01
    on_both((model, stock), lambda each: each.up_proj.lora_dropout.eval())
    on_both((model, stock), lambda each: setattr(each.down_proj.lora_dropout["default"], "p", 1.0))
    torch.manual_seed(0)
    want = stock(tokens())
    torch.manual_seed(0)
    assert error(model(tokens()), want) < 1e-5


def test_a_new_scale_takes_effect_at_once():
    both = twins()
    assert_fused(*both)
    on_both(both, lambda each: (each.gate_proj.set_scale("default", 3), each.down_proj.scale_layer(-0.5)))
    assert_fused(*both)


def test_disabling_merging_and_unloading_take_effect_at_once():
    model, stock = both = twins()
    with model.disable_adapter(), stock.disable_adapter():
        assert_fused_without_adapters(*both)
        assert line(model).endswith("fused whole")
    assert_fused(*both)
    on_both(both, lambda each: each.up_proj.merge())
    assert error(model(tokens()), stock(tokens())) < 1e-5
    assert line(model).endswith("the adapters of gate_proj, down_proj")
    on_both(both, lambda each: each.up_proj.unmerge())
    on_both(both, lambda each: each.merge_adapter())
    assert_fused_without_adapters(*both)
    on_both(both, lambda each: each.unmerge_adapter())
    assert_fused(*both)
    assert_fused_without_adapters(model.merge_and_unload(), stock)


def test_a_merged_adapter_that_is_disabled_is_unmerged_by_the_call():
    model, stock = both = twins()
    on_both(both, lambda each: each.merge_adapter())
    with model.disable_adapter(), stock.disable_adapter():
        assert error(model(tokens()), stock(tokens())) < 1e-5 and not model.up_proj.merged
        assert_fused_without_adapters(*both)
    assert_fused(*both)


def test_switching_and_deleting_take_effect_at_once():
    model, _ = both = twins(["gate_proj", "down_proj"])
    on_both(both, lambda each: each.add_adapter("other", config(r=7, target_modules=["up_proj", "down_proj"])))
    assert_fused(*both)
    on_both(both, lambda each: each.set_adapter("other"))
    assert_fused(*both)
    on_both(both, lambda each: each.base_model.set_adapter(["default", "other"]))
    assert_same_results(*both)
    assert not is_fused(model) and line(model).endswith("as down_proj has several active adapters")
    on_both(both, lambda each: each.base_model.delete_adapter("default"))
    assert_fused(*(each.base_model for each in both))
    on_both(both, lambda each: each.base_model.delete_adapter("other"))
    assert_fused_without_adapters(*(each.base_model for each in both))


@pytest.mark.parametrize("padded", [False, True])
def test_hot_swapping(padded, tmp_path):
    from peft.utils import hotswap

    other = config(target_modules=ALL, r=2 if padded else 3, lora_alpha=11)
    peft.get_peft_model(stock_mlp(), other).save_pretrained(tmp_path)
    model, stock = both = twins()
    if padded:  # This also puts each scale in a tensor.
        on_both(both, lambda each: hotswap.prepare_model_for_compiled_hotswap(each, target_rank=8))
    before = run(model)
    on_both(both, lambda each: hotswap.hotswap_adapter(each, tmp_path, "default", torch_device=DEVICE))
    assert_fused(model, stock)
    assert error(run(model), before) > 0.01


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "gate_proj has DoRA or another variant of LoRA"),
        ({"lora_bias": True}, "gate_proj has an adapter with a bias"),
        ({"rank_pattern": {"up_proj": 257}}, "up_proj has an adapter whose rank is not from 1 to 256"),
    ],
)
def test_other_adapters_are_called(options, reason):
    model, stock = twins(**options)
    assert_same_results(model, stock)
    assert ops_in(lambda: model(tokens())) == {"swiglu"}
    assert line(model).endswith(f"calls to gate_proj, up_proj, down_proj, with no adapter fused, as {reason}")


def test_gate_and_up_are_fused_beside_a_down_that_is_called():
    model, stock = both = twins(["gate_proj"])
    on_both(both, lambda each: double(each.down_proj))
    assert_same_results(model, stock)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_results(model, stock)
        assert ops_in(lambda: model(tokens())) == {"gate_up"}


def test_another_of_pefts_methods_is_called():
    model, stock = adapted_twins(stock_mlp(), peft.LoHaConfig(r=2, target_modules=["up_proj"], init_weights=False))
    assert_same_results(model, stock)
    assert "no adapter fused, as up_proj is not" in line(model)


PARTS = ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("change", ["hook", "forward", "subclass"])
def test_a_part_that_was_changed_is_called(part, change, monkeypatch):
    model, _ = both = twins(lora_dropout=0.1)
    for each in both:
        module = each.eval().get_submodule(f"base_model.model.up_proj{part}")
        if change == "hook":
            double(module)
            continue
        if change == "subclass":
            module.__class__ = type(type(module).__name__, (type(module),), {})
        negate(monkeypatch, module if change == "forward" else type(module))
    assert_same_results(*both)
    assert not is_fused(model) and "no adapter fused, as up_proj" in line(model)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(peft.tuners.lora.Linear, "forward"), (peft.tuners.lora.Linear, "_cast_input_dtype"), (nn.Dropout, "forward")],
)
def test_a_method_replaced_on_its_class_is_called(owner, name, monkeypatch):
    model, stock = (each.eval() for each in twins(lora_dropout=0.1))
    assert is_fused(model)
    negate(monkeypatch, owner, name)
    assert_same_results(model, stock)
    assert not is_fused(model)


@pytest.mark.parametrize("version", ["0.16.0", "0.22.1.dev0", "0.170.0", "1.17.0"])
def test_an_unknown_version_is_called_whatever_it_has_renamed(version, monkeypatch):
    model, stock = twins()
    monkeypatch.setattr(peft, "__version__", version)
    monkeypatch.setattr(peft.tuners.lora.Linear, "disable_adapters", False)
    monkeypatch.setattr(peft.tuners.tuners_utils.BaseTunerLayer, "_disable_adapters", property(), raising=False)
    assert_same_results(model, stock)
    assert not is_fused(model) and line(model).endswith("comes from an unknown version of PEFT")


def test_an_adapter_on_another_device_is_not_fused():
    model, _ = twins()
    model.up_proj.lora_B.to("meta")
    assert line(model).endswith("up_proj has its adapter on another device")


@torch.no_grad()
def test_a_batch_that_mixes_adapters():
    both = adapted_twins(tiny().eval(), config(target_modules=ALL))
    on_both(both, lambda each: each.add_adapter("other", config(target_modules=ALL)))
    for names in (["other", "default"], ["__base__", "other"]):
        assert error(*(each.eval()(ids(), adapter_names=names).logits for each in both)) < 1e-4
    assert fuses_adapters(lambda: both[0](ids()))


@pytest.mark.skipif(not hasattr(peft.LoraConfig, "alora_invocation_tokens"), reason="needs PEFT 0.18")
def test_activated_lora_is_called():
    options = {"task_type": "CAUSAL_LM", "alora_invocation_tokens": ids()[0, 3:5].tolist()}
    model, stock = adapted_twins(tiny(), config(target_modules=ALL, **options))
    assert_same_step(model, stock)
    assert not fuses_adapters(lambda: model(ids()))


def test_offloaded_layers_are_called():
    model, stock = twins()
    pytest.importorskip("accelerate").cpu_offload(model, DEVICE)
    assert model.up_proj.weight.is_meta and error(run(model), run(stock)) < 1e-5 and not is_fused(model)


def test_the_dropout_and_the_cast_of_t5():
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    stock = t5.T5DenseGatedActDense(t5.T5Config(d_model=32, d_ff=48, feed_forward_proj="gated-gelu")).to(DEVICE)
    model, stock = adapted_twins(stock, config(target_modules=["wi_0", "wo"]))
    assert line(model).endswith("fused whole with the adapters of wi_0, wo while its dropout is off")
    assert_fused(model.eval(), stock.eval())
    assert_same_results(model.train(), stock.train())
    assert not is_fused(model)


@pytest.mark.parametrize("hooked_in", ["forward", "replay"])
def test_a_replay_takes_the_route_of_the_forward_pass(hooked_in):
    gradients = []
    for each in twins(lora_dropout=0.25):
        torch.manual_seed(0)
        hook = each.up_proj.register_forward_hook(lambda *args: None) if hooked_in == "forward" else None
        y = checkpoint(each, tokens(), use_reentrant=False)
        hook.remove() if hook else each.up_proj.lora_A["default"].register_forward_hook(lambda *args: None)
        gradients.append(torch.autograd.grad(y.square().sum(), [p for p in each.parameters() if p.requires_grad]))
    assert max(map(error, *gradients)) < 1e-4


def test_it_compiles_whole_and_notices_changes(monkeypatch):
    torch.compiler.reset()
    model, stock = both = twins()
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_same_results(compiled, stock)
    assert "swiglu.lora" in graphs[0].print_readable(False)
    on_both(both, lambda each: each.up_proj.set_scale("default", 3))
    assert_same_results(compiled, stock)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_results(compiled, stock)
    negate(monkeypatch, peft.tuners.lora.Linear)
    assert_same_results(compiled, stock)


@pytest.mark.parametrize("recompute", [False, True])
@functorch_config.patch(graphsafe_rng_functionalization=False)
def test_a_compiled_mlp_notices_adapters_that_are_added(recompute):
    """On a GPU, that setting would give a compiled checkpoint its own generators, and other masks than stock's."""
    torch.compiler.reset()
    mlp = copy.deepcopy(stock := stock_mlp())
    swiglu.patch(mlp, recompute=recompute)
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    assert_same_results(compiled, stock)
    adapters = config(target_modules=ALL, lora_dropout=0.25)
    on_both((mlp, stock), lambda each: peft.inject_adapter_in_model(adapters, each))
    assert_same_results(compiled, stock)
    on_both((mlp, stock), lambda each: each.eval().up_proj.set_scale("default", 3))
    assert_same_results(compiled, stock)


def test_the_installed_version_is_known():
    assert peft_internals.KNOWN_VERSIONS.fullmatch(peft.__version__), "read its LoRA layers, and add it"


def test_peft_is_not_imported():
    code = "import sys, swiglu, torch; m = swiglu.nn.GatedMLP(8, 8); m.up_proj = torch.nn.Identity(); m(torch.ones(8))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'peft' not in sys.modules"], check=True)
