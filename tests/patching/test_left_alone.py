"""MLPs that have Llama's names and compute something else."""

import subprocess
import sys
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import swiglu

from .harness import DEVICE, MLPS, assert_same_step, ops, tiny, transformers, twins

LlamaMLP = transformers.models.llama.modeling_llama.LlamaMLP


def gated(m, x):
    return m.act_fn(m.gate_proj(x)) * m.up_proj(x)


def records(m, x):
    m.last = gated(m, x)
    return m.down_proj(m.last)


def sliced(m, x):
    """As remote code that was copied from an older Llama does."""
    if m.config.pretraining_tp > 1:
        gate = torch.cat([F.linear(x, w) for w in m.gate_proj.weight.chunk(m.config.pretraining_tp)], -1)
        return m.down_proj(m.act_fn(gate) * m.up_proj(x))
    return m.down_proj(gated(m, x))


LOOK_ALIKES = {
    "scaled": lambda m, x: LlamaMLP.forward(m, x) * 1.001,
    "clamped far out": lambda m, x: m.down_proj(gated(m, x).clamp(max=1e4)),
    "only in training": lambda m, x: m.down_proj(m.act_fn(gated(m, x)) if m.training else gated(m, x)),
    "only in float16": lambda m, x: LlamaMLP.forward(m, x.clamp(-9, 9) if x.dtype == torch.float16 else x),
    "only when long": lambda m, x: LlamaMLP.forward(m, x[:, :4096] if x.shape[1] > 4096 else x),
    "stops a gradient": lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x.detach())),
    "needs a mask": lambda m, x, mask: LlamaMLP.forward(m, x),
    "returns a pair": lambda m, x: (LlamaMLP.forward(m, x), None),
    "records": records,
    "keeps a log": lambda m, x: m.log.append(x) or LlamaMLP.forward(m, x),
    "calls a probe": lambda m, x: (m.probe(x), LlamaMLP.forward(m, x))[1],
}


def with_forward(forward, **options):
    model = tiny(**options).eval()
    model.model.layers[0].mlp.__class__ = type("RemoteMLP", (LlamaMLP,), {"forward": forward})
    return model


@pytest.mark.parametrize("forward", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_is_left_untouched(forward):
    model = with_forward(forward)
    mlp = model.model.layers[0].mlp
    mlp.log, mlp.probe = [], nn.Identity()
    before = type(mlp), dict(vars(mlp))
    report = swiglu.patch(model)
    assert (list(report.left), list(report.patched)) == (MLPS[:1], MLPS[1:])
    assert (type(mlp), vars(mlp)) == before and not mlp.log


def test_other_code_for_the_same_function_is_patched():
    model = with_forward(lambda m, hidden: m.down_proj(m.up_proj(hidden) * m.act_fn(m.gate_proj(hidden))))
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 32, device=DEVICE)
    want = mlp(x)
    assert not swiglu.patch(model).left
    torch.testing.assert_close(mlp(hidden=x), want, atol=1e-4, rtol=1e-4)


def test_the_other_packed_order_is_read_as_such():
    def forward(m, x):
        up, gate = m.gate_up_proj(x).chunk(2, dim=-1)
        return m.down_proj(up * m.activation_fn(gate))

    model, stock = twins("phi3")
    for mlp in (model.model.layers[0].mlp, stock.model.layers[0].mlp):
        mlp.__class__ = type("UpFirst", (type(mlp),), {"forward": forward})
    assert "packed as up_gate" in swiglu.patch(model).patched[MLPS[0]]
    assert_same_step(model, stock)


@pytest.mark.parametrize(("pretraining_tp", "left"), [(1, []), (2, MLPS[:1])])
def test_pretraining_tp_matters_only_to_code_that_reads_it(pretraining_tp, left):
    assert list(swiglu.patch(with_forward(sliced, pretraining_tp=pretraining_tp)).left) == left


