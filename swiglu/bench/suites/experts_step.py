"""One training step of a layer's routed experts, through `patch`: its time and its memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from swiglu.bench import peers, routed, routed_peers, timing
from swiglu.bench.fingerprint import KERNELS
from swiglu.bench.record import OURS, TRITON, Case, Row
from swiglu.bench.routed import Layer, is_of
from swiglu.bench.routed_peers import COMPILED, GROUPED_MM, LIGER, SONIC
from swiglu.bench.suite import Compiling, Suite, Trial, random
from swiglu.bench.targets import Target

STEP = "step"
PEERS = GROUPED_MM, COMPILED, SONIC, LIGER
TOLERANCE = 0.03  # Liger sums the routing weights' gradient with atomics in 16 bits, which can cost over 1%.


@dataclass
class Step:
    """Forward and backward of `function(x, index, weights)`. Returns the output and the gradients that are checked."""

    function: peers.Function
    layer: Layer
    x: Tensor
    index: Tensor
    weights: Tensor
    dy: Tensor

    def forward(self) -> Tensor:
        return self.function(self.x, self.index, self.weights)

    def backward(self, y: Tensor) -> list[Tensor]:
        """As a training loop does it. The biases' gradients come last."""
        leaves = dict.fromkeys([self.x, self.weights, *self.layer.matrices, *self.layer.parameters.values()])
        return timing.backward_and_clear(y, self.dy, leaves)

    def __call__(self) -> Sequence[Tensor]:
        y = self.forward()
        # transformers sums a bias's gradient in 16 bits, so its error grows with the tokens, and it is not checked.
        return [y.detach(), *self.backward(y)[:4]]


def functions(layer: Layer) -> dict[str, peers.Function]:
    contenders = {OURS: layer.patched()}
    if routed.triton_alone(layer.case):
        contenders[TRITON] = layer.patched("triton")
    contenders[GROUPED_MM] = layer.stock()
    stock = layer.stock()
    contenders[COMPILED] = peers.compiled(lambda x, index, weights: stock(x, index, weights), fullgraph=False)
    if not layer.is_gpt_oss:
        contenders[SONIC] = partial(routed_peers.sonic(layer), *layer.matrices)
        contenders[LIGER] = partial(routed_peers.liger, *layer.matrices)
    return peers.installed(contenders)


def trials(case: Case, device: str) -> Iterator[Trial]:
    if not routed.has_module(case):
        return
    layer, (_, index, weights) = Layer.random(case, device), routed.route(case, device)
    x = random(case, device, case.tokens, case.hidden).requires_grad_()
    dy = torch.randn_like(x)
    steps = {name: Step(f, layer, x, index, weights.requires_grad_(), dy) for name, f in functions(layer).items()}

    def expected() -> Sequence[Tensor]:
        upcast, (x32, weights32) = layer.upcast(), (t.detach().float().requires_grad_() for t in (x, weights))
        return Step(upcast.exact, upcast, x32, index, weights32, dy.float())()

    def memory(name: str) -> timing.Memory:
        return timing.step_memory(steps[name].forward, steps[name].backward)

    yield Trial(STEP, dict(steps), expected, memory=memory, tolerance=TOLERANCE)


def step_bytes(case: Case) -> int:
    """About what the hungriest contender holds: the weights, their gradients, a copy of one, and the activations."""
    per_choice = case.itemsize * (6 * case.width + 4 * case.hidden)
    return 8 * case.experts * case.expert_bytes // 3 + case.tokens * case.top_k * per_choice


def tuned(row: Row) -> bool:
    return is_of(row, *routed.TUNED)


SUITE = Suite(
    name="experts_step",
    title="A training step of routed experts",
    about="One layer's experts in transformers' own module, after `swiglu.patch`: forward and `backward`, with "
    "gradients for the input, the routing weights and all parameters. It is timed in an unbroken loop at the power "
    "limit, in four turns of 70 ms after 0.6 s that are not counted. Weights are random, and routing is uneven: a "
    "logit is a token's unit normal noise plus an expert's popularity, of half that spread.\n\n"
    f"{routed.MODELS_TABLE}\n\n"
    "`gpt-oss-20b` is `GptOssExperts` as it ships: transposed, interleaved, with biases and clamps, which SonicMoE and "
    "Liger cannot compute. The others are `Qwen3MoeExperts` at each model's sizes, so `gpt-oss-SiLU` has plain SiLU "
    'and the default storage. Nothing was tuned on the last two. `swiglu triton` is `patch(backend="triton")`, the '
    "kernels that run without the `cute` extra.\n\n"
    f"`{GROUPED_MM}` is transformers' default, and `{COMPILED}` is that under `torch.compile`. **The searches of "
    "SonicMoE and Liger are cut short**, as each takes minutes for every shape, so both could be faster than they are "
    "here. SonicMoE runs quack's GEMMs in their default configuration, and picks among three of its own configs to "
    "combine a token's rows. Liger picks between two of its own for each kernel. Both pick at 8192 tokens.\n\n"
    "The output and all gradients but the biases' are checked against float32. Saved and working memory are defined as "
    "for the MLP. At gpt-oss's sizes the pre-activations alone are more than a quarter of what transformers saves.",
    cases=routed.cases(routed.MODELS, 8192, 2048),
    trials=trials,
    timer=partial(timing.sustained_times, seconds=0.28, rounds=4, warm_up=0.6),
    chart="bars",
    kernels=KERNELS,
    compiling=Compiling(apart=(OURS, TRITON, COMPILED, SONIC, LIGER), rest=False, nbytes=step_bytes),
    targets=[
        Target(
            "The Qwens: 1.3× the fastest peer",
            PEERS,
            1 / 1.3,
            where=lambda row: is_of(row, routed.QWEN3, routed.QWEN35),
        ),
        Target(
            "gpt-oss: 1.2× the fastest peer",
            PEERS,
            1 / 1.2,
            where=lambda row: is_of(row, routed.GPT_OSS_SILU, routed.GPT_OSS),
        ),
        Target("Other shapes: no loss to any peer, beyond 2%", PEERS, 1.02, where=lambda row: not tuned(row)),
        Target("Saved: a quarter of transformers'", (GROUPED_MM,), 1 / 4, metric="saved", where=tuned),
        Target("Saved: as little as SonicMoE and Liger, to 1 MiB", (SONIC, LIGER), slack=1, metric="saved"),
        Target("No more working memory than SonicMoE", (SONIC,), metric="working"),
    ],
)
