"""What the public functions spare a plain call."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from contract.harness import assert_same, ops, step

from swiglu.ops import checks


@ops("mlp", "recompute", layouts=(None, "gate_up"))
@torch.no_grad()
def test_an_mlp_without_gradients_is_checked_once_for_each_signature(op):
    inputs = op.inputs((1,))
    first = op(*inputs)
    with mock.patch.object(checks, "tensor", side_effect=AssertionError("checked again")):
        assert_same([op(*inputs)], [first])
    for i, t in enumerate(inputs):  # what has passed lets nothing else through
        with pytest.raises(TypeError, match="float16"):
            op(*inputs[:i], t.half(), *inputs[i + 1 :])
        with pytest.raises(ValueError, match="has shape"):
            op(*inputs[:i], t[..., :1], *inputs[i + 1 :])
    with torch.enable_grad():
        assert all(gradient.any() for gradient in step(op, inputs)[0])


def test_dtensor_is_imported_only_for_dtensors_even_under_the_compiler():
    script = """
import sys, torch, swiglu
swiglu.nn.GatedMLP(4, 4)(torch.ones(4))
assert not {"torch.distributed.tensor", "swiglu.ops.sharding"} & set(sys.modules)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
x = torch.arange(4.0)
y = DTensor.from_local(x, init_device_mesh("cpu", (1,)))
y = torch.compile(swiglu.swiglu, backend="aot_eager", fullgraph=True)(y, y)
assert torch.equal(y.to_local(), swiglu.swiglu(x, x))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
