"""Errors against float64, beside those of PEFT's own layers under autocast."""

import pytest
import torch
from contract.harness import DEVICE, frobenius
from experts.harness import ON_GPU, backends
from torch import nn

from .harness import SCALES, Dense, Routed, cast, step

peft = pytest.importorskip("peft")

SIZES = ((512,), 256, 192) if ON_GPU else ((96,), 96, 80)  # Each ratio is taken over enough elements to be steady.


class Base(nn.Module):
    """The case with no adapter, whose weights lie where PEFT looks for them."""

    def __init__(self, case, t):
        super().__init__()
        self.case, self.experts = case, nn.Module()
        self.experts.forward = self.routed
        for name in SCALES:
            if (w := t.get(f"w_{name}")) is not None and w.ndim == 3:
                setattr(self.experts, name, nn.Parameter(w))
            elif w is not None:
                setattr(self, name, nn.Linear(*w.shape[::-1], bias=False))
                getattr(self, name).weight = nn.Parameter(w)
        self.stacks = lambda experts=self.experts: (experts.gate_up, experts.down)

    def routed(self, x, index, weights):
        return self.case.layer.exact(index)(x, weights, *self.stacks())

    def forward(self, t):
        if "index" in t:
            return self.experts(t["x"], t["index"], t["weights"])
        return self.down(nn.functional.silu(self.gate(t["x"])) * self.up(t["x"]))


def in_peft(case, t, dtype):
    """PEFT's model as a function of the case's tensors."""
    adapters, model = case.adapters(t), Base(case, t)
    routed, rank = "index" in t, case.ranks[0]
    targets = {"target_parameters": [f"experts.{name}" for name in adapters]} if routed else {}
    config = peft.LoraConfig(r=rank, target_modules=[] if routed else list(adapters), **targets)
    peft.inject_adapter_in_model(config, model)
    layers = {
        getattr(m, "parameter_name", path): (path, m) for path, m in model.named_modules() if hasattr(m, "lora_A")
    }

    def function(t):
        matrices = {}
        for name, (a, b, scale, _) in case.adapters(t).items():
            path, layer = layers[name]
            a, b = (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)) if routed else (a, b)
            assert (a.shape, b.shape) == (layer.lora_A.default.weight.shape, layer.lora_B.default.weight.shape)
            matrices |= {f"{path}.lora_A.default.weight": a, f"{path}.lora_B.default.weight": b}
            layer.scaling["default"] = scale
        with torch.autocast(DEVICE, dtype):
            return torch.func.functional_call(model, matrices, (t,))

    return function


def ratios(case, backend, dtype):
    t = case.inputs(*SIZES, dtype)
    ours, theirs = step(case.on(backend), t), step(in_peft(case, t, dtype), t)
    want = step(case.exact, cast(t, torch.float64))
    assert all(frobenius(theirs[name], want[name]) < 2 * torch.finfo(dtype).eps for name in want)
    return {name: frobenius(ours[name], want[name]) / frobenius(theirs[name], want[name]) for name in want}


@backends
@pytest.mark.parametrize("case", [Dense((16, 16, 16)), Routed((16, 16))], ids=["mlp", "experts"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_no_error_exceeds_pefts_by_a_quarter(backend, case, dtype):
    found = ratios(case, backend, dtype)
    print(f"the worst ratio is {max(found.values()):.2f}, for {max(found, key=found.get)}")
    assert max(found.values()) <= 1.25, found
