"""PEFT's LoRA under tensor parallelism, where its layers are called as modules."""

import copy
from importlib.util import find_spec

import pytest
import torch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from swiglu.distributed import MLPParallel
from swiglu.nn import GatedMLP

from .harness import assert_close, operators
from .ranks import line, on_ranks

pytestmark = pytest.mark.skipif(not find_spec("peft"), reason="needs peft")


@pytest.mark.parametrize("whole", [True, False], ids=["MLPParallel", "columns and rows"])
@on_ranks
def test_sharded_adapters_are_called(whole):
    import peft
    from torch.distributed.tensor import distribute_module

    alone = GatedMLP(12, 16)
    mlp = parallelize_module(copy.deepcopy(alone), line(), MLPParallel()) if whole else copy.deepcopy(alone)
    for each in (mlp, alone):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False), each)
    if whole:
        for part in (mlp.up_proj.lora_A, mlp.up_proj.lora_B):
            distribute_module(part, line())
    else:
        columns = {name: ColwiseParallel() for name in ("gate_proj", "up_proj.base_layer", "up_proj.lora_B.default")}
        parallelize_module(mlp, line(), columns | {"down_proj": RowwiseParallel()})
    x = torch.randn(4, 12)
    with operators() as names:
        got = mlp(x)
    assert_close(got, alone(x), 2e-5)
    assert names == {"swiglu"}
