"""`swiglu::down`: the MLP's second autograd node, out = y·Wdᵀ + bd.

It is handed both y and the pre-activations h that y came from, multiplies with y, and saves only h. Its backward
rebuilds y on the way to h's gradient. As a node of its own, it lets go of h before the gate-up node's products run.
"""

from typing import Any

import torch
from torch import Tensor

from swiglu import backends
from swiglu.activation import Activation
from swiglu.layout import rows
from swiglu.ops.operator import Operator, Run, Tensors, present, scatter
from swiglu.ops.products import linear_gradients, linear_into, matrix


def _allocate(y: Tensor, h: Tensor, h_up: Tensor | None, w_down: Tensor, *_: Any) -> Tensor:
    return y.new_empty((*y.shape[:-1], w_down.shape[0]))


def _run(y: Tensor, h: Tensor, h_up: Tensor | None, w_down: Tensor, b_down: Tensor | None) -> Tensor:
    return linear_into(_allocate(y, h, h_up, w_down), y, w_down, b_down)


def _gradient(ctx: Any, d_out: Tensor) -> Tensors:
    want_w, want_b = ctx.needs_input_grad[3:5]
    gradients = list(backward((d_out, *ctx.saved_tensors), ctx.activation, (*ctx.options, want_w)))
    # Unless the graph is retained, this frees h before the weight gradient is allocated: the step's peak is here.
    ctx.maybe_clear_saved_tensors()
    y = gradients.pop() if want_w else None
    dh, dh_up = (*gradients, None)[:2]
    return None, dh, dh_up, *linear_gradients(d_out, y, want_w, want_b)


forward = Operator(
    "down",
    tensors="Tensor y, Tensor h, Tensor? h_up, Tensor w_down, Tensor? b_down",
    options="str? layout, str? backend",
    returns="Tensor",
    prepare=lambda *args: _run,
    allocate=_allocate,
    save=lambda ctx, tensors, output: ctx.save_for_backward(*tensors[1:4]),
    gradient=_gradient,
    per_token=3,
)


def _new_y(h: Tensor, w_down: Tensor) -> Tensor:
    return h.new_empty((*h.shape[:-1], w_down.shape[1]))


def _allocate_backward(d_out: Tensor, h: Tensor, h_up: Tensor | None, w_down: Tensor, *options: Any) -> list[Tensor]:
    """h's gradient, then y if the last option wants it."""
    dh = [t.new_empty(t.shape) for t in present(h, h_up)]
    return [*dh, _new_y(h, w_down)] if options[-1] else dh


def backward_launcher(like: Tensor, activation: Activation, layout: str | None, backend: str | None) -> Run:
    """A launcher that writes the last three of `(d_out, w_down, h, h_up, dh, dh_up, y)`. dh may be h, and y None."""
    elementwise = backends.load(backend, like).backward(layout, activation)
    fused = backends.first_willing("down_backward", backend, like, layout, activation, backend is None)

    def launch(d_out: Tensor, w_down: Tensor, h: Tensor, h_up: Any, dh: Tensor, dh_up: Any, y: Tensor | None) -> None:
        if not fused(d_out, w_down, h, h_up, dh, dh_up, y):
            dy = _new_y(h, w_down) if y is None else y  # each element of y will take the place of its gradient
            torch.mm(matrix(d_out), matrix(w_down), out=rows(dy))
            elementwise(dy, h, h_up, dh, dh_up, y)

    return launch


def _prepare_backward(
    d_out: Tensor,
    h: Tensor,
    h_up: Tensor | None,
    w_down: Tensor,
    activation: Activation,
    layout: str | None,
    backend: str | None,
    want_y: bool,
) -> Run:
    launch = backward_launcher(h, activation, layout, backend)

    def run(d_out: Tensor, h: Tensor, h_up: Tensor | None, w_down: Tensor) -> list[Tensor]:
        outputs = _allocate_backward(d_out, h, h_up, w_down, want_y)
        launch(d_out.contiguous(), w_down, h, h_up, *scatter(outputs, (True, layout is None, want_y)))
        return outputs

    return run


backward = Operator(
    "down_backward",
    tensors="Tensor d_out, Tensor h, Tensor? h_up, Tensor w_down",
    options="str? layout, str? backend, bool want_y",
    returns="Tensor[]",
    prepare=_prepare_backward,
    allocate=_allocate_backward,
    per_token=3,
)
