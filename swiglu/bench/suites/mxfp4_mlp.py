"""The dense MLP with MXFP4 weights, without gradients, beside the same in FP8 and in 16 bits."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import swiglu
from swiglu.bench import mxfp4_peers, peers, quantized, timing
from swiglu.bench.mxfp4_peers import HUMMING, QUACK
from swiglu.bench.record import FP8, LIMIT, OURS, OURS_16_BIT, TRITON, Case, Row
from swiglu.bench.suite import Call, Compiling, Suite, Trial, deferred, graphed, some_rows
from swiglu.bench.suites import experts, flex_mlp, gate_up, mlp
from swiglu.bench.suites.experts import IN_GRAPH
from swiglu.bench.suites.flex import packing
from swiglu.bench.targets import Target
from swiglu.layout import pack

PEERS = QUACK, HUMMING
LLAMA = [Case(tokens, 4096, 14336, layout="gate_up") for tokens in (1, 16, 128, 512, 2048)]


def trials(case: Case, device: str) -> Iterator[Trial]:
    if not quantized.has_mxfp4_form(case):
        return
    layout, rows = packing(case), some_rows(case, device)
    x, w_down, *weights = (t.detach() for t in mlp.operands(case, device)[0])
    w_gate, w_up = gate_up.unpacked(weights, case.layout)
    w = pack(w_gate, w_up, layout, 0)
    w4, w_down4 = map(swiglu.MXFP4.quantize, (w, w_down))
    in_fp8 = deferred(lambda: swiglu.flex.FlexMLP.from_module(flex_mlp.module_of(w_gate, w_up, w_down)))

    def peer(linear: Callable[[swiglu.MXFP4], peers.Function]) -> Call:
        first, second = deferred(partial(linear, w4)), deferred(partial(linear, w_down4))
        return lambda: second(swiglu.swiglu_packed(first(x), layout=layout))

    calls: dict[str, Call] = {
        OURS: partial(swiglu.mlp_packed, x, w4, w_down4, layout=layout),
        TRITON: partial(swiglu.mlp_packed, x, w4, w_down4, layout=layout, backend="triton"),
        OURS_16_BIT: partial(swiglu.mlp_packed, x, w, w_down, layout=layout),
        FP8: partial(in_fp8, x),
        QUACK: peer(mxfp4_peers.quack_linear),
        HUMMING: peer(partial(mxfp4_peers.humming_linear, tokens=case.tokens)),
    }

    def exact(w: Tensor, w_down: Tensor) -> Tensor:
        return gate_up.exact(x[rows], [w], layout) @ w_down.double().T

    yield Trial(
        IN_GRAPH,
        {name: graphed(call, device) for name, call in peers.installed(calls).items()},
        lambda: exact(w4.dequantize(), w_down4.dequantize()),
        rows,
        quantized.mxfp4_bytes(case),
        own_expected=dict.fromkeys((OURS_16_BIT, FP8), partial(exact, w, w_down)),
        own_tolerance={FP8: flex_mlp.TOLERANCE},
        context=torch.no_grad,
        limit_us=lambda: quantized.mxfp4_bytes(case) * experts.copy_us_per_byte(device),
    )


def llama_up_to(tokens: int) -> Callable[[Row], bool]:
    return lambda row: row.case in LLAMA and row.case.tokens <= tokens


SUITE = Suite(
    name="mxfp4_mlp",
    title="The MLP in MXFP4",
    about="The whole MLP without gradients. A time is that of a CUDA graph's replay on the device, from a cold L2. "
    f"`{OURS}` is `mlp_packed` on weights rounded to MXFP4, `{OURS_16_BIT}` is the same call on the originals, and "
    f"`{FP8}` is `FlexMLP`. `{QUACK}` and `{HUMMING}` read the same codes and scales, repacked beforehand. Each runs "
    "two GEMMs in the configuration that its own rules pick, with this package's `swiglu_packed` between them. All in "
    f"MXFP4 are checked against the values that the codes stand for. `{LIMIT}` is modelled: the weights' bytes in "
    "MXFP4, at the bandwidth of a large copy measured in the same run. Nothing was tuned on 3584 → 18944.",
    cases=[*LLAMA, Case(4, 3584, 18944, layout="gate_up"), Case(300, 3584, 18944, layout="gate_up")],
    trials=trials,
    timer=partial(timing.device_times, seconds=0.02, rounds=8),
    compiling=Compiling(apart=(OURS, TRITON, QUACK, HUMMING)),
    columns=(TRITON, OURS_16_BIT, FP8, *PEERS),
    targets=[
        Target("1 to 16 tokens: 1.25× the fastest peer", PEERS, 1 / 1.25, where=llama_up_to(16)),
        Target("Up to 2048 tokens: behind no peer", PEERS, where=llama_up_to(2048)),
        Target(
            "FP8, one token: 1.85× this package in 16 bits", (OURS_16_BIT,), 1 / 1.85, where=llama_up_to(1), ours=FP8
        ),
    ],
)
