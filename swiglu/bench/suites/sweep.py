"""Every feature of `patch` on shapes that nothing was tuned for, eager and compiled, with the host's time included."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from swiglu.bench import adapters, peers, quantized, routed, timing
from swiglu.bench.adapters import RANK, Step
from swiglu.bench.fingerprint import KERNELS
from swiglu.bench.record import FP8, MXFP4, OURS, Case
from swiglu.bench.suite import Call, Compiling, Suite, Trial, deferred, in_float32, patched, random, sharing_weights
from swiglu.bench.suites import experts_step, flex_mlp, lora_mlp, mlp
from swiglu.bench.suites.mlp import CHECKPOINTED, STEP
from swiglu.bench.suites.model import STOCK
from swiglu.bench.targets import TIE, Target

INFERENCE, LORA = "inference", "LoRA step"
FORMATS = {INFERENCE: (FP8, MXFP4), LORA: (MXFP4,)}
MODELS = Case(1, 2304, 5760), Case(1, 1536, 512, layout=routed.PLAIN, experts=40, top_k=8, model="Granite-3B")
DECODING, PROMPT, BATCH = 3, 150, 3000
CASES = routed.cases(MODELS, DECODING, PROMPT, BATCH)


def model_and_inputs(case: Case, device: str) -> tuple[nn.ModuleDict, list[Tensor]]:
    """The model has one child, which is called with these inputs. The first of them is x."""
    if case.experts:
        x, (_, index, weights) = random(case, device, case.tokens, case.hidden), routed.route(case, device)
        return nn.ModuleDict({"experts": routed.Layer.random(case, device).stock()}), [x, index, weights]
    (x, w_down, *gate_and_up), _ = mlp.operands(case, device)
    return nn.ModuleDict({"mlp": peers.LlamaMLP(gate_and_up[0], gate_and_up[1], w_down)}), [x.detach()]


def with_adapters(model: nn.ModuleDict, case: Case) -> nn.ModuleDict:
    targets = [] if case.experts else lora_mlp.projections(model["mlp"])
    stacks = adapters.STACKS if case.experts else None
    return adapters.adapted(model, replace(case, rank=RANK), target_modules=targets, target_parameters=stacks)


def call_of(op: str, model: nn.ModuleDict, inputs: Sequence[Tensor], dy: Tensor, is_compiled: bool = False) -> Call:
    (child,) = model.children()
    function = peers.checkpointed(child) if op == CHECKPOINTED else lambda *inputs: child(*inputs)
    function = peers.compiled(function, fullgraph=False) if is_compiled else function
    if op == INFERENCE:
        return partial(function, *inputs)
    x = inputs[0].detach().requires_grad_()
    return Step(partial(function, x, *inputs[1:]), [x, *adapters.trained(model)], dy)


def trial(op: str, model: nn.ModuleDict, inputs: Sequence[Tensor], case: Case, is_compiled: bool) -> Trial:
    dy, shared = torch.randn_like(inputs[0]), adapters.trained(model) if op == LORA else ()
    models: dict[str, Callable[[], nn.ModuleDict]] = {OURS: lambda: patched(sharing_weights(model))}
    if quantized.has_mxfp4_form(case):
        models |= {name: partial(quantized.patched_as, name, model, shared) for name in FORMATS.get(op, ())}
    models[STOCK] = lambda: model

    def contender(make: Callable[[], nn.ModuleDict]) -> Call:
        return deferred(lambda: call_of(op, make(), inputs, dy, is_compiled))

    def expected(is_rounded: bool) -> object:
        exact = in_float32(model)
        for name, weight in exact.named_parameters():
            if is_rounded and name.endswith(("_proj", "weight")) and "lora_" not in name:
                weight.data = quantized.rounded(weight.data)
        with torch.set_grad_enabled(op != INFERENCE):
            return call_of(op, exact, [t.float() if t.is_floating_point() else t for t in inputs], dy.float())()

    return Trial(
        f"{op}, compiled" if is_compiled else op,
        {name: contender(make) for name, make in models.items()},
        partial(expected, is_rounded=False),
        tolerance=experts_step.TOLERANCE,
        own_expected={MXFP4: partial(expected, is_rounded=True)},
        own_tolerance={FP8: flex_mlp.TOLERANCE},
        context=partial(torch.set_grad_enabled, op != INFERENCE),
    )


def trials(case: Case, device: str) -> Iterator[Trial]:
    if case.layout != (routed.PLAIN if case.experts else "separate"):
        return
    model, inputs = model_and_inputs(case, device)
    for op in (INFERENCE,) if case.tokens <= DECODING else (INFERENCE, STEP, CHECKPOINTED, LORA):
        own = with_adapters(sharing_weights(model), case) if op == LORA else model
        yield trial(op, own, inputs, case, is_compiled=False)
        # torch.compile traces PEFT's experts again at each call until it gives up, so it has no time to compare with.
        if op == INFERENCE or (case.tokens >= BATCH and not (op == LORA and case.experts)):
            torch.compiler.reset()  # Contenders share their code, and would soon reach the limit on recompilations.
            yield trial(op, own, inputs, case, is_compiled=True)


SUITE = Suite(
    name="sweep",
    title="Every feature on untuned shapes",
    about="One small layer as a user calls it, with no CUDA graph: a Llama MLP of MiniCPM's size, and Qwen's module of "
    "experts with Granite 3B's sizes, 1536 → 512 and 8 of 40. A time is that of a call in a tight loop, so it is the "
    "host's or the GPU's, whichever is longer. **At these sizes it is mostly the host's, so this is the package's "
    f"worst case.** `{STOCK}` is the module unpatched, in bfloat16, and the others are `patch` in each format. A "
    "compiled row has every contender under `torch.compile`, whose own cost per call a whole model pays only once. "
    f"`{LORA}` has PEFT's adapters of rank {RANK} in float32, without autocast. Outputs and gradients are checked "
    "against float32.",
    cases=CASES,
    trials=trials,
    timer=partial(timing.wall_times, seconds=0.04, rounds=8),
    kernels=KERNELS,
    compiling=Compiling(apart=(OURS, FP8, MXFP4, STOCK), rest=False),
    columns=(FP8, MXFP4),
    targets=[
        Target(f"In {format}: no loss to stock, beyond {TIE:.0%}", (STOCK,), 1 + TIE, ours=name)
        for name, format in {OURS: "16 bits", **quantized.FORMATS}.items()
    ],
)
