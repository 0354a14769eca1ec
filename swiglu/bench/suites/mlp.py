"""One training step of the whole MLP: its time and its memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import swiglu
from swiglu.bench import peers, timing
from swiglu.bench.record import OURS, Case, Row, Storage
from swiglu.bench.suite import Suite, Trial, random
from swiglu.bench.suites import elementwise, gate_up
from swiglu.bench.targets import Target
from swiglu.layout import pack

RECOMPUTE = f"{OURS} recompute"


@dataclass
class Step:
    """Forward and backward of `function(x, w_down, *weights)`, with results in the same form for every layout."""

    function: peers.Function
    inputs: Sequence[Tensor]
    layout: Storage
    dy: Tensor

    def forward(self) -> Tensor:
        return self.function(*self.inputs)

    def backward(self, y: Tensor) -> tuple[Tensor, ...]:
        dx, dw_down, *dw = torch.autograd.grad(y, self.inputs, self.dy)
        return dx, dw_down, *gate_up.unpacked(dw, self.layout)

    def __call__(self) -> tuple[Tensor, ...]:
        y = self.forward()
        return y.detach(), *self.backward(y)


def ours(layout: Storage, recompute: bool = False) -> peers.Function:
    if layout == "separate":
        return lambda x, w_down, w_gate, w_up: swiglu.mlp(x, w_gate, w_up, w_down, recompute=recompute)
    return lambda x, w_down, w: swiglu.mlp_packed(x, w, w_down, layout=layout, recompute=recompute)


def operands(case: Case, device: str) -> tuple[list[Tensor], Tensor]:
    """[x, w_down, *weights], and the incoming gradient."""
    x, weights = gate_up.operands(case, device)
    w_down = random(case, device, case.hidden, case.width, scale=case.width**-0.5)
    return [t.requires_grad_() for t in (x, w_down, *weights)], torch.randn_like(x)


def trials(case: Case, device: str) -> Iterator[Trial]:
    layout = case.layout
    inputs, dy = operands(case, device)
    eager = peers.as_mlp(peers.eager(layout))
    functions = {
        OURS: ours(layout),
        RECOMPUTE: ours(layout, recompute=True),
        "eager": eager,
        "torch.compile": peers.compiled(eager),
        "Liger activation": peers.as_mlp(peers.liger(layout)),
    }
    if (case.hidden, case.width) not in gate_up.TOKENS:
        functions[gate_up.COMPILED] = peers.compiled(lambda *tensors: ours(layout)(*tensors))
    steps = {name: Step(function, inputs, layout, dy) for name, function in functions.items()}
    if case.itemsize == 2:
        interleaved = pack(*gate_up.unpacked(inputs[2:], layout), "interleaved", 0).detach().requires_grad_()
        for name, recompute in (("quack", False), ("quack recompute", True)):
            function = partial(peers.quack_mlp, recompute=recompute)
            steps[name] = Step(function, [*inputs[:2], interleaved], "interleaved", dy)

    def expected() -> tuple[Tensor, ...]:
        wide = [t.detach().float().requires_grad_() for t in inputs]
        return Step(peers.as_mlp(elementwise.exact(layout)), wide, layout, dy.float())()

    def memory(name: str) -> timing.Memory:
        return timing.step_memory(steps[name].forward, steps[name].backward)

    yield Trial("step", peers.installed(steps), expected, memory=memory)


def long(row: Row) -> bool:
    return row.case.tokens >= 4096


def headline(row: Row) -> bool:
    return (row.case.tokens, row.case.hidden, row.case.width) == (8192, 4096, 14336)


SUITE = Suite(
    name="mlp",
    title="A training step of the MLP",
    about="`mlp` and `mlp_packed`, forward and backward, with gradients for the input and all weights. Saved memory is "
    "what is held between the two passes, beyond the inputs and the output. Working memory is the peak, less the "
    "inputs, the output and the gradients. `Liger activation` is Liger's elementwise kernel between cuBLAS products. "
    "quack runs in its default configuration, on an interleaved copy of the weights made beforehand. The rows with "
    "`swiglu compiled` have widths that nothing was tuned on.",
    cases=[
        Case(8192, 4096, 14336),
        Case(8192, 4096, 14336, layout="gate_up"),
        Case(1024, 4096, 14336),
        Case(4096, 2048, 8192),
        Case(16384, 896, 4864),
        Case(4096, 3584, 18944, layout="gate_up"),
        Case(5000, 1536, 8960, layout="interleaved"),
        Case(6000, 2560, 9728),
        Case(700, 7168, 18432, layout="gate_up"),
    ],
    trials=trials,
    timer=partial(timing.device_times, seconds=0.06, rounds=16),
    chart="bars",
    targets=[
        Target("From 4096 tokens: ahead of torch.compile and Liger", ("torch.compile", "Liger activation"), where=long),
        Target("From 4096 tokens: at least as fast as quack", ("quack",), where=long),
        Target("Half of eager's saved activations", ("eager",), 0.5, metric="saved"),
        Target("From 4096 tokens: no more working memory than quack", ("quack",), metric="working", where=long),
        Target(
            "Recompute at 8192, 4096 → 14336: a third of the best peer's working memory",
            ("eager", "torch.compile", "Liger activation", "quack", "quack recompute"),
            1 / 3,
            metric="working",
            ours=RECOMPUTE,
            where=headline,
        ),
        Target(
            "Recompute at 8192, 4096 → 14336: within 5% of quack recompute's time",
            ("quack recompute",),
            1.05,
            ours=RECOMPUTE,
            where=headline,
        ),
    ],
)
