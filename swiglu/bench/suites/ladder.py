"""The course's ladder: each chapter's way to compute silu(x · w_gateᵀ) · (x · w_upᵀ), all timed in one run."""

from collections.abc import Iterator
from functools import partial

import torch

import swiglu
from swiglu import flex
from swiglu.bench import peers, timing
from swiglu.bench.record import OURS, Case
from swiglu.bench.suite import Call, Suite, Trial, on_each_backend, some_rows
from swiglu.bench.suites import flex_mlp, gate_up
from swiglu.bench.suites.flex import SCALE, decode, packing
from swiglu.layout import pack

# Each contender that the chart shows, with its chapter and its label.
RUNGS = {
    "eager": ("01", "the torch one-liner"),
    "torch.compile": ("02", "torch.compile"),
    f"{OURS} activation": ("03", "a Triton activation"),
    f"{OURS} packed": ("05", "packed weights"),
    "textbook": ("06", "fused, by the textbook"),
    f"{OURS} triton": ("06", "fused, and tuned"),
    f"{OURS} approx": ("09", "that, with a fast tanh"),
    f"{OURS} cute": ("11", "fused, in CuTe"),
    f"{OURS} FP8": ("12", "fused, in FP8"),
}


def trials(case: Case, device: str) -> Iterator[Trial]:
    layout, rows = packing(case), some_rows(case, device)
    x, weights = gate_up.operands(case, device)
    w_gate, w_up = (w.contiguous() for w in gate_up.unpacked(weights, case.layout))
    w, scale = pack(w_gate, w_up, layout, 0), torch.full((), SCALE, device=device)
    eager, fused = peers.after_gemms(peers.eager("separate")), partial(swiglu.gate_up, x, w_gate, w_up)
    activation = peers.after_gemms(partial(swiglu.swiglu, backend="triton"))
    packed = peers.after_gemms(partial(swiglu.swiglu_packed, layout=layout, backend="triton"))
    calls: dict[str, Call] = {
        OURS: fused,
        "eager": partial(eager, x, w_gate, w_up),
        "torch.compile": partial(peers.compiled(eager), x, w_gate, w_up),
        f"{OURS} activation": partial(activation, x, w_gate, w_up),
        f"{OURS} packed": partial(packed, x, w),
        "textbook": partial(peers.textbook, x, w_gate, w_up),
        f"{OURS} approx": partial(fused, activation=swiglu.Activation(approx=True), backend="triton"),
        f"{OURS} FP8": partial(flex.gate_up, flex.quantize(x), flex.quantize(w), layout=layout, expected_scale=scale),
    }
    calls |= on_each_backend(fused, case, device)
    expected = partial(gate_up.exact, x[rows], [w], layout)
    yield Trial("forward", calls, expected, rows, decode=decode, tolerance=flex_mlp.TOLERANCE)


SUITE = Suite(
    name="ladder",
    title="The course's ladder",
    about="The gate-up GEMM with its activation, as each chapter leaves it, with every rung timed in the same run. "
    "Up to chapter 05 the GEMMs are cuBLAS's. The rungs from 03 on are the package's finished kernels, apart from "
    "`textbook`, and `swiglu` is whichever the default backend picks. FP8 takes operands that were quantised "
    "beforehand, and writes FP8; its tolerance is the one that this suite checks with. Chapters 04 and 07 are about "
    "the backward pass, and 08 about TPUs, so they have no rung.",
    cases=[Case(8192, 4096, 14336), Case(8192, 896, 4864), Case(1, 4096, 14336)],
    trials=trials,
    timer=partial(timing.device_times, seconds=0.03, rounds=16),
    chart="ladder",
    targets=[],
)
