"""What the tests of bitsandbytes' 4-bit layers share. They run its real kernels, for the GPU or the CPU."""

import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from swiglu.bitsandbytes_internals import FEW_TOKENS
from swiglu.weights import ExpandedWeight

from .small import DEVICE

bnb = pytest.importorskip("bitsandbytes")

HIDDEN, WIDTH, TOKENS = 64, 192, FEW_TOKENS + 2


def quantised(module, names=None, device=DEVICE, **options):
    """Replaces the linear layers of these names, or all of them, as transformers does when it loads a model."""
    options = {"compute_dtype": torch.float32, "quant_type": "nf4", **options}
    for name, layer in list(module.named_children()):
        if isinstance(layer, torch.nn.Linear) and (names is None or name in names):
            packed = bnb.nn.Linear4bit(layer.in_features, layer.out_features, layer.bias is not None, **options)
            packed.weight.data, packed.bias = layer.weight.data.cpu(), layer.bias
            setattr(module, name, packed.to(device).requires_grad_(False))
    module.is_loaded_in_4bit = True  # PEFT chooses its class of layer by this.
    return module


@contextlib.contextmanager
def decodings():
    """A list that grows by one each time that bitsandbytes is asked to decode a weight, inside a GEMM or not."""
    calls = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if ExpandedWeight in types:
                return NotImplemented  # It is expanded with this mode still on.
            if op.namespace == "bitsandbytes" and "4bit" in op._opname:
                calls.append(op._opname)
            return op(*args, **kwargs or {})

    with Watch():
        yield calls


def track_expansions(monkeypatch):
    """Two lists: a weak reference to each expanded weight's memory, and how many were alive as each was made."""
    references, alive, expand = [], [], bnb.functional.dequantize_4bit

    def tracked(*args, **kwargs):
        weight = expand(*args, **kwargs)
        references.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(reference() is not None for reference in references))
        return weight

    monkeypatch.setattr(bnb.functional, "dequantize_4bit", tracked)
    return references, alive
