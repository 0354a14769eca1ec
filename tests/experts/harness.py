"""Layers of experts to test with, and a float64 oracle that shares no code with the package."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from contract.harness import DEVICE, GPT_OSS, SILU, exact, frobenius, launches, randn, step, unpack

import swiglu
from swiglu import Activation
from swiglu.kernels import plans
from swiglu.kernels.backends import BACKENDS
from swiglu.ops.operator import Allocator

ON_GPU = DEVICE == "cuda"
HIDDEN, WIDTH = (256, 192) if ON_GPU else (32, 16)  # The fast kernels take the first pair, and the second is quick.
NAMES = ("x", "weights", "w", "w_down", "b", "b_down")  # These are the inputs that have gradients, in their order.
BACKEND_NAMES = [
    name for name in ("cute", "triton", "torch") if not BACKENDS[name].refusal(torch.device(DEVICE), torch.half)
]
backends = pytest.mark.parametrize("backend", BACKEND_NAMES)
FAST = None if ON_GPU else "torch"  # This is for what does not depend on the kernels.


@dataclass(frozen=True)
class Layer:
    layout: str = "gate_up"
    activation: Activation = SILU
    bias: bool = False
    transposed: bool = False
    float32_weights: bool = False

    def inputs(self, index, experts, hidden=HIDDEN, width=WIDTH, dtype=torch.bfloat16, out=None):
        """Random tensors for this routing, in the order of `NAMES`."""
        out = hidden if out is None else out

        def stack(rows, columns):
            shape = (experts, columns, rows) if self.transposed else (experts, rows, columns)
            w = randn(*shape, dtype=dtype, scale=max(columns, 1) ** -0.5)
            return w.mT if self.transposed else w

        weights = (torch.rand(index.shape, device=DEVICE) + 0.1).to(torch.float32 if self.float32_weights else dtype)
        biases = [randn(experts, 2 * width, dtype=dtype), randn(experts, out, dtype=dtype)] if self.bias else []
        x = randn(*index.shape[:-1], hidden, dtype=dtype)
        return [x, weights, stack(2 * width, hidden), stack(out, width), *biases]

    def __call__(self, x, index, *rest, function=swiglu.experts, **options):
        return function(x, index, *rest, layout=self.layout, activation=self.activation, **options)

    def on(self, index, backend=FAST):
        """The layer as a function of the inputs that have gradients."""
        return lambda x, *rest: self(x, index, *rest, backend=backend)

    def exact(self, index):
        """The same as a loop over the experts: the oracle in float64, and eager torch in anything less."""

        def function(x, weights, *parameters):
            tokens, k, chosen = x.flatten(0, -2), index.shape[-1], index.flatten()
            by_slot = x.new_zeros(len(chosen), parameters[1].shape[1])
            has_expert = (chosen >= 0) & (chosen < len(parameters[0]))
            for e, (w, w_down, *biases) in enumerate(zip(*[p.unbind() for p in parameters], strict=True)):
                (slots,), (b, b_down) = torch.where(chosen == e), biases or (None, None)
                y = exact(*unpack(F.linear(tokens[slots // max(k, 1)], w, b), self.layout), self.activation)
                by_slot.index_put_((slots,), F.linear(y, w_down, b_down))
            terms = by_slot * torch.where(has_expert, weights.flatten(), 0)[:, None]
            return terms.view(*index.shape, by_slot.shape[1]).sum(-2).to(x.dtype)

        return function


QWEN = Layer()
OSS = Layer("interleaved", GPT_OSS, bias=True, transposed=True, float32_weights=True)
# Between them, these two take both sides of every option, so few kernels have to be compiled.
layers = pytest.mark.parametrize("layer", [QWEN, OSS], ids=["plain", "gpt_oss"])


def uneven(tokens, k, experts):
    """Each token's k different experts, some of which are far more popular than others."""
    popularity = torch.randn(experts, device=DEVICE)
    return (popularity + torch.randn(tokens, experts, device=DEVICE)).topk(k).indices


def with_groups(sizes, k=1):
    """A shuffled routing that gives each expert this many rows. Absent slots fill up the last token."""
    index = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    index = F.pad(index, (0, -len(index) % k), value=-1)
    return index[torch.randperm(len(index))].view(-1, k).to(DEVICE)


def verify(layer, index, inputs, backend=FAST, *, function=None, dy=None, floor=1.0, gradients=True):
    """Hold the result without gradients, the result with them, and each gradient to the contract's error bound.

    Returns the last two. On a few elements the ratio to eager's error is mostly chance, so `floor` units of rounding
    error are allowed whatever eager does.
    """
    function, dtype = function or layer.on(index, backend), inputs[0].dtype
    eager, dy = step(layer.exact(index), inputs, dy)
    want, _ = step(layer.exact(index), [t.double() for t in inputs], dy)
    got = step(function, inputs, dy)[0] if gradients else []
    with torch.no_grad():
        results = [("out without gradients", function(*inputs), want[0], eager[0])]
    results += zip(("out", *NAMES), got, want, eager, strict=False)
    least = floor * torch.finfo(dtype).eps * (8 if dtype in (torch.float32, torch.float64) else 1)
    errors = {name: (frobenius(g, w), frobenius(e, w)) for name, g, w, e in results}
    assert not {name: pair for name, pair in errors.items() if not pair[0] <= max(1.25 * pair[1], least)}
    assert all((g.dtype, g.device) == (e.dtype, e.device) for _, g, _, e in results)
    return got


@contextlib.contextmanager
def kernels_started(adapted=False):
    """A list that gets "cute GroupedLinear", or the like, for each Triton or CuTe kernel, once the block has ended.

    With `adapted`, it gets only the GEMMs that add an adapter to a weight.
    """
    names = []
    with launches() as started:
        yield names
    for launcher, operands in started:
        kernel = type(operands).__name__
        if not adapted or (kernel.endswith(("GateUp", "Linear", "DownBackward")) and operands.u is not None):
            names.append(f"{type(launcher).__module__.split('.')[2]} {kernel}")


@contextlib.contextmanager
def decoding():
    """Fails unless the two decode kernels run inside it, and no other. A call could otherwise sort, unnoticed."""
    with kernels_started() as names:
        yield
    assert set(names) == {"triton DecodeExperts"}


@contextlib.contextmanager
def gemms_in(backend, but=(), adapted=False):
    """Fails unless this backend runs every grouped GEMM inside it. One that it refused would go to another."""
    with kernels_started(adapted) as names:
        yield
    ran = {name.split()[0] for name in names if "Grouped" in name and name.split()[1] not in but}
    assert ran == {backend} - {"torch"}, names


@contextlib.contextmanager
def poisoned(integers):
    """Every buffer that a plan allocates starts as NaN, or as this integer."""
    new = Allocator.new

    def new_poisoned(self, beside):
        return new(self, beside).fill_(torch.nan if self.dtype.is_floating_point else integers)

    plans.clear()  # Plans keep the method that they found.
    try:
        with mock.patch.object(Allocator, "new", new_poisoned):
            yield
    finally:
        plans.clear()
