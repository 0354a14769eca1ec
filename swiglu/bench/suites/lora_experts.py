"""One LoRA training step of a layer's routed experts, through PEFT and `patch`: its time and its memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from swiglu.bench import adapters, peers, quantized, routed, routed_peers, timing
from swiglu.bench.adapters import PEFT, RANK, Step
from swiglu.bench.fingerprint import KERNELS
from swiglu.bench.record import FROZEN, MXFP4, OURS, TRITON, Case, Row
from swiglu.bench.routed import Layer, is_of
from swiglu.bench.suite import Compiling, Suite, Trial, deferred, gets_extra_row, patched, random, sharing_weights
from swiglu.bench.suites.experts_step import STEP, TOLERANCE, step_bytes
from swiglu.bench.targets import Target
from swiglu.patching.transformers_internals import GATING

SONIC, SPLIT, COMPILED = routed_peers.SONIC, "split", "split compiled"
PEERS = PEFT, SONIC, SPLIT, COMPILED
QWENS, GPT_OSS = (routed.QWEN3, routed.QWEN35), (routed.GPT_OSS_SILU, routed.GPT_OSS)

QWEN3 = replace(routed.QWEN3, tokens=8192, rank=RANK)
CASES = [
    *(replace(case, rank=RANK) for case in routed.cases(routed.TUNED, 8192, 2048)),
    replace(QWEN3, rank=64),
    replace(routed.OLMOE, tokens=8192, rank=RANK),
    replace(routed.DEEPSEEK, tokens=2048, rank=RANK),
]
IN_MXFP4 = [case for case in CASES if case.rank == RANK and case.model in ("Qwen3-30B", "gpt-oss-20b", "OLMoE")]

Adapter = tuple[Tensor, Tensor]


def merged(layer: Layer, both: Sequence[Adapter]) -> list[Tensor]:
    """W + scale · BA for gate-up and for down, in the layer's dtype and storage. Each is one batched GEMM."""
    matrices = []
    for w, (a, b) in zip(layer.matrices, both, strict=True):
        left, right = (a.mT, b.mT) if layer.is_gpt_oss else (b, a)
        matrices.append(torch.baddbmm(w, left.to(w.dtype), right.to(w.dtype), alpha=adapters.scale(layer.case)))
    return matrices


