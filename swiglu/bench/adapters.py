"""What the LoRA suites share: PEFT's adapters on a module, and a training step of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from swiglu.bench import timing
from swiglu.bench.record import Case
from swiglu.bench.suite import Call, Module, Trial

PEFT = "PEFT"
RANK = 16
ALPHA = 8  # This is PEFT's default.
STACKS = ["experts.gate_up_proj", "experts.down_proj"]  # These are the `target_parameters` of routed experts.


def scale(case: Case) -> float:
    return ALPHA / case.rank


def adapted(module: Module, case: Case, **options: Any) -> Module:
    """`module`, now frozen and with float32 adapters. `options` name their targets, and go to `LoraConfig`.

    PEFT starts B at zero, where a contender that ignored the adapters would be nearly right. So B is drawn too, at a
    size at which an adapter adds about a third as much as its projection.
    """
    peft = import_module("peft")
    with torch.device(next(module.parameters()).device):  # PEFT would otherwise draw every A on the host.
        peft.get_peft_model(module, peft.LoraConfig(r=case.rank, lora_alpha=ALPHA, **options))
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.5 / scale(case) * case.rank**-0.5)
    return module


def trained(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def of_experts(wrapper: Any, case: Case) -> list[tuple[Tensor, Tensor]]:
    """Views of gate-up's adapter and of down's, each as a [expert, rank, in] and b [expert, out, rank].

    `wrapper` is what PEFT put in the place of a module of experts: one wrapper for each stack, nested.
    """
    pairs = {}
    for layer in (wrapper, wrapper.base_layer):
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        a, b = a.unflatten(0, (case.experts, -1)), b.unflatten(1, (-1, case.experts)).permute(2, 0, 1)
        pairs[layer.parameter_name] = a, b
    both = [pairs["gate_up_proj"], pairs["down_proj"]]
    # Before 0.19.1, PEFT took some stacks' outputs for their inputs. At most one of the two stacks is square.
    is_swapped = [a.shape[-1] for a, _ in both] != [case.hidden, case.width]
    return [(b.mT, a.mT) for a, b in both] if is_swapped else both


def autocast(case: Case, device: str) -> torch.autocast:
    """To be entered for each forward pass. Around many steps it would cast each adapter only once."""
    return torch.autocast(device, getattr(torch, case.dtype), enabled=case.itemsize == 2)


@dataclass
class Step:
    """Forward and backward. A call returns the output, and then the gradient of each of `leaves`."""

    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor]
    dy: Tensor

    def backward(self, y: Tensor) -> list[Tensor]:
        return timing.backward_and_clear(y, self.dy, self.leaves)

    def __call__(self) -> list[Tensor]:
        y = self.forward()
        return [y.detach(), *self.backward(y)]


def trial(op: str, steps: dict[str, Step], expected: Call, **options: Any) -> Trial:
    """The steps as one row, with their memory. `options` go to `Trial`."""

    def memory(name: str) -> timing.Memory:
        return timing.step_memory(steps[name].forward, steps[name].backward)

    return Trial(op, dict(steps), expected, memory=memory, **options)
