"""`swiglu::gate_up`: y = act(x·Wgᵀ + bg) · (x·Wuᵀ + bu).

The pre-activations are called h. They are packed, or separate, exactly as the weights are, so that each of the
backward's products pairs one h with one weight where it lies.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from swiglu import backends
from swiglu.activation import Activation
from swiglu.layout import rows
from swiglu.ops import elementwise
from swiglu.ops.operator import Operator, Run, Tensors, allocator, present, scatter
from swiglu.ops.products import add_product, linear_gradients, linear_into

# What becomes of h: never written, returned and saved for this op's backward, or returned for the next op to save.
DROP, SAVE, PASS_ON = "drop", "save", "pass_on"


def _shapes(x: Tensor, w: Tensor, layout: str | None) -> tuple[tuple[int, ...], ...]:
    """The shapes of y and of one h."""
    return (*x.shape[:-1], w.shape[0] if layout is None else w.shape[0] // 2), (*x.shape[:-1], w.shape[0])


def _allocate(
    x: Tensor, w: Tensor, w_up: Any, b: Any, b_up: Any, activation: Any, layout: str | None, backend: Any, keep: str
) -> list[Tensor]:
    y_shape, h_shape = _shapes(x, w, layout)
    return [x.new_empty(y_shape), *(x.new_empty(h_shape) for _ in present(w, w_up) if keep != DROP)]


def prepare(
    x: Tensor,
    w: Tensor,
    w_up: Tensor | None,
    b: Tensor | None,
    b_up: Tensor | None,
    activation: Activation,
    layout: str | None,
    backend: str | None,
    keep: str,
) -> Run:
    y_shape, h_shape = _shapes(x, w, layout)
    new_y = allocator(lambda x: x.new_empty(y_shape), x)
    activate = backends.load(backend, x).forward(layout, activation)
    # Left to choose, a back end declines the shapes at which a later one is faster, or cuBLAS and `activate` are.
    fused = backends.first_willing("gate_up", backend, x, layout, activation, backend is None)
    contiguous = x.is_contiguous()

    def new_h(x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x.new_empty(h_shape), None if layout else x.new_empty(h_shape)

    def run(x: Tensor, w: Tensor, w_up: Any, b: Tensor | None, b_up: Tensor | None) -> list[Tensor]:
        y = new_y(x)
        h, h_up = (None, None) if keep == DROP else new_h(x)
        x = x if contiguous else rows(x)  # a copy, if the leading dimensions cannot be merged
        if not fused(x, w, w_up, b, b_up, y, h, h_up):
            if h is None:
                h, h_up = new_h(x)
            linear_into(h, x, w, b)
            if h_up is not None:
                linear_into(h_up, x, w_up, b_up)
            activate(h, h_up, y)
        return [y] if keep == DROP else present(y, h, h_up)

    return run


def _save(ctx: Any, tensors: Tensors, outputs: list[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *(outputs[1:] if ctx.options[-1] == SAVE else ()))


def _gradient(ctx: Any, dy: Tensor | None, dh: Tensor | None = None, dh_up: Tensor | None = None) -> Tensors:
    x, w, w_up, b, b_up, *h = ctx.saved_tensors
    want_x, want_w, want_w_up, want_b, want_b_up = ctx.needs_input_grad[:5]
    if dy is not None:
        layout, backend, _ = ctx.options
        # h is missing when the call could not tell that gradients would follow: under vmap, or in an exported graph.
        h = h or [F.linear(x, weight, bias) for weight, bias in zip(present(w, w_up), (b, b_up), strict=False)]
        wanted = want_x or want_w or want_b, layout is None and (want_x or want_w_up or want_b_up)
        operands = (dy, h[0], h[1] if layout is None else None)
        through_y = scatter(elementwise.backward(operands, ctx.activation, (layout, backend, *wanted)), wanted)
        dh, dh_up = _add(dh, through_y[0]), _add(dh_up, through_y[1])
    dx = None
    if want_x:
        for d, weight in ((dh, w), (dh_up, w_up)):
            if d is not None:
                dx = add_product(dx, d, weight)
    dw, db = linear_gradients(dh, x, want_w, want_b)
    dw_up, db_up = linear_gradients(dh_up, x, want_w_up, want_b_up)
    return None if dx is None else dx.view(x.shape), dw, dw_up, db, db_up


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


forward = Operator(
    "gate_up",
    tensors="Tensor x, Tensor w, Tensor? w_up, Tensor? b, Tensor? b_up",
    options="str? layout, str? backend, str keep",
    returns="Tensor[]",
    prepare=prepare,
    allocate=_allocate,
    save=_save,
    gradient=_gradient,
    per_token=1,
)
