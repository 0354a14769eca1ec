"""One LoRA training step of the MLP, through PEFT and `patch`: its time and its memory."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from swiglu.bench import adapters, peers, timing
from swiglu.bench.adapters import PEFT, RANK, Step
from swiglu.bench.fingerprint import KERNELS
from swiglu.bench.record import FROZEN, OURS, Case, Row
from swiglu.bench.suite import TOLERANCE, Compiling, Suite, Trial, gets_extra_row, in_float32, patched, sharing_weights
from swiglu.bench.suites import mlp
from swiglu.bench.targets import Target

LIGER, COMPILED = "Liger", "torch.compile"
PEERS = PEFT, LIGER, COMPILED
STEP, WITH_DROPOUT, QLORA = mlp.STEP, "step with dropout", "QLoRA step"
DROPOUT = 0.05
# Contenders draw masks of their own, so only gross errors can be told. Dropout alone moves A's gradient by a quarter.
DROPOUT_TOLERANCE = 0.4

LLAMA, SMALL = Case(4096, 4096, 14336, rank=RANK), Case(4096, 1024, 3072, rank=RANK)
CASES = [
    LLAMA,
    SMALL,
    replace(LLAMA, rank=64),
    replace(LLAMA, tokens=512),
    Case(2048, 2560, 9728, rank=RANK),
    Case(4096, 3072, 8192, layout="gate_up", rank=RANK),
]


def projections(module: nn.Module) -> list[str]:
    """The names of gate and up, or of their packed projection, and then of down."""
    return [name for name, _ in module.named_children() if name.endswith("_proj")]


def with_liger(module: nn.Module, case: Case) -> peers.Function:
    """What Liger's patch makes of an MLP: its activation between the projections, which are called as modules."""
    *gate_up, down = map(module.get_submodule, projections(module))
    activation = peers.liger(case.layout)
    return lambda x: down(activation(*[projection(x) for projection in gate_up]))


def in_four_bits(base: nn.Module) -> nn.Module:
    """A copy whose projections are bitsandbytes' NF4, as transformers loads them."""
    layers = import_module("bitsandbytes.nn")
    module: Any = sharing_weights(base)
    for name in projections(module):
        weight = getattr(module, name).weight.detach()
        layer = layers.Linear4bit(*weight.mT.shape, False, weight.dtype, quant_type="nf4", device="meta")
        layer.weight = layers.Params4bit(weight, False, quant_type="nf4", module=layer).to(weight.device)
        setattr(module, name, layer)
    module.is_loaded_in_4bit = True  # PEFT chooses its layers by this.
    return module


def expanded(module: nn.Module) -> nn.Module:
    """A copy in which a plain layer with the same values stands for each 4-bit one."""
    plain = {}
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and (state := getattr(layer.weight, "quant_state", None)) is not None:
            weight = import_module("bitsandbytes.functional").dequantize_4bit(layer.weight.data, state)
            plain[id(layer)] = peers.linear(weight).requires_grad_(False)
    return copy.deepcopy(module, plain)


def trial(op: str, base: nn.Module, case: Case, x: Tensor, dy: Tensor) -> Trial:
    dropout = DROPOUT if op == WITH_DROPOUT else 0.0
    stock = adapters.adapted(sharing_weights(base), case, target_modules=projections(base), lora_dropout=dropout)

    def step(make: Callable[[], peers.Function], owner: nn.Module = stock) -> Step:
        function = cache(make)  # It waits for the first call, so that a failure leaves out only this contender.

        def forward() -> Tensor:
            with adapters.autocast(case, x.device.type):
                return function()(x)

        return Step(forward, [x, *adapters.trained(owner)], dy)

    steps = {OURS: step(lambda: patched(sharing_weights(stock))), PEFT: step(lambda: stock)}
    steps[LIGER] = step(partial(with_liger, stock, case))
    if op != QLORA:
        steps[COMPILED] = step(lambda: peers.compiled(lambda x: stock(x), fullgraph=False))
    if not dropout:
        steps[FROZEN] = step(lambda: patched(sharing_weights(base)), base)

    def expected() -> list[Tensor]:
        exact, x32 = in_float32(expanded(stock)).eval(), x.detach().float().requires_grad_()
        return Step(partial(exact, x32), [x32, *adapters.trained(exact)], dy.float())()

    tolerance = DROPOUT_TOLERANCE if dropout else 2 * TOLERANCE[case.dtype]  # PEFT rounds twice as often as an MLP.
    return adapters.trial(op, peers.installed(steps), expected, tolerance=tolerance)


def trials(case: Case, device: str) -> Iterator[Trial]:
    if case.layout not in ("separate", "gate_up"):  # Llama and Phi-3 store their weights so, and others have no rows.
        return
    (x, w_down, *weights), dy = mlp.operands(case, device)
    kind: Any = peers.LlamaMLP if case.layout == "separate" else peers.Phi3MLP
    base = kind(*weights, w_down).requires_grad_(False)
    yield trial(STEP, base, case, x, dy)
    if gets_extra_row(case, [LLAMA], CASES):
        yield trial(WITH_DROPOUT, base, case, x, dy)
        if peers.has(QLORA):
            yield trial(QLORA, in_four_bits(base), case, x, dy)


def step_of(*cases: Case) -> Callable[[Row], bool]:
    return lambda row: row.op == STEP and row.case in cases


SUITE = Suite(
    name="lora_mlp",
    title="LoRA on the MLP",
    about="A frozen Llama MLP with adapters on every projection, added by `get_peft_model` with its default settings, "
    "and then `swiglu.patch`. The adapters are float32, and B is random. `step` is forward under autocast and "
    "`backward`, with gradients for the input and the adapters; those and the output are checked against float32. It "
    "is timed in an unbroken loop at the power limit, in five turns of 70 ms after 0.5 s that are not counted. The "
    "`gate_up` case is Phi-3's MLP. Nothing was tuned on it, or on 2560 → 9728.\n\n"
    f"`{PEFT}` is the module unpatched, `{LIGER}` is that with Liger's activation, and `{COMPILED}` is that compiled. "
    f"`{FROZEN}` is the patched MLP with no adapter and only the input's gradient: the floor for any method. "
    f"`{WITH_DROPOUT}` has `lora_dropout={DROPOUT}`; each contender draws its own masks, so its results need only be "
    f"within {DROPOUT_TOLERANCE:.0%} of those without dropout. `{QLORA}` has an NF4 base, and is timed where "
    "bitsandbytes is installed. Saved and working memory are defined as for the MLP.",
    cases=CASES,
    trials=trials,
    timer=partial(timing.sustained_times, seconds=0.35, warm_up=0.5),
    chart="bars",
    kernels=KERNELS,
    compiling=Compiling(apart=(OURS, COMPILED)),
    targets=[
        Target("4096 → 14336: within 10% of the frozen MLP", (FROZEN,), 1.1, where=step_of(LLAMA)),
        Target("4096 → 14336: 1.4× Liger", (LIGER,), 1 / 1.4, where=step_of(LLAMA)),
        Target("4096 → 14336: ahead of torch.compile", (COMPILED,), where=step_of(LLAMA)),
        Target("1024 → 3072: 2× PEFT", (PEFT,), 1 / 2, where=step_of(SMALL)),
        Target("Every case: no loss to any peer, beyond 2%", PEERS, 1.02),
        Target("Saved: half of PEFT's", (PEFT,), 1 / 2, metric="saved", where=step_of(LLAMA, SMALL)),
    ],
)
