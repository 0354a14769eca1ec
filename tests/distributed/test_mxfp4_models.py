"""A gpt-oss checkpoint in MXFP4 on several ranks, against transformers' expansion of it in one process."""

import tempfile
from pathlib import Path

import pytest
from patching.test_gpt_oss_checkpoint import adapted_twins, load, stacks, write_checkpoint

from swiglu.weights import PrequantizedWeight

from .harness import S0
from .ranks import WORLD, on_ranks
from .test_models import compare, ddp, fsdp


@on_ranks
def test_ddp_trains_adapters_and_fsdp_is_refused():
    """DDP's first broadcast writes to every weight, with the values that it has."""
    with tempfile.TemporaryDirectory() as folder:
        model, alone = adapted_twins(write_checkpoint(Path(folder), vocab_size=32))
    assert "lora_pack" in compare(ddp(model), alone, S0)
    assert {type(stack) for stack in stacks(model)} == {PrequantizedWeight}
    with pytest.raises(NotImplementedError, match="non-contiguous"):
        fsdp(model)


@on_ranks
def test_expert_parallelism_is_refused():
    from transformers.distributed import DistributedConfig

    options = {"ep_size": WORLD} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    with tempfile.TemporaryDirectory() as folder, pytest.raises(ValueError, match="cannot be sharded"):
        load(write_checkpoint(Path(folder)), distributed_config=DistributedConfig(tp_size=WORLD, **options))
