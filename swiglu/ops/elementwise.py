"""`swiglu::swiglu` and its backward, for separate and packed inputs alike. Only the inputs are saved."""

from typing import Any

import torch
from torch import Tensor

from swiglu import backends
from swiglu.activation import Activation
from swiglu.ops.operator import Operator, Run, Tensors, allocator, present, scatter


def _allocate(x: Tensor, layout: str | None) -> Tensor:
    # Separate inputs give y the gate's memory order, as torch's own elementwise ops do.
    return torch.empty_like(x) if layout is None else x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _prepare(x: Tensor, x_up: Tensor | None, activation: Activation, layout: str | None, backend: str | None) -> Run:
    allocate = allocator(lambda x: _allocate(x, layout), x)
    kernel = backends.load(backend, x).forward(layout, activation)

    def run(x: Tensor, x_up: Tensor | None) -> Tensor:
        kernel(x, x_up, y := allocate(x))
        return y

    return run


def _gradient(ctx: Any, dy: Tensor) -> Tensors:
    wanted = ctx.needs_input_grad[:2]
    return scatter(backward((dy, *ctx.saved_tensors), ctx.activation, (*ctx.options, *wanted)), wanted)


forward = Operator(
    "swiglu",
    tensors="Tensor x, Tensor? x_up",
    options="str? layout, str? backend",
    returns="Tensor",
    prepare=_prepare,
    allocate=lambda x, x_up, activation, layout, backend: _allocate(x, layout),
    save=lambda ctx, tensors, output: ctx.save_for_backward(*tensors),
    gradient=_gradient,
    per_token=2,
)


def _gradients_like(x: Tensor, x_up: Tensor | None, want_x: bool, want_up: bool) -> tuple[Tensor | None, ...]:
    if x_up is None:
        return x.new_empty(x.shape), None
    return torch.empty_like(x) if want_x else None, torch.empty_like(x_up) if want_up else None


def _prepare_backward(
    dy: Tensor, x: Tensor, x_up: Any, activation: Activation, layout: str | None, backend: str | None, *wanted: bool
) -> Run:
    kernel = backends.load(backend, x).backward(layout, activation)

    def run(dy: Tensor, x: Tensor, x_up: Tensor | None) -> list[Tensor]:
        dx, dx_up = _gradients_like(x, x_up, *wanted)
        kernel(dy, x, x_up, dx, dx_up, None)
        return present(dx, dx_up)

    return run


backward = Operator(
    "swiglu_backward",
    tensors="Tensor dy, Tensor x, Tensor? x_up",
    options="str? layout, str? backend, bool want_x, bool want_up",
    returns="Tensor[]",
    prepare=_prepare_backward,
    allocate=lambda dy, x, x_up, *options: present(*_gradients_like(x, x_up, *options[-2:])),
    per_token=3,
)
