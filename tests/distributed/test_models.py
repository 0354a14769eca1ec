"""transformers models, patched before or after they are sharded, against the stock model in one process."""

import copy
import tempfile
from importlib.util import find_spec

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import swiglu
from swiglu.distributed import MLPParallel

from .harness import S0, R, assert_close, collectives, operators, shard_of
from .ranks import WORLD, line, on_ranks

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
either_order = pytest.mark.parametrize("patch_first", [True, False])

ROUTED = {"num_experts_per_tok": 2, "head_dim": 8}
EXPERTS = {"gpt_oss": {"num_local_experts": 4}, "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16}}


def stock(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 4}
    experts = ROUTED | EXPERTS[family] if family in EXPERTS else {}
    tokens = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, num_hidden_layers=2, initializer_range=0.2, **sizes, **experts, **tokens)
    return AutoModelForCausalLM.from_config(config)


def ddp(model):
    return DistributedDataParallel(model)


def fsdp(model, units=lambda layer: [layer]):
    for layer in model.get_decoder().layers:
        for unit in units(layer):
            fully_shard(unit, mesh=line())
    return fully_shard(model, mesh=line())


def fsdp_on_mlps(model):
    return fsdp(model, lambda layer: [layer.mlp])


def fsdp_on_projections(model):
    return fsdp(model, lambda layer: [layer.mlp.up_proj, layer.mlp.down_proj])


def plan(model, **styles):
    return parallelize_module(model, line(), {f"model.layers.*.mlp.{name}": style for name, style in styles.items()})


def mlp_parallel(model):
    return parallelize_module(model, line(), {"model.layers.*.mlp": MLPParallel()})


def columns_and_rows(model):
    return plan(model, gate_proj=ColwiseParallel(), up_proj=ColwiseParallel(), down_proj=RowwiseParallel())


def packed_columns(model):
    return plan(model, gate_up_proj=ColwiseParallel(use_local_output=False), down_proj=RowwiseParallel())


def compare(model, alone, batch, length=4):
    """Logits and gradients. Returns the operators that ran."""
    ids, dy = torch.randint(1, 32, (4, length)), torch.randn(4, length, 32)
    with operators() as names:
        got = model(shard_of(ids, line(), [batch])).logits
    got.backward(shard_of(dy, line(), [batch]) * (1 if batch == R else WORLD))
    want = alone(ids).logits
    want.backward(dy)
    assert_close(got, shard_of(want, line(), [batch]), 2e-4)
    for p, q in zip(model.parameters(), alone.parameters(), strict=True):
        if q.requires_grad:
            assert_close(p.grad, q.grad, 2e-4)
    model.zero_grad()
    alone.zero_grad()
    with torch.no_grad():
        assert_close(model(ids).logits, want, 2e-4)
    return names


@either_order
@pytest.mark.parametrize(
    ("family", "shard", "batch", "operator"),
    [
        ("llama", ddp, S0, "down"),
        ("llama", fsdp, S0, "down"),
        ("phi3", fsdp_on_mlps, S0, "down"),
        ("llama", fsdp_on_projections, S0, "swiglu"),
        ("llama", mlp_parallel, R, "down"),
        ("llama", columns_and_rows, R, "swiglu"),
        ("phi3", packed_columns, R, "swiglu"),
    ],
)
@on_ranks
def test_torchs_engines(family, shard, batch, operator, patch_first):
    alone = stock(family)
    model = copy.deepcopy(alone)
    model = model if patch_first else shard(model)
    with collectives() as counts:
        assert len(swiglu.patch(model, backend="triton" if patch_first else "torch").patched) == 2
    assert not counts
    model = shard(model) if patch_first else model
    assert operator in compare(model, alone, batch)
    swiglu.unpatch(model)
    assert not compare(model, alone, batch)


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("recompute", [False, True])
@on_ranks
def test_transformers_own_plan(family, recompute):
    from safetensors.torch import save_file
    from transformers.distributed import DistributedConfig

    alone = stock(family)
    with tempfile.TemporaryDirectory() as folder:
        alone.config.save_pretrained(folder)
        save_file(alone.state_dict(), f"{folder}/model.safetensors")
        model = type(alone).from_pretrained(folder, distributed_config=DistributedConfig(tp_size=WORLD))
    assert model.model.layers[0].mlp.down_proj.weight.to_local().shape == (32, 24 // WORLD)
    assert len(swiglu.patch(model, recompute=recompute).patched) == 2
    assert "swiglu" in compare(model, alone, R)


@on_ranks
def test_a_plan_that_parts_gates_from_ups_is_refused():
    model = plan(stock("phi3"), gate_up_proj=ColwiseParallel(), down_proj=RowwiseParallel())
    swiglu.patch(model)
    with pytest.raises(ValueError, match="parts gates from their ups"):
        model(torch.ones(1, 2, dtype=torch.long))


@pytest.mark.parametrize("shard", [fsdp, mlp_parallel, columns_and_rows])
@on_ranks
def test_sharded_weights_stay_out_of_fp8(shard):
    alone = stock("llama")
    model = shard(copy.deepcopy(alone))
    assert all("not in FP8" in text for text in swiglu.patch(model, fp8=True).patched.values())
    assert compare(model, alone, S0 if shard is fsdp else R)
