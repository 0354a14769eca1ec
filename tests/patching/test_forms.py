"""MLPs with other names, clamps, dropouts and casts, under every option, and while their settings change."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import swiglu
from swiglu.weights import FP8Weight

from .forms import FORMS, Casting, Clamped, Dropping, Numbered, patched_and_stock, with_forward
from .small import DEVICE, assert_same_results, error, ops_in, run, tokens

each_form = pytest.mark.parametrize("cls", FORMS)
each_mode = pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])


def fused(mlp, *args):
    with torch.no_grad():
        return ops_in(lambda: mlp(*args or (tokens(),)))


def saved_and_loaded(mlp):
    torch.save(mlp, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_form
@each_mode
@pytest.mark.parametrize("recompute", [False, True])
def test_results_and_how_much_is_fused(cls, training, recompute):
    mlp, stock = patched_and_stock(cls().train(not training), recompute=recompute)
    assert_same_results(mlp.train(training), stock.train(training))
    whole = "mlp_recompute" if recompute else "mlp"
    assert fused(mlp) == {"gate_up" if training and cls in (Casting, Dropping) else whole}


@each_form
def test_recompute_saves_nothing_of_the_intermediate_width(cls):
    mlp, _ = patched_and_stock(cls(), recompute=True)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        mlp(tokens())
    assert (5, 32) in shapes and not {(5, 48), (5, 96)} & set(shapes)


@each_form
def test_fp8_and_unpatch(cls):
    mlp, stock = patched_and_stock(cls().eval(), fp8=True)
    assert {type(layer.weight) for layer in mlp.children() if isinstance(layer, nn.Linear)} == {FP8Weight}
    assert 1e-3 < error(run(mlp), run(stock)) < 0.1
    assert torch.equal(run(saved_and_loaded(mlp)), run(mlp))
    results = []
    for each in (mlp, stock):
        torch.manual_seed(0)
        results.append(run(each.train()))
    assert error(*results) < 0.1
    swiglu.unpatch(mlp)
    assert type(mlp) is cls and vars(mlp).keys() == vars(stock).keys()
    assert torch.equal(run(mlp.eval()), run(stock.eval()))


@each_form
@each_mode
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_patched(cls, training, duplicate):
    mlp, stock = patched_and_stock(cls().train(training))
    assert_same_results(duplicate(mlp), stock)
    assert fused(duplicate(mlp)) == fused(mlp) != set()


@each_form
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"fp8": True}], ids=["plain", "recompute", "fp8"])
def test_compiled_whole_in_both_modes(cls, options):
    torch.compiler.reset()
    mlp, stock = patched_and_stock(cls().eval(), **options)
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    if "fp8" in options:
        assert error(run(compiled), run(mlp)) < 1e-5
        return
    # Otherwise, a compiled checkpoint on a GPU draws its dropout masks from generators of its own.
    with torch._inductor.config.patch(fallback_random=True):
        for training in (False, True):
            assert_same_results(compiled.train(training), stock.train(training))


@each_form
@each_mode
@pytest.mark.parametrize("index", [0, 1], ids=["gate or up", "down"])
def test_lora_added_after_patching(cls, training, index):
    peft = pytest.importorskip("peft")
    mlp, stock = patched_and_stock(cls())
    config = peft.LoraConfig(r=2, target_modules=[list(dict(mlp.named_children()))[index]], init_lora_weights=False)
    for each in (mlp, stock):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(config, each).train(training)
    assert_same_results(mlp, stock)
    line = swiglu.patch(mlp).patched[""]
    assert "fused whole with the adapters of" in line
    if training and "while its dropout is off" in line:
        assert fused(mlp) == {("swiglu", "gate_up")[index]}
    else:
        assert "lora_pack" in fused(mlp)


@pytest.mark.parametrize(("name", "value"), [("limit", 0.25), ("alpha", 0.5), ("limit", torch.tensor(0.5))])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_constant_that_changes_is_followed(name, value, compiled):
    torch.compiler.reset()
    mlp, stock = patched_and_stock(Clamped())
    call = torch.compile(mlp, fullgraph=True, backend="eager") if compiled else mlp
    before = getattr(mlp, name)
    for now in (before, value.to(DEVICE) if torch.is_tensor(value) else value, before):
        for each in (mlp, stock):
            setattr(each, name, now)
        assert_same_results(call, stock)
        assert_same_results(copy.deepcopy(mlp), stock)
        assert fused(mlp) == ({"mlp"} if now is before else set())


BRANCHES = {
    "in a configuration": (lambda m: m.config.double, lambda m: setattr(m.config, "double", True)),
    "that was None": (lambda m: m.norm is not None, lambda m: setattr(m, "norm", nn.Tanh())),
    "that was absent": (lambda m: hasattr(m, "extra"), lambda m: setattr(m, "extra", 1)),
    "of a layer": (lambda m: m.w1.in_features == 0, lambda m: setattr(m.w1, "in_features", 0)),
    "a layer's class": (
        lambda m: not isinstance(m.w2, nn.Linear),
        lambda m: setattr(m, "w2", nn.Sequential(m.w2)),
    ),
}


@pytest.mark.parametrize(("condition", "change"), BRANCHES.values(), ids=BRANCHES)
def test_a_setting_that_forward_branches_on_is_followed(condition, change):
    def forward(m, x):
        return 2 * Numbered.forward(m, x) if condition(m) else Numbered.forward(m, x)

    mlp, stock = patched_and_stock(with_forward(forward, config=SimpleNamespace(double=False), norm=None))
    assert fused(mlp) == {"mlp"}
    change(mlp), change(stock)
    assert condition(stock)
    assert_same_results(mlp, stock)


DROPOUT_CHANGES = {
    "p is zero": (lambda m: setattr(m.train().dropout, "p", 0.0), "mlp"),
    "p is larger": (lambda m: setattr(m.train().dropout, "p", 0.75), "gate_up"),
    "only it trains": (lambda m: m.dropout.train(), "gate_up"),
    "only it does not": (lambda m: m.train().dropout.eval(), "mlp"),
    "hooked": (lambda m: m.dropout.register_forward_hook(lambda *args: -args[2]), "gate_up"),
    "another forward": (lambda m: setattr(m.dropout, "forward", torch.tanh), "gate_up"),
    "replaced": (lambda m: setattr(m, "dropout", nn.Tanh()), "gate_up"),
    "removed": (lambda m: setattr(m, "dropout", nn.Identity()), "mlp"),
}


@pytest.mark.parametrize(("change", "op"), DROPOUT_CHANGES.values(), ids=DROPOUT_CHANGES)
def test_a_dropout_is_skipped_only_while_it_is_off(change, op):
    mlp, stock = patched_and_stock(Casting().eval())
    change(mlp), change(stock)
    assert_same_results(mlp, stock)
    assert fused(mlp) == {op}


def test_dropout_that_is_switched_on_for_the_whole_class(monkeypatch):
    mlp, stock = patched_and_stock(Casting().eval())
    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, backend="eager")
    assert_same_results(compiled, stock)
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, x: F.dropout(x, self.p))
    assert_same_results(mlp, stock)
    assert_same_results(compiled, stock)


def test_a_functional_dropout_that_was_off_and_is_switched_on():
    stock = Dropping()
    stock.p = 0.0
    mlp, stock = patched_and_stock(stock)
    assert fused(mlp) == {"mlp"}
    mlp.p = stock.p = 0.5
    assert_same_results(mlp, stock)


def test_a_checkpoint_replays_the_route_of_the_forward_pass():
    gradients = []
    for each in patched_and_stock(Casting().eval()):
        with each.dropout.register_forward_hook(lambda *args: None):
            y = checkpoint(each, tokens(), use_reentrant=False)
        gradients.append(torch.autograd.grad(y.square().sum(), list(each.parameters())))
    assert max(map(error, *gradients)) < 1e-5


@pytest.mark.parametrize("recompute", [False, True])
def test_a_down_projection_in_another_dtype_gets_its_cast(recompute):
    mlp, stock = patched_and_stock(Casting().eval().half(), recompute=recompute)
    for each in (mlp, stock):
        each.w2.float().bias.data.fill_(1e6)  # The output would overflow float16.
    assert_same_results(mlp, stock, tokens(torch.float16), tolerance=5e-3)
    assert fused(mlp, tokens(torch.float16)) == {"gate_up"}
    assert "not in FP8, as it casts to the dtype of w2" in swiglu.patch(mlp, fp8=True).patched[""]


def test_a_cast_under_autocast():
    mlp, stock = patched_and_stock(Casting().eval())
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_results(mlp, stock, tolerance=0.03)


def test_with_an_integer_weight_the_module_decides_on_the_cast():
    mlp, stock = patched_and_stock(Casting().eval())
    for each in (mlp, stock):
        each.w2.weight = nn.Parameter((100 * each.w2.weight.detach()).to(torch.int8), requires_grad=False)
        each.w2.forward = lambda h, layer=each.w2: F.linear(h, layer.weight / 100, layer.bias)
    assert_same_results(mlp, stock)


def test_a_call_with_an_optional_argument_runs_the_original():
    mlp, stock = patched_and_stock(
        with_forward(lambda m, x, mask=None: Numbered.forward(m, x if mask is None else x * mask))
    )
    assert fused(mlp) == {"mlp"}
    x = tokens()
    assert torch.equal(mlp(x, x > 0), stock(x, x > 0)) and torch.equal(mlp(x, mask=x > 0), stock(x, mask=x > 0))


def test_code_that_looks_at_a_shape_is_fused_only_for_the_rank_that_was_read():
    mlp, stock = patched_and_stock(with_forward(lambda m, x: Numbered.forward(m, x if len(x.shape) == 3 else -x)))
    assert fused(mlp, tokens()[None]) == {"mlp"}
    assert_same_results(mlp, stock, tokens())
