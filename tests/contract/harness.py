"""Every public op in one form, with a float64 oracle that shares no code with the package."""

import contextlib
import itertools
import math
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import swiglu
from swiglu import Activation
from swiglu.kernels import plans
from swiglu.kernels.backends import BACKENDS
from swiglu.kernels.launcher import Launcher
from swiglu.ops import mlp_joined

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LAYOUTS = (None, "gate_up", "up_gate", "interleaved")
SILU, GPT_OSS = Activation(), Activation("silu", 1.702, 7.0, 1.0)
ACTIVATIONS = {
    "silu": SILU,
    "gpt_oss": GPT_OSS,
    "gelu_tanh": Activation("gelu_tanh"),
    "gelu": Activation("gelu"),
    "relu": Activation("relu"),
    "clamped_gelu": Activation("gelu", limit=1.5, up_offset=-0.25),
}


def exact(gate, up, a):
    """The definition, in the tensors' own dtype: the oracle in float64, and eager torch in anything less."""
    if a.limit is not None:
        gate = torch.where(gate > a.limit, a.limit, gate)
        up = torch.where(up.abs() > a.limit, a.limit * up.detach().sign(), up)
    if a.name == "silu":
        value = F.silu(gate) if a.alpha == 1 else gate * torch.sigmoid(a.alpha * gate)
    elif a.name == "relu":
        value = F.relu(gate)
    else:
        value = F.gelu(gate, approximate="tanh" if a.name == "gelu_tanh" else "none")
    return value * (up + a.up_offset)


def unpack(x, layout):
    n = x.shape[-1] // 2
    first, second = (x[..., 0::2], x[..., 1::2]) if layout == "interleaved" else (x[..., :n], x[..., n:])
    return (second, first) if layout == "up_gate" else (first, second)


def pack(gate, up, layout):
    if layout is None:
        return [gate, up]
    x = gate.new_empty(*gate.shape[:-1], 2 * gate.shape[-1])
    for view, values in zip(unpack(x, layout), (gate, up), strict=True):
        view.copy_(values)
    return [x]


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


@dataclass(frozen=True)
class Op:
    kind: str  # swiglu, gate_up, mlp or recompute
    layout: str | None

    def __str__(self):
        return f"{self.kind}-{self.layout or 'separate'}"

    def inputs(self, leading=(5,), width=48, hidden=32, dtype=torch.bfloat16, bias=True):
        """Random arguments, in the order that the public function takes them."""
        parts, packed = (1, 2 * width) if self.layout else (2, width)
        if self.kind == "swiglu":
            return [randn(*leading, packed, dtype=dtype, scale=3) for _ in range(parts)]
        weights = [randn(packed, hidden, dtype=dtype, scale=max(hidden, 1) ** -0.5) for _ in range(parts)]
        biases = [randn(packed, dtype=dtype) for _ in range(parts)]
        if self.kind != "gate_up":
            weights.append(randn(hidden, width, dtype=dtype, scale=max(width, 1) ** -0.5))
            biases.append(randn(hidden, dtype=dtype))
        return [randn(*leading, hidden, dtype=dtype), *weights, *(biases if bias else [])]

    def __call__(self, *inputs, **options):
        name = "mlp" if self.kind == "recompute" else self.kind
        if self.kind == "recompute":
            options["recompute"] = True
        if self.layout:
            return getattr(swiglu, f"{name}_packed")(*inputs, layout=self.layout, **options)
        return getattr(swiglu, name)(*inputs, **options)

    def exact(self, *inputs, activation=SILU):
        parts, has_down = 1 if self.layout else 2, self.kind in ("mlp", "recompute")
        h = inputs
        if self.kind != "swiglu":
            x, *rest = inputs
            weights, biases = rest[: parts + has_down], [*rest[parts + has_down :], None, None, None]
            h = [F.linear(x, weights[i], biases[i]) for i in range(parts)]
        y = exact(*(unpack(h[0], self.layout) if self.layout else h), activation)
        return F.linear(y, weights[parts], biases[parts]) if has_down else y


def ops(*kinds, layouts=LAYOUTS):
    return pytest.mark.parametrize("op", [Op(kind, layout) for kind in kinds for layout in layouts], ids=str)


KINDS = ("swiglu", "gate_up", "mlp", "recompute")
elementwise_ops, product_ops, all_ops = ops("swiglu"), ops(*KINDS[1:]), ops(*KINDS)
some_ops = ops(*KINDS, layouts=(None, "interleaved"))  # for what does not depend on the order of the halves
# Pallas takes no CUDA tensors, which exempts it from CUDA graphs and 2³¹ elements. tests/pallas runs its GPU kernels.
# CuTe takes only CUDA tensors. Without a GPU, tests/cute compiles its kernels.
_names = [name for name, row in BACKENDS.items() if not row.refusal(torch.device(DEVICE), torch.float32)]
# Pallas compiles for each shape and keeps the result only in memory, so its tests share one process.
_names = [pytest.param(n, marks=pytest.mark.xdist_group(n)) if n == "pallas" else n for n in _names]
# On a GPU, None is a case of its own: it chooses between kernels by shape.
backends = pytest.mark.parametrize("backend", [*_names, *([None] if DEVICE == "cuda" else [])])
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
activations = pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)


