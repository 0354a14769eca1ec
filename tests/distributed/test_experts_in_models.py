"""Patched routed experts under each engine, against the stock model in one process."""

import copy
import tempfile
from importlib.util import find_spec

import pytest
import torch

import swiglu
from swiglu.patching.transaction import all_or_nothing

from .harness import S0, R, collectives, operators
from .ranks import WORLD, on_ranks
from .test_models import compare, ddp, either_order, fsdp, stock

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")

# This divides each expert's width among the ranks. It is the default plan in transformers 5.17.
BY_WIDTH = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


def fsdp_on_experts(model):
    return fsdp(model, lambda layer: [layer.mlp.experts])


def patch(model, **options):
    with collectives() as counts:
        report = swiglu.patch(model, backend="torch", **options)
    assert len(report.patched) == 2 and not counts
    assert all(text.endswith("fused whole") for text in report.patched.values())


@either_order
@pytest.mark.parametrize(("family", "shard"), [("qwen3_moe", ddp), ("gpt_oss", fsdp), ("qwen3_moe", fsdp_on_experts)])
@on_ranks
def test_torchs_engines(family, shard, patch_first):
    alone = stock(family)
    model = copy.deepcopy(alone)
    if patch_first:
        patch(model)
    model = shard(model)
    if not patch_first:
        patch(model)
    assert "experts_down" in compare(model, alone, S0)
    patch(model, recompute=True)
    assert "experts_down" in compare(model, alone, S0)
    swiglu.unpatch(model)
    assert not compare(model, alone, S0)


def load(alone, expert_parallel):
    from safetensors.torch import save_file
    from transformers.distributed import DistributedConfig

    options = {"ep_size": WORLD} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    config = DistributedConfig(tp_size=WORLD, **options if expert_parallel else {"tp_plan": BY_WIDTH})
    with tempfile.TemporaryDirectory() as folder:
        alone.config.save_pretrained(folder)
        save_file(alone.state_dict(), f"{folder}/model.safetensors")
        return type(alone).from_pretrained(folder, distributed_config=config)


@pytest.mark.parametrize(("family", "expert_parallel"), [("qwen3_moe", True), ("gpt_oss", True), ("qwen3_moe", False)])
@on_ranks
def test_transformers_expert_and_tensor_parallelism(family, expert_parallel):
    alone = stock(family)
    model = load(alone, expert_parallel)
    w = model.model.layers[0].mlp.experts.down_proj
    assert w.to_local().numel() * WORLD == w.numel() and (len(w.to_local()) < len(w)) == expert_parallel
    for recompute in (False, True):
        patch(model, recompute=recompute)
        assert "experts_down" in compare(model, alone, R)
    # Without gradients, transformers 5.27 exchanges no tokens, and marks the other ranks' experts as absent.
    with torch.no_grad(), operators() as names:
        model(torch.ones(1, 2, dtype=torch.long))
    assert names == {"experts"}
    swiglu.unpatch(model)
    assert not compare(model, alone, R)


@on_ranks
def test_a_failed_patch_leaves_the_parallel_wrappers_as_they_were():
    alone = stock("qwen3_moe")
    model = load(alone, expert_parallel=True)

    def patch_then_fail(transaction):
        swiglu.patching._patch(model, False, False, False, "torch", transaction)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        all_or_nothing(patch_then_fail)
    assert not compare(model, alone, R)
