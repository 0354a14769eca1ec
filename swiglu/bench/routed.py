"""One layer of routed experts to measure on: its shapes, random weights and routing, and its result in float32."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swiglu import reference
from swiglu.bench import peers
from swiglu.bench.record import Case, Row, Storage
from swiglu.bench.suite import deferred, patched, random
from swiglu.bench.tables import table
from swiglu.layout import Layout

# transformers stores nearly all experts the first way, and gpt-oss's the second.
PLAIN: Storage = "gate_up"
AS_GPT_OSS: Storage = "interleaved"

QWEN3 = Case(1, 2048, 768, layout=PLAIN, experts=128, top_k=8, model="Qwen3-30B")
QWEN35 = Case(1, 2048, 512, layout=PLAIN, experts=256, top_k=8, model="Qwen3.5-35B")
GPT_OSS_SILU = Case(1, 2880, 2880, layout=PLAIN, experts=32, top_k=4, model="gpt-oss-SiLU")
GPT_OSS = replace(GPT_OSS_SILU, layout=AS_GPT_OSS, model="gpt-oss-20b")
MIXTRAL = Case(1, 4096, 14336, layout=PLAIN, experts=8, top_k=2, model="Mixtral")
OLMOE = Case(1, 2048, 1024, layout=PLAIN, experts=64, top_k=8, model="OLMoE")
DEEPSEEK = Case(1, 2048, 1408, layout=PLAIN, experts=64, top_k=6, model="DeepSeek-V2-Lite")

TUNED = QWEN3, QWEN35, GPT_OSS_SILU, GPT_OSS
MODELS = *TUNED, MIXTRAL, OLMOE, DEEPSEEK
MODELS_TABLE = table(
    ["Model", "Hidden", "Width", "Experts", "Top-k"],
    [[case.model, *map(str, (case.hidden, case.width, case.experts, case.top_k))] for case in MODELS],
)


def cases(models: Iterable[Case], *token_counts: int) -> list[Case]:
    return [replace(model, tokens=tokens) for model in models for tokens in token_counts]


def is_of(row: Row, *models: Case) -> bool:
    return any(row.case.model == model.model for model in models)


def has_module(case: Case) -> bool:
    """Whether transformers stores any experts in this case's layout. The other layouts have no rows."""
    return case.layout in (PLAIN, AS_GPT_OSS)


def triton_alone(case: Case) -> bool:
    """To keep the benchmark short, the Triton backend is timed at the three main shapes, and at a user's own."""
    return case.model in ("", QWEN3.model, QWEN35.model, GPT_OSS_SILU.model)


class Routing(NamedTuple):
    """A router's result. `chosen` indexes the top-k of `logits`, and `weights` is their softmax."""

    logits: Tensor
    chosen: Tensor
    weights: Tensor


def route(case: Case, device: str) -> Routing:
    """Uneven routing, which is the same in every run: a logit is an expert's popularity plus a token's noise."""
    generator = torch.Generator().manual_seed(0)
    popularity = 0.5 * torch.randn(case.experts, generator=generator)
    scores = popularity + torch.randn(case.tokens, case.experts, generator=generator)
    top, index = scores.topk(case.top_k)
    # The gap below the chosen experts leaves no tie for rounding to make, so every top-k picks the same ones.
    logits = (scores - 1).scatter(1, index, top).to(getattr(torch, case.dtype))
    weights = logits.gather(1, index).float().softmax(-1).to(logits.dtype)
    return Routing(logits.to(device), index.to(device), weights.to(device))


