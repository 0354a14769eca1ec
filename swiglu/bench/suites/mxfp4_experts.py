"""A layer's routed experts in MXFP4, without gradients: from decoding to prefill."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

import swiglu
from swiglu.bench import mxfp4_peers, peers, quantized, routed, routed_peers, timing
from swiglu.bench.fingerprint import KERNELS
from swiglu.bench.mxfp4_peers import HUMMING
from swiglu.bench.record import FP8, LIMIT, OURS, OURS_16_BIT, TRITON, Case, Row
from swiglu.bench.routed import Layer, is_of
from swiglu.bench.routed_peers import TRITON_KERNELS
from swiglu.bench.suite import Call, Compiling, Suite, Trial, deferred, graphed, kept, random, some_rows
from swiglu.bench.suites import experts
from swiglu.bench.suites.experts import IN_GRAPH
from swiglu.bench.suites.flex_mlp import TOLERANCE as FP8_TOLERANCE
from swiglu.bench.targets import Target

TUNED = routed.GPT_OSS, routed.QWEN3


class Weights:
    """One model's experts in each contender's form. A form is made at its first use, so its failure costs no other."""

    def __init__(self, case: Case, device: str) -> None:
        self.layer = Layer.random(case, device)
        w, w_down, self.b, self.b_down = self.layer.as_linear()
        self.in_16_bits = w, w_down
        self.triton_kernels = routed_peers.triton_kernels(self.layer, mxfp4_peers.for_triton_kernels)

    @cached_property
    def in_mxfp4(self) -> list[swiglu.MXFP4]:
        return [swiglu.MXFP4.quantize(w) for w in self.in_16_bits]

    @cached_property
    def in_fp8(self) -> nn.Module:
        return quantized.patched_as(FP8, nn.ModuleDict({"experts": self.layer.stock()}))["experts"]

    @cached_property
    def in_humming(self) -> list[Any]:
        return list(map(mxfp4_peers.humming_layer, self.in_mxfp4, (self.b, self.b_down)))


def trials(case: Case, device: str) -> Iterator[Trial]:
    if not (routed.has_module(case) and quantized.has_mxfp4_form(case)):
        return
    forms, (logits, index, weights) = kept(Weights, replace(case, tokens=1), device), routed.route(case, device)
    layer, x, rows = forms.layer, random(case, device, case.tokens, case.hidden), some_rows(case, device)

    def ours(stacks: Any, backend: str | None = None) -> Tensor:
        w, w_down = stacks
        options: dict[str, Any] = {"layout": layer.layout, "activation": layer.activation, "backend": backend}
        return swiglu.experts(x, index, weights, w, w_down, forms.b, forms.b_down, **options)

    humming = deferred(lambda: mxfp4_peers.humming_experts(layer, forms.in_humming[0], forms.in_humming[1], index))
    calls: dict[str, Call] = {
        OURS: lambda: ours(forms.in_mxfp4),
        TRITON: lambda: ours(forms.in_mxfp4, "triton"),
        OURS_16_BIT: partial(ours, forms.in_16_bits),
        FP8: lambda: forms.in_fp8(x, index, weights),
        HUMMING: partial(humming, x, weights),
    }
    if routed_peers.triton_kernels_can_route(case):
        calls[TRITON_KERNELS] = partial(forms.triton_kernels, x, logits)

    @torch.no_grad()
    def exact(is_rounded: bool) -> Tensor:
        own = layer.with_linear(*(w.dequantize() for w in forms.in_mxfp4)) if is_rounded else layer
        return own.exact(x[rows], index[rows], weights[rows])

    chosen_bytes = len(index.unique()) * quantized.mxfp4_bytes(case)
    yield Trial(
        IN_GRAPH,
        {name: graphed(call, device) for name, call in peers.installed(calls).items()},
        partial(exact, is_rounded=True),
        rows,
        chosen_bytes,
        own_expected=dict.fromkeys((OURS_16_BIT, FP8), partial(exact, is_rounded=False)),
        own_tolerance={FP8: FP8_TOLERANCE},
        context=torch.no_grad,
        limit_us=lambda: chosen_bytes * experts.copy_us_per_byte(device),
    )


def tuned(fewest: int, most: int, row: Row) -> bool:
    return fewest <= row.case.tokens <= most and is_of(row, *TUNED)


one_token, batch, prefill = partial(tuned, 1, 1), partial(tuned, 8, 512), partial(tuned, 8192, 8192)
SUITE = Suite(
    name="mxfp4_experts",
    title="Routed experts in MXFP4",
    about="The same layers and routing as in [their training step](#a-training-step-of-routed-experts), without "
    f"gradients. A time is that of a CUDA graph's replay on the device, from a cold L2. `{OURS}` is `swiglu.experts` "
    f"on the weights rounded to MXFP4, `{OURS_16_BIT}` is the same call on the originals, and `{FP8}` is the module "
    "after `patch(fp8=True)`. The peers read the same codes and scales, repacked beforehand, and all in MXFP4 are "
    f"checked against the values that those stand for. `{LIMIT}` is modelled: the chosen experts' bytes in MXFP4, at "
    "the bandwidth of a large copy measured in the same run. Nothing was tuned on OLMoE.\n\n"
    f"`{TRITON_KERNELS}` is run as [in 16 bits](#routed-experts-without-gradients), so **its time includes the "
    f"top-k**. `{HUMMING}` is run as vLLM runs it: two indexed GEMMs on padded weights, each in the configuration "
    "that Humming's own rules pick, with an activation between them and a weighted sum after. Those two launches are "
    "this package's `swiglu_packed` and a one-pass Triton kernel. **Humming's time leaves out the sort** of the "
    "routing, for which it has no kernel; the others' times include theirs.",
    cases=[*routed.cases(TUNED, 1, 8, 64, 512, 8192), *routed.cases([routed.OLMOE], 1, 512)],
    trials=trials,
    timer=partial(timing.device_times, seconds=0.02, rounds=8),
    kernels=KERNELS,
    compiling=Compiling(apart=(OURS, TRITON, TRITON_KERNELS, HUMMING), nbytes=experts.forward_bytes),
    columns=(TRITON, OURS_16_BIT, FP8, TRITON_KERNELS, HUMMING),
    targets=[
        Target("One token: 2× triton_kernels", (TRITON_KERNELS,), 1 / 2, where=one_token),
        Target("One token: ahead of Humming", (HUMMING,), where=one_token),
        Target("8 to 512 tokens: 1.3× triton_kernels", (TRITON_KERNELS,), 1 / 1.3, where=batch),
        Target("8192 tokens: within 15% of this package in 16 bits", (OURS_16_BIT,), 1.15, where=prefill),
        Target("8192 tokens: ahead of triton_kernels", (TRITON_KERNELS,), where=prefill),
    ],
)
