"""The gate and up GEMMs with the activation, without gradients."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import swiglu
from swiglu.bench import peers, timing
from swiglu.bench.record import OURS, Case, Storage
from swiglu.bench.suite import Call, Suite, Trial, on_each_backend, random, some_rows
from swiglu.bench.suites import elementwise
from swiglu.bench.targets import Target
from swiglu.layout import pack, split


def operands(case: Case, device: str) -> tuple[Tensor, list[Tensor]]:
    """x and the weights, scaled so that gate and up have unit variance."""
    heights = [case.width] * 2 if case.layout == "separate" else [2 * case.width]
    weights = [random(case, device, height, case.hidden, scale=case.hidden**-0.5) for height in heights]
    return random(case, device, case.tokens, case.hidden), weights


def unpacked(weights: Sequence[Tensor], layout: Storage) -> tuple[Tensor, Tensor]:
    return (weights[0], weights[1]) if layout == "separate" else split(weights[0], layout, 0)


def ours(layout: Storage) -> peers.Function:
    return swiglu.gate_up if layout == "separate" else partial(swiglu.gate_up_packed, layout=layout)


def exact(x: Tensor, weights: Sequence[Tensor], layout: Storage) -> Tensor:
    return peers.after_gemms(elementwise.exact(layout))(x.double(), *(w.double() for w in weights))


def trials(case: Case, device: str) -> Iterator[Trial]:
    x, weights = operands(case, device)
    eager = peers.after_gemms(peers.eager(case.layout))
    calls: dict[str, Call] = {
        OURS: partial(ours(case.layout), x, *weights),
        "eager": partial(eager, x, *weights),
        "torch.compile": partial(peers.compiled(eager), x, *weights),
        "cuBLAS + activation": partial(peers.after_gemms(elementwise.ours(case.layout)), x, *weights),
    }
    calls |= on_each_backend(calls[OURS], case, device)
    if (case.hidden, case.width) not in TOKENS:
        calls[COMPILED] = partial(peers.compiled(lambda *operands: ours(case.layout)(*operands)), x, *weights)
    if case.itemsize == 2:
        w_gate, w_up = unpacked(weights, case.layout)
        calls["quack"] = partial(peers.quack_gate_up, x, pack(w_gate, w_up, "interleaved", 0))
        calls["textbook"] = partial(peers.textbook, x, w_gate, w_up)
    calls["cuBLAS alone"] = lambda: [F.linear(x, w) for w in weights]
    weight_bytes = sum(w.nbytes for w in weights)
    if case.tokens <= 16:
        calls["copy"] = peers.copy(weight_bytes, device)
    rows = some_rows(case, device)
    yield Trial("forward", peers.installed(calls), lambda: exact(x[rows], weights, case.layout), rows, weight_bytes)


COMPILED = f"{OURS} compiled"
PEERS = ("eager", "torch.compile", "cuBLAS + activation", "quack")
TOKENS = {
    (4096, 14336): (1, 16, 48, 128, 333, 1024, 4096, 8192, 16384),
    (2048, 8192): (1, 8, 64, 256, 777, 4099, 8192),
    (896, 4864): (1, 16, 128, 512, 2000, 4096, 16384),
    (3584, 18944): (4, 100, 1500, 4096),
    (1536, 8960): (2, 32, 600, 5000),
}
# No tile table or cost model has seen these widths.
UNTUNED = {(2560, 9728): (3, 170, 6000), (7168, 18432): (24, 700), (1152, 6912): (90, 2500)}
STORAGE: tuple[Storage, ...] = ("separate", "gate_up", "separate", "interleaved", "gate_up", "up_gate")
SHAPES = [(tokens, *widths) for widths, counts in (TOKENS | UNTUNED).items() for tokens in counts]
COVER = [Case(*shape, layout=STORAGE[i % len(STORAGE)]) for i, shape in enumerate(SHAPES)]
# A few hundred tokens on a wide layer leave the last row of tiles partly empty, which favours cuBLAS.
FEW_HUNDRED = Case(333, 3584, 18944, layout="gate_up")

SUITE = Suite(
    name="gate_up",
    title="The gate-up GEMM",
    about="`gate_up` and `gate_up_packed`, without gradients. `swiglu triton` and `swiglu cute` name their backend. "
    "Cases with `swiglu compiled`, which is the call inside `torch.compile`, have widths that nothing was tuned on. "
    "cuBLAS runs one GEMM on packed weights and two on separate ones, and `cuBLAS + activation` follows that with this "
    "package's elementwise kernel. quack runs in its default configuration, on an interleaved copy of the weights made "
    "beforehand. `textbook` is the usual fused kernel, with 64 × 64 × 32 tiles and two accumulators. `copy` moves as "
    "many bytes as the weights hold.",
    cases=list(dict.fromkeys([Case(8192, 4096, 14336), *COVER, FEW_HUNDRED])),
    trials=trials,
    timer=partial(timing.device_times, seconds=0.02, rounds=16),
    chart="sweep",
    targets=[
        Target("No loss to any peer, beyond 2% or 0.5 µs", PEERS, 1.02, 0.5),
        Target("1.2× quack in the geometric mean", ("quack",), 1 / 1.2, on_average=True),
        Target(
            "`cute`, from 1024 tokens: ahead of quack, or within 1%",
            ("quack",),
            1.01,
            ours=f"{OURS} cute",
            where=lambda row: row.case.tokens >= 1024,
        ),
        Target(
            "From 4096 tokens: within 3% of cuBLAS alone",
            ("cuBLAS alone",),
            1.03,
            where=lambda row: row.case.tokens >= 4096,
        ),
        Target(
            "Up to 16 tokens at 4096 → 14336: 90% of copy bandwidth",
            ("copy",),
            1 / 0.9,
            where=lambda row: (row.case.hidden, row.case.width) == (4096, 14336),
        ),
    ],
)