@pytest.mark.parametrize("hidden_act", ["gelu_10", "quick_gelu", "relu2", "relu6", "prelu", "mish"])
def test_an_activation_with_no_kernel_is_left_with_a_warning(hidden_act):
    with pytest.warns(UserWarning, match="its act_fn, a .* is none of"):
        assert list(swiglu.patch(tiny(hidden_act=hidden_act)).left) == MLPS


def test_a_norm_between_the_products_is_named():
    with pytest.warns(UserWarning, match=r"it computes down_proj\(ffn_sub_norm\("):
        swiglu.patch(tiny("bitnet", hidden_act="silu"))


def test_a_forward_set_on_the_instance_is_kept_before_and_after():
    model, stock = twins()

    def double(layer):
        for each in (model, stock):
            mlp = each.model.layers[layer].mlp
            mlp.forward = MethodType(lambda m, x: 2 * LlamaMLP.forward(m, x), mlp)

    double(0)
    assert "replaced" in swiglu.patch(model).left[MLPS[0]]
    double(1)
    assert_same_step(model, stock)
    swiglu.unpatch(model)
    assert_same_step(model, stock)


def test_ligers_mlps_are_left():
    liger = pytest.importorskip("liger_kernel.transformers.monkey_patch")
    model = tiny()
    liger._patch_swiglu_module(model.model.layers[0].mlp, liger.LigerSwiGLUMLP)
    model.model.layers[1].mlp = liger.LigerSwiGLUMLP(model.config)
    with pytest.warns(UserWarning, match="changed nothing"):
        assert list(swiglu.patch(model).left) == MLPS


def test_an_activation_from_the_kernel_hub_is_no_obstacle():
    model = tiny()
    act_fn = model.model.layers[0].mlp.act_fn
    act_fn.kernel_layer_name, act_fn.forward = "SiLU", MethodType(lambda self, x: F.silu(x), act_fn)
    assert list(swiglu.patch(model).left) == MLPS[:1]
    model._use_kernels = True
    assert not swiglu.patch(model).left
    assert "down" in ops(model.model.layers[0].mlp, lambda mlp: mlp(torch.ones(32, device=DEVICE)))


def test_the_report_groups_like_modules():
    model = tiny(num_hidden_layers=4)
    model.model.layers[1].mlp = swiglu.nn.GatedMLP(32, 48)
    assert str(swiglu.patch(model)).splitlines() == [
        "Patched 3 of 4 gated MLPs.",
        "  patched 3 × model.layers.*.mlp: LlamaMLP; silu, fused whole",
        "  left model.layers.1.mlp: GatedMLP; it is fused already, and has options of its own",
    ]


def test_bad_arguments_change_nothing():
    model = tiny()
    with pytest.raises(ValueError, match="unknown backend"):
        swiglu.patch(model, backend="cuda")
    with pytest.raises(ValueError, match="choose one"):
        swiglu.patch(model, fp8=True, recompute=True)
    for option in ("fp8", "recompute"):
        with pytest.raises(TypeError, match=f"{option} must be True or False"):
            swiglu.patch(model, **{option: "false"})
    with pytest.raises(TypeError, match="in place and returns a report"):
        swiglu.patch(tiny())(None)
    with pytest.raises(TypeError, match="is a str"):
        swiglu.patch("meta-llama/Llama-3.1-8B")
    assert not ops(model)
    with pytest.warns(UserWarning, match="Found no gated MLP. It looked for"):
        swiglu.patch(nn.Linear(2, 2))


def test_the_library_does_not_import_transformers():
    subprocess.run([sys.executable, "-c", "import swiglu, sys; assert 'transformers' not in sys.modules"], check=True)


def test_the_reason_for_a_scaled_mlp_is_the_one_that_chapter_13_shows():
    report = swiglu.patch(with_forward(lambda m, x: 0.9 * LlamaMLP.forward(m, x)))
    reason = "its forward is more than down_proj(act_fn(gate) · up), or is another library's kernel"
    assert report.left == {MLPS[0]: f"RemoteMLP; {reason}"}