@dataclass
class Layer:
    """The parameters of a case's experts, under transformers' names and in its storage. Contenders share them."""

    case: Case
    parameters: dict[str, Tensor]

    @classmethod
    def random(cls, case: Case, device: str) -> "Layer":
        shapes = {name: parameter.shape for name, parameter in _empty_module(case).named_parameters()}
        scales = {"gate_up_proj": case.hidden**-0.5, "down_proj": case.width**-0.5}
        values = {name: random(case, device, *shape, scale=scales.get(name, 0.2)) for name, shape in shapes.items()}
        return cls(case, {name: nn.Parameter(value) for name, value in values.items()})

    @property
    def is_gpt_oss(self) -> bool:
        return self.case.layout == AS_GPT_OSS

    @property
    def layout(self) -> Layout:
        return "interleaved" if self.is_gpt_oss else "gate_up"

    @property
    def activation(self) -> str:
        return "gpt_oss" if self.is_gpt_oss else "silu"

    @property
    def matrices(self) -> list[Tensor]:
        return [self.parameters["gate_up_proj"], self.parameters["down_proj"]]

    def as_linear(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Views of the operands as `swiglu.experts` takes them: w, w_down, b and b_down."""
        w, w_down = (matrix.mT if self.is_gpt_oss else matrix for matrix in self.matrices)
        return w, w_down, self.parameters.get("gate_up_proj_bias"), self.parameters.get("down_proj_bias")

    def stock(self, implementation: str = "grouped_mm") -> nn.Module:
        """transformers' module, which is called as (x, index, weights)."""
        module = _empty_module(self.case, implementation)
        for name, parameter in self.parameters.items():
            setattr(module, name, parameter)
        return module

    def patched(self, backend: str | None = None) -> peers.Function:
        return deferred(lambda: patched(nn.ModuleDict({"experts": self.stock()}), backend)["experts"])

    def with_matrices(self, w: Tensor, w_down: Tensor) -> "Layer":
        return Layer(self.case, self.parameters | {"gate_up_proj": w, "down_proj": w_down})

    def with_linear(self, w: Tensor, w_down: Tensor) -> "Layer":
        """The same for stacks that are [expert, out, in], as `as_linear` gives them."""
        return self.with_matrices(w.mT, w_down.mT) if self.is_gpt_oss else self.with_matrices(w, w_down)

    def upcast(self) -> "Layer":
        return Layer(self.case, {name: nn.Parameter(p.detach().float()) for name, p in self.parameters.items()})

    def exact(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """The layer in float32, one expert at a time."""
        order = index.flatten().argsort()
        groups = x.float()[order // self.case.top_k].split(index.flatten().bincount().tolist())
        # Indexing would make autograd fill a whole stack with zeros for each expert, and `unbind` does not.
        stacks = [[None] * len(groups) if stack is None else stack.unbind() for stack in self.as_linear()]
        outputs = []
        for rows, *operands in zip(groups, *stacks, strict=False):
            if len(rows):
                w, w_down, b, b_down = (None if operand is None else operand.float() for operand in operands)
                assert w is not None and w_down is not None
                y = reference.swiglu_packed(F.linear(rows, w, b), layout=self.layout, activation=self.activation)
                outputs.append(F.linear(y, w_down, b_down))
        return (torch.cat(outputs)[order.argsort()].unflatten(0, index.shape) * weights[..., None]).sum(1)


def run_with(experts: Any, function: peers.Function) -> None:
    """Have a module of experts call `function(w, w_down, x, index, weights)`.

    The weights are read at each call, since PEFT puts W + BA in their place just for it.
    """
    experts = experts.get_base_layer() if hasattr(experts, "get_base_layer") else experts
    experts.forward = lambda *inputs: function(experts.gate_up_proj, experts.down_proj, *inputs)


def _empty_module(case: Case, implementation: str = "grouped_mm") -> nn.Module:
    if case.layout == AS_GPT_OSS:
        source = import_module("transformers.models.gpt_oss.modeling_gpt_oss")
        kind, config = source.GptOssExperts, source.GptOssConfig
        sizes = {"intermediate_size": case.width, "num_local_experts": case.experts}
    else:
        source = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
        kind, config = source.Qwen3MoeExperts, source.Qwen3MoeConfig
        sizes = {"moe_intermediate_size": case.width, "num_experts": case.experts}
    with torch.device("meta"):
        return kind(config(hidden_size=case.hidden, experts_implementation=implementation, **sizes))
