"""Adapted MLPs and experts in one form, each with a float64 oracle that shares no code with the package.

A case's tensors are a dict. A projection's name gives those of its weight and bias, `w_down` and `b_down`, and those of
its adapter's matrices, `A_down` and `B_down`.
"""

from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.nn.functional as F
from contract.harness import DEVICE, SILU, exact, frobenius, randn, unpack
from experts.harness import ON_GPU, OSS, QWEN, Layer, uneven

import swiglu
from swiglu import Activation, LoRA

# The fast kernels take the first sizes, and the second are quick to interpret.
TOKENS, HIDDEN, WIDTH = (150, 256, 192) if ON_GPU else (20, 32, 48)
SCALES = {"gate": 0.5, "up": -0.75, "gate_up": 0.6, "down": 1.25}
# A value that rounding takes across a clamp changes a gradient by far more than the bound, so 16-bit cases have none.
UNCLAMPED = Activation("silu", alpha=1.702, up_offset=1.0)


class Case:
    def matrices(self, shapes, dtype, experts=()):
        found = {}
        for (name, (out, inner)), rank in zip(shapes.items(), self.ranks, strict=True):
            if rank:
                found[f"A_{name}"] = randn(*experts, rank, inner, dtype=dtype, scale=max(inner, 1) ** -0.5)
                found[f"B_{name}"] = randn(*experts, out, rank, dtype=dtype, scale=rank**-0.5)
        return found

    @staticmethod
    def adapters(t, dropouts=None):
        names = [name for name in SCALES if f"A_{name}" in t]
        return {n: LoRA(t[f"A_{n}"], t[f"B_{n}"], SCALES[n], (dropouts or {}).get(n, 0.0)) for n in names}

    def on(self, backend="torch", **options):
        """The case as a function of its tensors. The default is for what does not depend on the kernels."""
        return lambda t: self(t, backend=backend, **options)


@dataclass(frozen=True)
class Dense(Case):
    ranks: tuple = (16, 3, 8)  # There is one for each projection, which is 0 if it has no adapter.
    layout: str | None = None
    activation: Activation = SILU
    bias: bool = False
    recompute: bool = False
    dropouts: dict = field(default_factory=dict)

    def inputs(self, leading=(TOKENS,), hidden=HIDDEN, width=WIDTH, dtype=torch.bfloat16, adapters=torch.float32):
        first = {"gate_up": (2 * width, hidden)} if self.layout else dict.fromkeys(("gate", "up"), (width, hidden))
        shapes, t = first | {"down": (hidden, width)}, {"x": randn(*leading, hidden, dtype=dtype)}
        for name, (out, inner) in shapes.items():
            t[f"w_{name}"] = randn(out, inner, dtype=dtype, scale=max(inner, 1) ** -0.5)
            t |= {f"b_{name}": randn(out, dtype=dtype)} if self.bias else {}
        return t | self.matrices(shapes, adapters)

    def __call__(self, t, **options):
        names = ("gate_up", "down") if self.layout else ("gate", "up", "down")
        arguments = t["x"], *[t[f"w_{name}"] for name in names], *[t.get(f"b_{name}") for name in names]
        options = {"lora": self.adapters(t, self.dropouts), "activation": self.activation, **options}
        if self.layout:
            return swiglu.mlp_packed(*arguments, layout=self.layout, recompute=self.recompute, **options)
        return swiglu.mlp(*arguments, recompute=self.recompute, **options)

    def exact(self, t, masks=None):
        """The oracle in float64, and in anything less what PEFT computes under autocast."""

        def linear(name, x):
            out = F.linear(x, t[f"w_{name}"], t.get(f"b_{name}"))
            if f"A_{name}" not in t:
                return out
            x = (x * masks[name]).to(x.dtype) if masks and name in masks else x
            return out + F.linear(F.linear(x, t[f"A_{name}"].to(x.dtype)), t[f"B_{name}"].to(x.dtype)) * SCALES[name]

        x = t["x"]
        h = unpack(linear("gate_up", x), self.layout) if self.layout else (linear("gate", x), linear("up", x))
        return linear("down", exact(*h, self.activation))


