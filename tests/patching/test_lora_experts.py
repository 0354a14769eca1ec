"""PEFT's LoRA on routed experts, against stock PEFT: the output, every gradient, and the route that was taken."""

import copy
import io
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import swiglu
from swiglu.patching import wrappers

from .adapters import adapted_twins, config, double, fuses_adapters, line, negate, on_both, peft, when
from .harness import WHOLE, assert_same_step, error, ids, logits, tiny
from .small import assert_same_experts, ops_in, routed

ParamWrapper = peft.tuners.lora.ParamWrapper
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


class Block(nn.Module):
    """One layer of experts, without its router."""

    def __init__(self, family="qwen3_moe"):
        super().__init__()
        self.experts = tiny(family, num_hidden_layers=1).model.layers[0].mlp.experts

    def forward(self, *inputs):
        return self.experts(*inputs)


def lora(targets=BOTH, **options):
    return config(target_modules=[], target_parameters=targets, **options)


def twins(targets=BOTH, family="qwen3_moe", patch_first=True, recompute=False, **options):
    return adapted_twins(Block(family), lora(targets, **options), patch_first, recompute=recompute)


def sums_built(call):
    """How often PEFT builds W + BA in this call."""
    with mock.patch.object(parametrize, "register_parametrization", wraps=parametrize.register_parametrization) as spy:
        call()
    return spy.call_count


def is_fused(model, inputs=None):
    def call():
        return model(*inputs or routed())

    return not sums_built(call) and fuses_adapters(call)


def assert_fused(model, stock):
    assert is_fused(model)
    assert_same_experts(model, stock)


@torch.no_grad()
def assert_same_without_adapters(model, stock):
    assert not fuses_adapters(lambda: model(*routed()))
    assert error(model(*routed()), stock(*routed())) < 1e-5


@when
@pytest.mark.parametrize("targets", [BOTH[:1], BOTH[1:], BOTH], ids=["gate_up", "down", "both"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_any_subset_of_the_parameters(family, targets, patch_first):
    """Qwen's gate-up matrices are square here, so that only the values tell A from B."""
    model, stock = twins(targets, family, patch_first)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert isinstance(model.experts, ParamWrapper) and type(model.experts).__name__ == "ParamWrapper"
    assert_fused(model, stock)
    names = ", ".join(target.removeprefix("experts.") for target in targets)
    assert line(model).endswith(f"fused whole with the adapters of {names}")


@when
@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "llama4_text"])
def test_whole_models(family, patch_first):
    model, stock = adapted_twins(tiny(family), lora(), patch_first)
    assert is_fused(model, [ids()])
    assert_same_step(model, stock)


@pytest.mark.skipif(not find_spec("peft.utils.transformers_weight_conversion"), reason="needs PEFT 0.19")
@when
def test_target_modules_that_peft_converts(patch_first):
    targets = config(target_modules=["gate_proj", "up_proj", "down_proj"])
    model, stock = adapted_twins(tiny("qwen3_moe"), targets, patch_first)
    assert is_fused(model, [ids()])
    assert_same_step(model, stock)


@pytest.mark.parametrize(
    "options",
    [{"rank_pattern": {"gate_up_proj": 1, "down_proj": 256}}, {"use_rslora": True}, {"recompute": True}],
    ids=lambda options: next(iter(options)),
)
def test_options(options):
    assert_fused(*twins(**options))


def test_a_base_that_is_trained_too():
    model, stock = (each.requires_grad_() for each in twins(family="gpt_oss"))
    for each in (model, stock):
        each(*routed()).square().sum().backward()
    want = dict(stock.named_parameters())  # A call of PEFT's changes the order of the experts' parameters.
    assert is_fused(model) and all(error(p.grad, want[name].grad) < 1e-4 for name, p in model.named_parameters())


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_a_16_bit_base(autocast):
    model, stock = adapted_twins(Block().bfloat16(), lora())
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    x, index, weights = routed(64)
    inputs = x.bfloat16(), index, weights.bfloat16()
    with torch.autocast(x.device.type, torch.bfloat16, autocast):
        assert is_fused(model, inputs)
        assert_same_experts(model, stock, inputs, tolerance=0.03)


def test_changes_take_effect_at_once():
    model, stock = both = twins()
    on_both(both, lambda each: each.experts.set_scale("default", -2))
    assert_fused(*both)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_without_adapters(*both)
    on_both(both, lambda each: each.merge_adapter())
    assert_same_without_adapters(*both)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_without_adapters(*both)
        assert not model.experts.merged and not model.experts.base_layer.merged
    assert_fused(*both)
    on_both(both, lambda each: each.experts.merge())
    assert_fused(*both)
    on_both(both, lambda each: each.experts.unmerge())
    unloaded = model.merge_and_unload()
    assert_same_without_adapters(unloaded, stock)
    assert ops_in(lambda: line(unloaded, backend=WHOLE) and torch.no_grad()(unloaded)(*routed())) == {"experts"}


def test_switching_adapters():
    model, _ = both = twins()
    try:
        on_both(both, lambda each: each.add_adapter("other", lora(r=5)))
    except ValueError:
        pytest.skip("this PEFT allows only one adapter with target_parameters")
    on_both(both, lambda each: each.set_adapter("other"))
    assert_fused(*both)
    on_both(both, lambda each: each.base_model.set_adapter(["default", "other"]))
    assert_same_experts(*both)
    assert not is_fused(model) and line(model).endswith("PEFT builds W + BA, as down_proj has several active adapters")
    on_both(both, lambda each: each.base_model.delete_adapter("other"))
    assert_fused(*(each.base_model for each in both))