def split(layer: Layer) -> peers.Function:
    """(adapters, x, index, weights) -> the result, with each adapter as two grouped GEMMs beside its frozen one."""
    case, gating = layer.case, getattr(layer.stock(), GATING)
    w, w_down, b, b_down = layer.as_linear()
    scale = adapters.scale(case)

    def forward(both: Sequence[Adapter], x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        expert_of_row, order = index.flatten().sort()
        ends = torch.searchsorted(expert_of_row, torch.arange(case.experts, device=x.device), right=True).int()

        def linear(rows: Tensor, stack: Tensor) -> Tensor:
            return torch._grouped_mm(rows, stack.mT, ends)

        def project(rows: Tensor, stack: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor) -> Tensor:
            result = linear(rows, stack) + linear(scale * linear(rows, lora_a), lora_b)
            return result if bias is None else result + bias[expert_of_row]

        y = gating(project(x[order // case.top_k], w, b, *both[0]))
        outputs = project(y, w_down, b_down, *both[1]) * weights.flatten()[order, None]
        return outputs[order.argsort()].unflatten(0, index.shape).sum(1)

    return forward


def functions(layer: Layer, stock: nn.ModuleDict) -> dict[str, peers.Function]:
    """The contenders with adapters. All read the parameters of `stock`, which holds PEFT's wrapper."""
    case, dtype = layer.case, layer.matrices[0].dtype
    views = partial(adapters.of_experts, stock["experts"], case)

    def ours(backend: str | None) -> peers.Function:
        return deferred(lambda: patched(sharing_weights(stock), backend)["experts"])

    def on_copies(function: peers.Function) -> peers.Function:
        """A grouped GEMM cannot read PEFT's B, whose experts are its innermost axis."""
        cast = partial(Tensor.to, dtype=dtype, memory_format=torch.contiguous_format, copy=True)
        return lambda *inputs: function([(cast(a), cast(b)) for a, b in views()], *inputs)

    contenders = {OURS: ours(None)}
    if gets_extra_row(case, [QWEN3], CASES):
        contenders[TRITON] = ours("triton")
    if gets_extra_row(case, IN_MXFP4, CASES) and quantized.has_mxfp4_form(case):
        contenders[MXFP4] = deferred(lambda: quantized.patched_as(MXFP4, stock, adapters.trained(stock))["experts"])
    contenders[PEFT] = stock["experts"]
    if not layer.is_gpt_oss:
        sonic = routed_peers.sonic(layer)
        contenders[SONIC] = lambda *inputs: sonic(*merged(layer, views()), *inputs)
    contenders[SPLIT] = on_copies(split(layer))
    contenders[COMPILED] = on_copies(peers.compiled(split(layer), fullgraph=False))
    return peers.installed(contenders)


def trials(case: Case, device: str) -> Iterator[Trial]:
    if not routed.has_module(case):
        return
    layer, (_, index, weights) = Layer.random(case, device), routed.route(case, device)
    stock = nn.ModuleDict({"experts": layer.stock()})
    adapters.adapted(stock, case, target_modules=[], target_parameters=adapters.STACKS)
    x = random(case, device, case.tokens, case.hidden).requires_grad_()
    dy, trained = torch.randn_like(x), adapters.trained(stock)
    weights.requires_grad_()
    steps = {
        name: Step(partial(function, x, index, weights), [x, weights, *trained], dy)
        for name, function in functions(layer, stock).items()
    }
    steps[FROZEN] = Step(partial(layer.patched(), x, index, weights), [x, weights], dy)

    def expected(base: Layer) -> list[Tensor]:
        frozen = Layer(case, {name: parameter.float() for name, parameter in base.parameters.items()})
        exact = frozen.with_matrices(*merged(frozen, adapters.of_experts(stock["experts"], case))).exact
        x32, weights32 = (t.detach().float().requires_grad_() for t in (x, weights))
        return Step(partial(exact, x32, index, weights32), [x32, weights32, *trained], dy.float())()

    def expected_in_mxfp4() -> list[Tensor]:
        return expected(layer.with_linear(*map(quantized.rounded, layer.as_linear()[:2])))

    own = {MXFP4: expected_in_mxfp4}
    yield adapters.trial(STEP, steps, partial(expected, layer), own_expected=own, tolerance=TOLERANCE)


def at_usual_rank(*models: Case) -> Callable[[Row], bool]:
    return lambda row: row.case.rank == RANK and is_of(row, *models)


SUITE = Suite(
    name="lora_experts",
    title="LoRA on routed experts",
    about="The same layers and routing as in [their training step](#a-training-step-of-routed-experts), frozen, with "
    "float32 adapters on both stacks through PEFT's `target_parameters`, and then `swiglu.patch`. There is no "
    "autocast. The output and the gradients of the input, the routing weights and the adapters are checked against "
    "float32. The step is timed in an unbroken loop at the power limit, in four turns of 50 ms after 0.5 s that are "
    "not counted. Nothing was tuned on OLMoE or DeepSeek-V2-Lite.\n\n"
    f"`{PEFT}` builds W + BA for every expert at each call, and runs transformers' default on it. `{SONIC}` runs on "
    "W + BA built by one batched GEMM, which is less than PEFT does, and with its search cut short. "
    f"`{SPLIT}` runs each adapter as two grouped GEMMs beside the frozen one, which is unsloth's method in plain "
    f"torch, and `{COMPILED}` is that under `torch.compile`; both first copy the adapters to 16 bits. unsloth itself "
    f"is not timed, nor are axolotl's fused kernels, which search long for each shape. `{FROZEN}` is the patched layer "
    f"with no adapter: the floor for any method. `{MXFP4}` is `patch(mxfp4=True)`, and is checked against the rounded "
    "weights.",
    cases=CASES,
    trials=trials,
    timer=partial(timing.sustained_times, seconds=0.2, rounds=4, warm_up=0.5),
    chart="bars",
    kernels=KERNELS,
    compiling=Compiling(apart=(OURS, FROZEN, TRITON, MXFP4, COMPILED, SONIC), rest=False, nbytes=step_bytes),
    columns=(TRITON, MXFP4),
    targets=[
        Target("The Qwens: 2× the fastest peer", PEERS, 1 / 2, where=at_usual_rank(*QWENS)),
        Target("The Qwens: 4× PEFT", (PEFT,), 1 / 4, where=at_usual_rank(*QWENS)),
        Target("gpt-oss: 1.5× the fastest peer", PEERS, 1 / 1.5, where=at_usual_rank(*GPT_OSS)),
        Target("Every case: no loss to any peer, beyond 2%", PEERS, 1.02),
        Target("In MXFP4: within 25% of the same in 16 bits", (OURS,), 1.25, ours=MXFP4),
        Target("Saved: an eighth of PEFT's", (PEFT,), 1 / 8, metric="saved", where=at_usual_rank(*routed.TUNED)),
    ],
)