@dataclass(frozen=True)
class Routed(Case):
    ranks: tuple = (16, 5)
    layer: Layer = QWEN

    def inputs(
        self, leading=(TOKENS,), hidden=HIDDEN, width=WIDTH, dtype=torch.bfloat16, adapters=torch.float32, index=None
    ):
        """There are four experts. B lies as PEFT stores it, with the experts as its contiguous dimension."""
        index = uneven(torch.Size(leading).numel(), 2, 4).view(*leading, 2) if index is None else index
        names = "x", "weights", "w_gate_up", "w_down", "b_gate_up", "b_down"
        t = dict(zip(names, self.layer.inputs(index, 4, hidden, width, dtype), strict=False), index=index)
        matrices = self.matrices({"gate_up": (2 * width, hidden), "down": (hidden, width)}, adapters, (4,))
        return t | {k: m.permute(1, 2, 0).contiguous().permute(2, 0, 1) if "B" in k else m for k, m in matrices.items()}

    def __call__(self, t, **options):
        names = "x", "index", "weights", "w_gate_up", "w_down", "b_gate_up", "b_down"
        return self.layer(*[t.get(name) for name in names], **{"lora": self.adapters(t), **options})

    def exact(self, t):
        """It builds W + scale · B·A, as PEFT does."""
        weights = {name: t[f"w_{name}"] for name in ("gate_up", "down")}
        for name, (a, b, scale, _) in self.adapters(t).items():
            weights[name] = weights[name] + b.to(t["x"].dtype) @ a.to(t["x"].dtype) * scale
        biases = [t["b_gate_up"], t["b_down"]] if self.layer.bias else []
        return self.layer.exact(t["index"])(t["x"], t["weights"], *weights.values(), *biases)


LIKE_OSS = replace(OSS, activation=UNCLAMPED)
DENSE, ROUTED = Dense(), Routed()
# Between them, these take both sides of every option, so few kernels have to be compiled.
CASES = {
    "mlp": DENSE,
    "packed": Dense((40, 1), "interleaved", UNCLAMPED, bias=True),
    "experts": ROUTED,
    "gpt_oss": Routed((40, 1), LIKE_OSS),
    "recompute": Dense(recompute=True),
}


def cases(*names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


both, every_kernel = cases("mlp", "experts"), cases("mlp", "packed", "experts", "gpt_oss")
every_route = cases("mlp", "recompute", "experts")


def usual(t):
    """What a fine-tune needs gradients for."""
    return [name for name in t if name in ("x", "weights") or name[0] in "AB"]


def everything(t):
    return [name for name in t if name != "index"]


def leaves(t, trained=None):
    trained = usual(t) if trained is None else trained
    return {name: tensor.detach().requires_grad_(name in trained) for name, tensor in t.items()}


def cast(t, dtype):
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in t.items()}


def step(function, t, trained=None, dy=None):
    """The output and the gradients by name. Unless it is given, dy depends only on the output's shape."""
    t = leaves(t, trained)
    out, needed = function(t), {name: tensor for name, tensor in t.items() if tensor.requires_grad}
    if dy is None:
        dy = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().half().to(DEVICE)
    gradients = torch.autograd.grad(out, list(needed.values()), dy.to(out.dtype))
    return {"out": out.detach(), **dict(zip(needed, gradients, strict=True))}


def verify(case, t, backend="torch", *, trained=None, function=None, oracle=None, floor=1.0):
    """Hold the output and each gradient to the contract's error bound, and return them.

    On a few elements the ratio to eager's error is mostly chance, so `floor` units of rounding error are allowed
    whatever eager does.
    """
    oracle, dtype = oracle or case.exact, t["x"].dtype
    got = step(function or case.on(backend), t, trained)
    want, eager = step(oracle, cast(t, torch.float64), trained), step(oracle, t, trained)
    least = floor * torch.finfo(dtype).eps * (8 if dtype.itemsize > 2 else 1)
    errors = {name: (frobenius(got[name], want[name]), frobenius(eager[name], want[name])) for name in want}
    assert not {name: pair for name, pair in errors.items() if not pair[0] <= max(1.25 * pair[1], least)}
    assert {name: each.dtype for name, each in got.items()} == {name: each.dtype for name, each in eager.items()}
    return got


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
