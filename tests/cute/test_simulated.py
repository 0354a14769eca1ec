"""The elementwise kernels' values with no GPU, from the course's simulator of their PTX."""

import pytest
import torch

pytest.importorskip("cutlass")

from contract.harness import ACTIVATIONS, LAYOUTS, exact, pack, unpack
from cutlass import Int64, cute

from swiglu.course.cute import tracer
from swiglu.kernels.cute import elementwise, launch
from swiglu.kernels.interface import Activate, ActivateBackward, Options

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the contract suite runs the kernels themselves")


def simulate(plan, operands, options):
    launcher, given = plan(operands, options), {i: t for i, t in enumerate(operands) if t is not None}

    def enter(memories):
        starts = {i: t.iterator.toint() for i, t in zip(given, memories, strict=True)}
        addresses = [starts[source] + offset for source, offset in launcher.sources]
        launch.enter(launcher.variant, Int64(0), list(launcher.numbers), addresses)

    @cute.jit
    def program(*memories):
        enter(memories)

    tracer.record(program, [f"argument {i}" for i in given], tuple(given.values()), {})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("width", "activation", "dtype"),
    [(77, "silu", torch.float16), (342, "gpt_oss", torch.float32), (264, "gelu_tanh", torch.bfloat16)],
    ids=str,
)
def test_forward_and_backward(layout, width, activation, dtype, monkeypatch):
    monkeypatch.setattr(elementwise, "RESIDENT_THREADS", 0)  # several narrow vectors to a thread, as in a large tensor
    a, shape = ACTIVATIONS[activation], (3, 5, width)
    gate, up = (4 * torch.randn(shape, dtype=dtype) for _ in range(2))
    dy = torch.randn(3, 1, width, dtype=dtype).expand(shape)
    x, dx = ((*pack(*pair, layout), None)[:2] for pair in ((gate, up), (gate.clone(), up.clone())))
    y, rebuilt = torch.empty_like(gate), torch.empty_like(gate)
    simulate(elementwise.plan_forward, Activate(*x, y), Options(a, layout))
    simulate(elementwise.plan_backward, ActivateBackward(dy, *x, *dx, rebuilt), Options(a, layout))

    wide = [t.double().requires_grad_() for t in (gate, up)]
    want = exact(*wide, a)
    gradients = torch.autograd.grad(want, wide, dy.double())
    results = y, rebuilt, *(unpack(dx[0], layout) if layout else dx)
    for got, expected in zip(results, (want, want, *gradients), strict=True):
        torch.testing.assert_close(got.double(), expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-4)
