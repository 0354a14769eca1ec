"""What a call costs when the kernel is too short to hide its launch."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from swiglu.bench import peers, timing
from swiglu.bench.record import OURS, Case
from swiglu.bench.suite import Call, Suite, Trial, gets_extra_row, on_each_backend
from swiglu.bench.suites import elementwise, gate_up, mlp
from swiglu.bench.targets import Target, of_op

AUTOCAST = "mlp, autocast"

CASES = [
    Case(1, 0, 14336),
    Case(1, 0, 14336, layout="gate_up"),
    *(Case(1, *widths) for widths in gate_up.TOKENS),
    *(Case(16, *widths, layout="gate_up") for widths in gate_up.TOKENS),
]
# The GPU sets the pace of the first, and the host that of the second.
MLP_CASES = [Case(1, 4096, 14336), Case(1, 896, 4864)]


def bound(functions: dict[str, peers.Function], *inputs: Tensor) -> dict[str, Call]:
    return {name: partial(function, *inputs) for name, function in functions.items()}


def activation_trial(case: Case, device: str) -> Trial:
    inputs, ours = elementwise.operands(case, device), elementwise.ours(case.layout)
    functions = elementwise.functions(case.layout) | {gate_up.COMPILED: peers.compiled(lambda *xs: ours(*xs))}
    calls = bound(functions, *inputs)
    calls |= on_each_backend(calls[OURS], case, device)
    return Trial("activation", calls, lambda: elementwise.exact(case.layout)(*(x.double() for x in inputs)))


def gate_up_trial(case: Case, device: str) -> Trial:
    x, weights = gate_up.operands(case, device)
    functions = {OURS: gate_up.ours(case.layout), "eager": peers.after_gemms(peers.eager(case.layout))}
    return Trial("gate_up", bound(functions, x, *weights), lambda: gate_up.exact(x, weights, case.layout))


def mlp_trials(case: Case, device: str) -> Iterator[Trial]:
    x, w_down, *weights = (t.detach() for t in mlp.operands(case, device)[0])
    ours, eager = mlp.ours(case.layout), peers.as_mlp(peers.eager(case.layout))
    functions = {OURS: ours, "eager": eager}
    compiled = {gate_up.COMPILED: peers.compiled(ours), "torch.compile": peers.compiled(eager)}

    def expected() -> Tensor:
        return gate_up.exact(x, weights, case.layout) @ w_down.double().T

    @contextlib.contextmanager
    def autocast() -> Iterator[None]:
        with torch.no_grad(), torch.autocast(device, getattr(torch, case.dtype)):
            yield

    yield Trial("mlp", bound(functions | compiled, x, w_down, *weights), expected)
    if case.itemsize == 2:
        # Autocast keeps its downcast copy of a trainable parameter until the region ends, so eager casts only once.
        parameters = [nn.Parameter(w.float()) for w in (w_down, *weights)]
        yield Trial(AUTOCAST, bound(functions, x.float(), *parameters), expected, context=autocast)


def trials(case: Case, device: str) -> Iterator[Trial]:
    yield (gate_up_trial if case.hidden else activation_trial)(case, device)
    if case.hidden and gets_extra_row(case, MLP_CASES, CASES):
        yield from mlp_trials(case, device)


SUITE = Suite(
    name="call",
    title="The cost of a call",
    about="Wall time per call in a tight loop, without gradients or CUDA graphs: what decoding pays. The cache is not "
    "flushed, so small weights stay in the L2. `swiglu compiled` is this package's function inside `torch.compile`. "
    f"`{AUTOCAST}` has a float32 input and float32 parameters, and all its calls are inside one `torch.autocast` "
    "region, as in `generate`.",
    cases=CASES,
    trials=trials,
    timer=partial(timing.wall_times, seconds=0.06),
    targets=[
        Target("The activation: 0.8× eager's time", ("eager",), 0.8, where=of_op("activation")),
        Target("The activation: a quarter of Liger's time", ("Liger",), 1 / 4),
        Target(
            "gate_up, up to 16 tokens: faster than eager",
            ("eager",),
            where=lambda row: row.op == "gate_up" and row.case.tokens <= 16,
        ),
        Target("mlp: faster than eager", ("eager",), where=of_op("mlp")),
        Target(
            "mlp inside torch.compile: no loss to compiled eager, beyond 2%",
            ("torch.compile",),
            1.02,
            where=of_op("mlp"),
            ours=gate_up.COMPILED,
        ),
        Target("mlp under autocast, with float32 weights: no slower than eager", ("eager",), where=of_op(AUTOCAST)),
    ],
)