def every_pair(*parametrizations):
    """Crosses these parametrizations on a GPU. Elsewhere it keeps enough cases for any two of their values to meet."""
    axes = [list(_cases(each)) for each in parametrizations]
    rows = list(itertools.product(*(range(len(axis)) for axis in axes)))
    if DEVICE != "cuda":
        unmet, rows = {row: set(itertools.combinations(enumerate(row), 2)) for row in rows}, []
        while any(unmet.values()):
            rows.append(max(unmet, key=lambda row: len(unmet[row])))
            unmet = {row: pairs - unmet[rows[-1]] for row, pairs in unmet.items()}
    cases = []
    for row in sorted(rows):
        values, ids, marks = zip(*(axis[i] for axis, i in zip(axes, row, strict=True)), strict=True)
        cases.append(pytest.param(*values, id="-".join(ids), marks=[*itertools.chain(*marks)]))
    return pytest.mark.parametrize([each.args[0] for each in parametrizations], cases)


def _cases(parametrization):
    """The value, the id and the marks of each case of a parametrization of one name."""
    ids = parametrization.kwargs.get("ids", str)
    for i, case in enumerate(parametrization.args[1]):
        (value,), marks = (case.values, case.marks) if hasattr(case, "marks") else ((case,), ())
        yield value, ids(value) if callable(ids) else list(ids)[i], marks


def leaves(inputs, dtype=None):
    return [t.detach().to(dtype or t.dtype).requires_grad_() for t in inputs]


def step(function, inputs, dy=None):
    """The output and every input's gradient, then the incoming gradient that was used."""
    inputs = leaves(inputs)
    y = function(*inputs)
    dy = torch.randn_like(y) if dy is None else dy.to(y.dtype)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)], dy


@contextlib.contextmanager
def joining_up_to(nbytes):
    """With -1, an MLP of any size is two autograd nodes, as a large one is."""
    plans.clear()
    try:
        with mock.patch.object(mlp_joined, "MOST_BYTES_HELD", nbytes):
            yield
    finally:
        plans.clear()


def own_nodes(out):
    """The names of the nodes behind a result, without those that accumulate into leaves."""
    found, waiting = set(), [out.grad_fn]
    while waiting:
        found.add(node := waiting.pop())
        waiting += [earlier for earlier, _ in node.next_functions if earlier and not hasattr(earlier, "variable")]
    return sorted(node.name() for node in found)


def ulp(value, dtype):
    info = torch.finfo(dtype)
    return info.eps * torch.exp2(value.abs().clamp(min=info.smallest_normal).log2().floor())


def assert_within(got, want, tolerance, what):
    assert got.shape == want.shape, what
    excess = ((got.double() - want).abs() / tolerance).nan_to_num(math.inf).flatten()
    if excess.numel() and excess.max() > 1:
        i = excess.argmax()
        pytest.fail(f"{what}: element {i} is {got.flatten()[i]}, not {want.flatten()[i]} ({excess[i]:.3g}× the bound)")


def frobenius(got, want):
    assert got.shape == want.shape
    return float((got.double() - want).norm() / want.norm().clamp(min=1e-30))


def verify(op, inputs, *, activation=SILU, backend=None, function=None, dy=None, floor=1.0):
    """Hold one forward and backward to the contract's error bounds, and return the results.

    A GEMM's error is compared with eager torch's. On a few elements that ratio is mostly chance, so `floor` units
    of rounding error are allowed whatever eager does.
    """
    function = function or (lambda *args: op(*args, activation=activation, backend=backend))
    dtype = inputs[0].dtype
    got, dy = step(function, inputs, dy)
    want, _ = step(lambda *args: op.exact(*args, activation=activation), [t.double() for t in inputs], dy)
    assert all(t.dtype == dtype and t.device == inputs[0].device for t in got)
    if op.kind == "swiglu":
        gate, up = (t.double() for t in (unpack(inputs[0], op.layout) if op.layout else inputs))
        if activation.limit is not None:
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        slack, u, d = 2**-20 * gate.abs().clamp(min=1), (up + activation.up_offset).abs(), dy.double().abs()
        strict = activation.name in ("silu", "relu") and dtype != torch.float32
        terms = [0 if strict else slack * u, *pack(slack * u * d, slack * d, op.layout)]
        if backend == "pallas":  # XLA takes float32 values below 2⁻¹²⁶ as zero, as a TPU does, and then scales them
            terms = [term + 2**-120 * (1 + u.max()) * (1 + d.max()) if u.numel() else term for term in terms]
        for i, (g, w, term) in enumerate(zip(got, want, terms, strict=True)):
            assert_within(g, w, ulp(w, dtype) + term, f"result {i}")
    else:
        eager, _ = step(lambda *args: op.exact(*args, activation=activation), inputs, dy)
        least = floor * torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1)
        for i, (g, w, e) in enumerate(zip(got, want, eager, strict=True)):
            assert frobenius(g, w) <= max(1.25 * frobenius(e, w), least), f"result {i}"
    return got


@contextlib.contextmanager
def launches():
    """A list that gets the launcher and the operands of each Triton or CuTe kernel that is started."""
    started, call = [], Launcher.__call__
    with mock.patch.object(Launcher, "__call__", lambda self, t: started.append((self, t)) or call(self, t)):
        yield started


def assert_same_in_a_graph(chain):
    """`chain(pause)` calls `pause` after each layer, and returns its input and their outputs."""
    want, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(5):
        for output in got[1:]:
            output.fill_(torch.nan)
        graph.replay()
        assert_same(got, want)


def assert_same(got, want):
    assert len(got) == len(want)
    for g, w in zip(got, want, strict=True):
        torch.testing.assert_close(g, w, rtol=0, atol=0)
