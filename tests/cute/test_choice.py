"""When the cute backend is taken, and what it says when it cannot run."""

import sys
from types import SimpleNamespace

import pytest
import torch

import swiglu
from swiglu.kernels import backends

CUDA = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine, and returns the backends that `None` would take on it."""

    def defaults(capability=(9, 0), driver=13000, **versions):
        versions = {"nvidia-cutlass-dsl": "4.9.1", "apache-tvm-ffi": "0.1.16", "triton": "3.8.0"} | versions
        cuda = SimpleNamespace(driver=SimpleNamespace(cuDriverGetVersion=lambda: (0, driver)))
        monkeypatch.setitem(sys.modules, "cuda.bindings", cuda)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        usable = backends.Row(backends.BACKENDS["triton"].load, lambda device, dtype: None, lambda device: True)
        monkeypatch.setitem(backends.BACKENDS, "triton", usable)
        found = {name: [SimpleNamespace(version=version)] if version else [] for name, version in versions.items()}
        monkeypatch.setattr(backends.metadata, "distributions", lambda name: found[name])
        backends._cute_refusal.cache_clear()
        return backends.defaults(CUDA, torch.bfloat16)

    yield defaults
    backends._cute_refusal.cache_clear()


def test_it_comes_first_on_hopper_only(machine):
    assert machine() == ["cute", "triton", "torch"]
    assert machine(capability=(8, 0)) == machine(capability=(10, 0)) == ["triton", "torch"]


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"nvidia-cutlass-dsl": None}, "pip install 'nvidia-cutlass-dsl>=4.7.1'"),
        ({"nvidia-cutlass-dsl": "4.3.0.dev0"}, "4.7.1 or newer"),
        ({"apache-tvm-ffi": "0.1.0b15"}, "apache-tvm-ffi"),
        ({"driver": 12040}, "driver for CUDA 12.9"),
    ],
    ids=str,
)
def test_a_missing_or_old_part_is_named_and_leaves_the_default_working(machine, difference, words):
    assert machine(**difference) == ["triton", "torch"]
    assert words in backends.BACKENDS["cute"].refusal(CUDA, torch.bfloat16)


def test_cpu_tensors_are_refused():
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        swiglu.swiglu(torch.ones(2), torch.ones(2), backend="cute")
