"""The torch API on XLA tensors, lowered for each kind of TPU from a CPU host. It needs torch_xla's environment."""

import os
import re
import types

import jax
import pytest
import torch
from contract.harness import Op, ops, step

torch_xla = pytest.importorskip("torch_xla")
os.environ.update(PJRT_DEVICE="CPU")


@pytest.fixture
def attach(monkeypatch):
    """Returns a function that makes this host look as if a TPU of the given kind were attached."""
    from torch_xla.core import xla_builder

    def attach(kind):
        jax.clear_caches()  # A real host never changes its chip, so neither cache has the chip in its key.
        monkeypatch.setattr(xla_builder, "_JAX_TO_XLA_COMPUTATION_CACHE", {})
        monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(device_kind=kind)])

    lower = jax.stages.Traced.lower
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda self, **_: lower(self, lowering_platforms=("tpu",)))
    monkeypatch.setattr(torch_xla.runtime, "device_type", lambda: "TPU")
    yield attach
    jax.clear_caches()


def graph(op, dtype, backend):
    """Returns the HLO of one forward and backward."""
    inputs = [t.to("xla") for t in op.inputs((16,), 128, 128, dtype)]
    results, _ = step(lambda *args: op(*args, backend=backend), inputs)
    return torch_xla._XLAC._get_xla_tensors_hlo(results)


@pytest.mark.parametrize(("kind", "mebibytes"), [("TPU v3", 15), ("TPU v4", 15), ("TPU v5 lite", 32)])
@ops("swiglu", "gate_up", layouts=(None, "gate_up"))
def test_the_vmem_limit_follows_the_attached_chip(op, kind, mebibytes, attach):
    attach(kind)
    limits = re.findall(r'scoped_memory_configs[^]]*"size": ?"?(\d+)', graph(op, torch.float32, "pallas"))
    assert limits == [str(mebibytes * 2**20)] * 2


def test_a_v3_refuses_the_bfloat16_gemm_and_the_default_backend_runs(attach):
    attach("TPU v3")
    with pytest.raises(RuntimeError, match="no bfloat16 matmul on TPU v3"):
        graph(Op("gate_up", None), torch.bfloat16, "pallas")
    assert "tpu_custom_call" not in graph(Op("gate_up", None), torch.bfloat16, None)
