"""What a call costs when the kernel is too short to hide its launch."""

from collections.abc import Iterator
from functools import partial

from swiglu.bench import peers, timing
from swiglu.bench.record import OURS, Case
from swiglu.bench.suite import Call, Suite, Trial, on_each_backend
from swiglu.bench.suites import elementwise, gate_up
from swiglu.bench.targets import Target


def trials(case: Case, device: str) -> Iterator[Trial]:
    layout = case.layout
    calls: dict[str, Call]
    if case.hidden:
        x, weights = gate_up.operands(case, device)
        functions = {OURS: gate_up.ours(layout), "eager": peers.after_products(peers.eager(layout))}
        calls = {name: partial(function, x, *weights) for name, function in functions.items()}
        yield Trial("gate_up", calls, lambda: gate_up.exact(x, weights, layout))
    else:
        inputs, ours = elementwise.operands(case, device), elementwise.ours(layout)
        functions = elementwise.functions(layout) | {gate_up.COMPILED: peers.compiled(lambda *xs: ours(*xs))}
        calls = {name: partial(function, *inputs) for name, function in functions.items()}
        calls |= on_each_backend(calls[OURS], case, device)
        yield Trial("activation", calls, lambda: elementwise.exact(layout)(*(x.double() for x in inputs)))


SUITE = Suite(
    name="call",
    title="The cost of a call",
    about="Wall time a call in a tight loop, without gradients or CUDA graphs: what decoding pays. The cache is not "
    "flushed, so small weights stay in the L2. `swiglu compiled` is this package's function inside `torch.compile`.",
    cases=[
        Case(1, 0, 14336),
        Case(1, 0, 14336, layout="gate_up"),
        *(Case(1, *widths) for widths in gate_up.TOKENS),
        *(Case(16, *widths, layout="gate_up") for widths in gate_up.TOKENS),
    ],
    trials=trials,
    timer=partial(timing.wall_times, seconds=0.06),
    targets=[
        Target("The activation: 0.8× eager's time", ("eager",), 0.8, where=lambda row: row.op == "activation"),
        Target("The activation: a quarter of Liger's time", ("Liger",), 1 / 4),
        Target(
            "gate_up, up to 16 tokens: faster than eager",
            ("eager",),
            where=lambda row: row.op == "gate_up" and row.case.tokens <= 16,
        ),
    ],
)
