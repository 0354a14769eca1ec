"""One training step of the whole MLP: its time and its memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

import swiglu
from swiglu.bench import peers, timing
from swiglu.bench.record import OURS, Case, Row, Storage
from swiglu.bench.suite import Call, Suite, Trial, deferred, gets_extra_row, patched, random
from swiglu.bench.suites import elementwise, gate_up
from swiglu.bench.targets import Target, of_op
from swiglu.layout import pack

RECOMPUTE, PATCHED, LIGER = f"{OURS} recompute", f"{OURS} patch", "Liger activation"
STEP, CHECKPOINTED, INPUT_GRADIENT = "step", "checkpointed step", "input gradient"

LLAMA = Case(8192, 4096, 14336)
CASES = [
    LLAMA,
    Case(8192, 4096, 14336, layout="gate_up"),
    Case(1024, 4096, 14336),
    Case(4096, 2048, 8192),
    Case(16384, 896, 4864),
    Case(4096, 3584, 18944, layout="gate_up"),
    Case(5000, 1536, 8960, layout="interleaved"),
    Case(6000, 2560, 9728),
    Case(700, 7168, 18432, layout="gate_up"),
]
CHECKPOINTED_CASES = [LLAMA, Case(4096, 2048, 8192), Case(16384, 896, 4864), Case(4096, 3584, 18944, layout="gate_up")]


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
        dx, dw_down, *dw = timing.backward_and_clear(y, self.dy, self.inputs)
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


def functions(layout: Storage) -> dict[str, peers.Function]:
    """The contenders that run both with and without a checkpoint."""
    return {
        OURS: ours(layout),
        RECOMPUTE: ours(layout, recompute=True),
        "eager": peers.as_mlp(peers.eager(layout)),
        LIGER: peers.as_mlp(peers.liger(layout)),
    }


def plain_steps(case: Case, inputs: Sequence[Tensor], dy: Tensor) -> dict[str, Step]:
    layout = case.layout
    contenders = functions(layout)
    contenders["torch.compile"] = peers.compiled(contenders["eager"])
    if (case.hidden, case.width) not in gate_up.TOKENS:
        contenders[gate_up.COMPILED] = peers.compiled(lambda *tensors: ours(layout)(*tensors))
    steps = {name: Step(function, inputs, layout, dy) for name, function in contenders.items()}
    if case.itemsize == 2:
        interleaved = pack(*gate_up.unpacked(inputs[2:], layout), "interleaved", 0).detach().requires_grad_()
        for name, recompute in (("quack", False), ("quack recompute", True)):
            function = partial(peers.quack_mlp, recompute=recompute)
            steps[name] = Step(function, [*inputs[:2], interleaved], "interleaved", dy)
    return steps


def checkpointed_steps(case: Case, inputs: Sequence[Tensor], dy: Tensor) -> dict[str, Step]:
    contenders = {name: peers.checkpointed(function) for name, function in functions(case.layout).items()}
    if gets_extra_row(case, [LLAMA], CASES):
        # The checkpoint is compiled too. Around a compiled function, it would replay the down GEMM for nothing.
        contenders["torch.compile"] = peers.compiled(contenders["eager"])
    steps = {name: Step(function, inputs, case.layout, dy) for name, function in contenders.items()}
    if case.layout == "separate":
        steps[PATCHED] = patched_step(inputs, dy)
    return steps


def patched_step(inputs: Sequence[Tensor], dy: Tensor) -> Step:
    """A checkpointed step of a Llama MLP module that `swiglu.patch` has taken over."""
    x, w_down, w_gate, w_up = inputs
    module = peers.LlamaMLP(w_gate, w_up, w_down)
    function = deferred(lambda: peers.checkpointed(patched(module)))
    parameters = module.down_proj.weight, module.gate_proj.weight, module.up_proj.weight
    return Step(lambda x, *_: function(x), [x, *parameters], "separate", dy)


def input_gradient(function: peers.Function, inputs: Sequence[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    """Forward, and backward for x alone, although the weights require gradients too."""
    return torch.autograd.grad(function(*inputs), inputs[0], dy)


def trials(case: Case, device: str) -> Iterator[Trial]:
    inputs, dy = operands(case, device)

    @cache
    def expected() -> tuple[Tensor, ...]:
        upcast = [t.detach().float().requires_grad_() for t in inputs]
        return Step(peers.as_mlp(elementwise.exact(case.layout)), upcast, case.layout, dy.float())()

    def trial(op: str, steps: dict[str, Step]) -> Trial:
        def memory(name: str) -> timing.Memory:
            return timing.step_memory(steps[name].forward, steps[name].backward)

        return Trial(op, peers.installed(steps), expected, memory=memory)

    yield trial(STEP, plain_steps(case, inputs, dy))
    if gets_extra_row(case, CHECKPOINTED_CASES, CASES):
        yield trial(CHECKPOINTED, checkpointed_steps(case, inputs, dy))
    if gets_extra_row(case, [LLAMA], CASES):
        both = functions(case.layout)
        calls: dict[str, Call] = {name: partial(input_gradient, both[name], inputs, dy) for name in (OURS, "eager")}
        yield Trial(INPUT_GRADIENT, calls, lambda: expected()[1])


def long_step(row: Row) -> bool:
    return row.op == STEP and row.case.tokens >= 4096


def headline(row: Row) -> bool:
    return row.op == STEP and row.case.shape == LLAMA.shape


SUITE = Suite(
    name="mlp",
    title="A training step of the MLP",
    about="`mlp` and `mlp_packed`, timed in an unbroken loop at the power limit. `step` is forward and `backward`, "
    "with gradients for the input and all weights. `checkpointed step` is the same inside "
    "`torch.utils.checkpoint(use_reentrant=False)`; there `swiglu patch` is a Llama MLP module after `swiglu.patch`, "
    "and `torch.compile` compiles the checkpoint too. `input gradient` is forward and `autograd.grad(y, x)` with "
    "trainable weights, which needs the dgrad GEMMs and no wgrad. Saved memory is what is held between the two passes, "
    "beyond the inputs and the output. Working memory is the peak, less the inputs, the output and the gradients. "
    "`Liger activation` is Liger's elementwise kernel between cuBLAS GEMMs. quack runs in its default configuration, "
    "on an interleaved copy of the weights made beforehand. The cases with `swiglu compiled` have widths that nothing "
    "was tuned on.",
    cases=CASES,
    trials=trials,
    timer=timing.sustained_times,
    chart="bars",
    targets=[
        Target(
            "The step: no loss to eager, torch.compile or Liger, beyond 2%",
            ("eager", "torch.compile", LIGER),
            1.02,
            where=of_op(STEP),
        ),
        Target("From 4096 tokens: ahead of torch.compile and Liger", ("torch.compile", LIGER), where=long_step),
        Target("From 4096 tokens: at least as fast as quack", ("quack",), where=long_step),
        Target("Checkpointed: 4% less time than Liger", (LIGER,), 0.96, where=of_op(CHECKPOINTED)),
        Target("Checkpointed, through `patch`: 4% less time than Liger", (LIGER,), 0.96, ours=PATCHED),
        Target("The input gradient alone: no slower than eager", ("eager",), where=of_op(INPUT_GRADIENT)),
        Target("Half of eager's saved activations", ("eager",), 0.5, metric="saved", where=of_op(STEP)),
        Target("From 4096 tokens: no more working memory than quack", ("quack",), metric="working", where=long_step),
        Target(
            "Recompute, from 4096 tokens: a third of Liger's working memory",
            (LIGER,),
            1 / 3,
            metric="working",
            ours=RECOMPUTE,
            where=long_step,
        ),
        Target(
            "Recompute at 8192, 4096 → 14336: a third of the best peer's working memory",
            ("eager", "torch.compile", LIGER, "quack", "quack recompute"),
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
