"""Every language model in transformers, built on the meta device from its default configuration, and patched.

Run this with `-s` for the counts in docs/models.md.
"""

import copy
import warnings

import pytest
import torch
from torch import nn

import swiglu

from .harness import transformers
from .small import DEVICE, assert_same_results, ops_in

pytestmark = pytest.mark.xdist_group("architectures")

AUTO = transformers.models.auto.modeling_auto
CAUSAL = AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
T5_LIKE = ("t5", "mt5", "umt5", "longt5", "t5gemma")
OTHERS = {name: AUTO.MODEL_MAPPING_NAMES[name] for name in (*T5_LIKE, "modernbert", "moonshine", "dinov2", "step3p7")}
OTHERS["minimax_m3_vl"] = AUTO.MODEL_MAPPING_NAMES["minimax_m3_vl"]

# These defaults are incomplete, or have no gate.
OPTIONS = {
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"feed_forward_proj": "gated-gelu"} for name in ("t5", "longt5")},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "dinov2": {"use_swiglu_ffn": True},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["full_attention"] * 32},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True},
}
# These need a library that is not installed, or more of a configuration than is worth writing.
MAY_NOT_BUILD = {
    "cohere_compass_text",
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "musicgen",
    "musicgen_melody",
    "qwen4_exp",
    "qwen4_exp_text",
}
# docs/models.md says why each is left.
LEFT = {"BeamMLP", "BitNetMLP", "DoryMLP", "FalconH1MLP", "Gemma3nTextMLP", "Phi4MultimodalAudioMLP", "Zamba2MLP"}


def build(name, class_name):
    cls = getattr(transformers, class_name)
    config = transformers.AutoConfig.for_model(name, **OPTIONS.get(name, {}))
    with torch.device("meta"):
        return cls(config if isinstance(config, cls.config_class) else config.get_text_config())


def small_copy(mlp):
    """An unpatched copy of a patched MLP, with narrow layers and random weights that reach its clamps."""
    gate, up, down = mlp.swiglu.projections
    stock = copy.deepcopy(mlp)
    swiglu.unpatch(stock)
    first = {gate: (32, 48), up: (32, 48)} if up else {gate: (32, 96)}
    for name, widths in (first | {down: (48, 32)}).items():
        layer = nn.Linear(*widths, bias=getattr(getattr(mlp, name), "bias", None) is not None, device=DEVICE)
        nn.init.normal_(layer.weight)
        setattr(stock, name, layer)
    return stock


@pytest.fixture(scope="module")
def walk():
    """Each architecture's report, one small MLP for each line of each report, and the errors of those not built."""
    torch.manual_seed(0)
    reports, mlps, errors = {}, {}, {}
    for name, class_name in (OTHERS | CAUSAL).items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                model = build(name, class_name)
            except Exception as problem:
                errors[name] = problem
                continue
            reports[name] = report = swiglu.patch(model)
        examples = {text: path for path, text in report.patched.items() if path not in report.experts}
        mlps |= {(name, text): small_copy(model.get_submodule(path)) for text, path in examples.items()}
    return reports, mlps, errors


def dense_left(report):
    return {text.partition(";")[0] for name, text in report.left.items() if name not in report.experts}


def test_the_walk_builds_all_but_a_few(walk):
    unexpected = {name: problem for name, problem in walk[2].items() if name not in MAY_NOT_BUILD}
    assert len(unexpected) <= 2, unexpected  # A new release of transformers may bring an incomplete default.


def test_every_patched_mlp_reaches_the_kernels_and_matches_stock(walk):
    assert len(walk[1]) > 90
    for (name, text), stock in walk[1].items():
        mlp = copy.deepcopy(stock)
        assert list(swiglu.patch(mlp).patched) == [""], (name, text)
        for training in (False, True):
            assert_same_results(mlp.train(training), stock.train(training), note=f"{name}: {text}")
        assert "down" in ops_in(lambda mlp=mlp: mlp.eval()(torch.ones(1, 2, 32, device=DEVICE))), (name, text)


def test_how_many_are_patched(walk):
    gated = {name: report for name, report in walk[0].items() if name in CAUSAL and (report.patched or report.left)}
    dense = [name for name, report in gated.items() if (report.patched.keys() | report.left.keys()) - report.experts]
    all_dense = [name for name in dense if not dense_left(gated[name])]
    whole = [name for name, report in gated.items() if not report.left]
    left = set().union(*map(dense_left, gated.values()))
    print(f"\ntransformers {transformers.__version__}: {len(gated)} causal language models have a gated MLP.")
    print(f"{len(dense)} have dense ones, and {len(all_dense)} have all of those patched. {len(whole)} are whole.")
    print(f"Left: {sorted(left)}. Not built: {sorted(walk[2])}.")
    assert len(all_dense) >= 85 and len(whole) >= 54  # These are transformers 5.17's counts.
    assert len(left - LEFT) <= 2, left - LEFT  # A new release may bring a new kind.


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lfm2", "silu, fused whole"),
        ("granitemoehybrid", "silu, packed as gate_up, fused whole"),
        ("moshi", "silu, packed as gate_up, fused whole, but not in a call that passes layer_idx"),
        ("moonshine", "silu, packed as up_gate, fused whole"),
        ("modernbert", "gelu, packed as gate_up, fused whole while its dropout is off"),
        ("seed_oss", "silu, fused whole"),
        ("deepseek_v4", "silu with limit 10.0, fused whole"),
        ("minimax_m3_vl", "silu with alpha 1.702 and limit 7.0 and up_offset 1.0, packed as gate_up, fused whole"),
        *((name, "gelu_tanh, fused whole while its dropout is off") for name in T5_LIKE),
    ],
)
def test_what_is_read(walk, name, expected):
    report = walk[0][name]
    assert expected in {text.partition("; ")[2] for text in report.patched.values()} and not dense_left(report)


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "jetmoe", "dbrx", "llama4_text", "aria_text"])
def test_routed_experts_are_reported_under_any_names(walk, name):
    report = walk[0][name]
    assert report.experts and report.experts <= report.left.keys() and not dense_left(report)


@pytest.mark.parametrize("name", ["gpt2", "bert", "mamba", "rwkv", "phi", "nemotron"])
def test_a_model_without_a_gate_is_told_what_was_looked_for(walk, name):
    assert str(walk[0][name]).startswith("Found no gated MLP. It looked for")


def test_step_3_7_is_left_where_it_clamps_after_the_activation():
    model = build("step3p7", OTHERS["step3p7"])
    name, mlp = next((name, m) for name, m in model.named_modules() if type(m).__name__ == "Step3p7MLP")
    mlp.limit = 7.0
    assert swiglu.patch(model).left[name].endswith("which clamps after the activation")