@pytest.mark.parametrize(
    "options",
    [
        {"rank_pattern": {"gate_up_proj": 257}},
        {"rank_pattern": {"down_proj": 257}},
        {"targets": [*BOTH, "down_proj_bias"]},
    ],
    ids=["inner rank", "outer rank", "bias"],
)
def test_other_adapters_are_left_to_peft(options):
    model, stock = twins(family="gpt_oss", **options)
    assert_same_experts(model, stock)
    assert not is_fused(model) and "PEFT builds W + BA, as " in line(model)


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["outer", "inner", "experts"])
@pytest.mark.parametrize("change", ["hook", "forward", "subclass"])
def test_a_module_that_was_changed_is_called(depth, change, monkeypatch):
    model, _ = both = twins()
    for each in both:
        module = each.experts.get_submodule(".".join(["base_layer"] * depth))
        if change == "hook":
            double(module)
            continue
        if change == "subclass":
            module.__class__ = type(type(module).__name__, (type(module),), {})
        negate(monkeypatch, module if change == "forward" else type(module))
    assert_same_experts(*both)
    # The outermost wrapper is still called, so what is put round its call costs nothing.
    assert is_fused(model) == (depth == 0 and change != "subclass")


def test_a_changed_or_unknown_peft_is_called(monkeypatch):
    model, stock = twins()
    negate(monkeypatch, ParamWrapper, "get_delta_weight")
    assert_same_experts(model, stock)
    assert line(model).endswith("has had its get_delta_weight replaced") and not is_fused(model)
    monkeypatch.undo()
    monkeypatch.setattr(peft, "__version__", "1.0.0")
    assert_same_experts(model, stock)
    assert line(model).endswith("comes from an unknown version of PEFT") and not is_fused(model)


def test_a_changed_gating_is_called():
    model, _ = both = twins(family="gpt_oss")
    on_both(both, lambda each: setattr(each.experts.get_base_layer(), "limit", 0.5))
    assert_same_experts(*both)
    assert not is_fused(model)


def test_mixed_batches_raise_as_in_stock():
    model, _ = twins()
    with pytest.raises(ValueError, match="mixed"):
        model.experts(*routed(), adapter_names=["default"] * 9)


@torch.no_grad()
def test_accelerates_hooks_are_called():
    accelerate = pytest.importorskip("accelerate")
    model, stock = adapted_twins(tiny("qwen3_moe"), lora())
    accelerate.dispatch_model(model, {"": ids().device}, force_hooks=True)
    assert error(logits(model), logits(stock)) < 1e-4 and not is_fused(model, [ids()])


def test_copies_are_fused_and_unpatch_leaves_no_trace():
    model, stock = twins()
    torch.save(model, saved := io.BytesIO())
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert_fused(each, stock)
    swiglu.unpatch(model)
    for module, original in zip(model.modules(), stock.modules(), strict=True):
        assert type(module) is type(original) and "swiglu" not in vars(module)
    assert torch.equal(model(*routed()), stock(*routed()))


def test_experts_that_were_loaded_adopt_wrappers_too():
    block = Block()
    swiglu.patch(block)
    wrappers.adopt_future_wrappers().remove()  # This is the state of a process that has patched nothing.
    wrappers.adopt_future_wrappers.cache_clear()
    assert is_fused(peft.get_peft_model(copy.deepcopy(block), lora()))


def test_other_wrappers_and_pefts_class_are_untouched():
    members = dict(vars(ParamWrapper))
    model, stock = twins()
    assert type(stock.experts) is type(stock.experts.base_layer) is ParamWrapper and vars(ParamWrapper) == members
    swiglu.unpatch(unloaded := model.unload())
    assert type(peft.get_peft_model(unloaded, lora()).experts) is ParamWrapper


def test_a_patch_that_fails_leaves_the_wrappers_as_they_were():
    model = peft.get_peft_model(Block(), lora())
    with (
        mock.patch("swiglu.patching.describe_experts", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        swiglu.patch(model)
    assert type(model.experts) is type(model.experts.base_layer) is ParamWrapper


def test_saved_adapters_are_stocks(tmp_path):
    base = Block()
    model, stock = adapted_twins(copy.deepcopy(base), lora())
    model.save_pretrained(tmp_path / "patched")
    stock.save_pretrained(tmp_path / "stock")
    files = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("patched", "stock")]
    assert files[0] == files[1]
    swiglu.patch(base)
    assert_fused(peft.PeftModel.from_pretrained(base, tmp_path / "stock", is_trainable=True), stock)


@pytest.mark.parametrize("hooked_in", ["forward", "replay"])
def test_a_replay_takes_the_route_of_the_forward_pass(hooked_in):
    gradients = []
    for each in twins():
        experts = each.experts.get_base_layer()
        hook = experts.register_forward_hook(lambda *args: None) if hooked_in == "forward" else None
        y = checkpoint(each, *routed(), use_reentrant=False)
        hook.remove() if hook else experts.register_forward_hook(lambda *args: None)
        gradients.append(torch.autograd.grad(y.square().sum(), [p for p in each.parameters() if p.requires_grad]))
    assert max(map(error, *gradients)) < 1e-4


@pytest.mark.parametrize("recompute", [False, True])
def test_it_compiles_whole_from_its_first_call(recompute):
    torch.compiler.reset()
    model, stock = adapted_twins(tiny("qwen3_moe", num_hidden_layers=1), lora(), recompute=recompute)
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_same_step(compiled, stock)
    assert "swiglu.lora" in graphs[0].print_readable(False)
