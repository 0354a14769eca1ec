"""`swiglu::mlp_recompute`: the whole MLP, saving only its inputs and never holding all of the pre-activations.

Forward works through chunks of tokens. Backward works through chunks of the intermediate width instead: a chunk's rows
of each weight gradient are then one complete product over all tokens, rounded once, and the only sum across chunks is
the input's gradient, which is kept in float32.

Each chunk's rows of the two weights are copied side by side, so that one product adds to that float32 sum and not two.
On an H100 the copies cost less than they save: the step is 2 to 5% faster.
"""

from typing import Any

import torch
from torch import Tensor

from swiglu import backends
from swiglu.activation import Activation
from swiglu.layout import rows, split
from swiglu.ops import down, gate_up
from swiglu.ops.operator import Operator, Run, Tensors, present, scatter
from swiglu.ops.products import add_product_unrounded, linear_into, matrix

# Backward takes this many columns at a time, whatever the token count, since the copies of the weights count too.
# Thinner chunks would make the products wait for memory.
COLUMNS = 2048
# Forward takes as many tokens as make a y of 32 MiB in 16 bits, and likewise no fewer than MIN_TOKENS.
ELEMENTS = 2**24
MIN_TOKENS = 2048
TILE = 256


def _chunks(size: int, most: int) -> list[slice]:
    """Near-equal parts of one side of y, in whole tiles."""
    most -= most % TILE
    count = max(1, -(-size // most))
    step = max(1, -(-size // (count * TILE))) * TILE
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]


def _allocate(x: Tensor, w: Tensor, w_up: Any, b: Any, b_up: Any, w_down: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w_down.shape[0]))


def _prepare(
    x: Tensor,
    w: Tensor,
    w_up: Tensor | None,
    b: Tensor | None,
    b_up: Tensor | None,
    w_down: Tensor,
    b_down: Tensor | None,
    activation: Activation,
    layout: str | None,
    backend: str | None,
) -> Run:
    chunks = [
        (tokens, gate_up.prepare(rows(x)[tokens], w, w_up, b, b_up, activation, layout, backend, gate_up.DROP))
        for tokens in _chunks(x.shape[:-1].numel(), max(MIN_TOKENS, ELEMENTS // max(w_down.shape[1], 1)))
    ]

    def run(x: Tensor, w: Tensor, w_up: Any, b: Any, b_up: Any, w_down: Tensor, b_down: Tensor | None) -> Tensor:
        out, x = _allocate(x, w, w_up, b, b_up, w_down), rows(x)
        for tokens, first in chunks:
            linear_into(rows(out)[tokens], first(x[tokens], w, w_up, b, b_up)[0], w_down, b_down)
        return out

    return run


def _gradient(ctx: Any, d_out: Tensor) -> Tensors:
    *wanted, want_b_down = ctx.needs_input_grad[:7]
    gradients = backward((d_out, *ctx.saved_tensors), ctx.activation, (*ctx.options, *wanted)) if any(wanted) else []
    return *scatter(gradients, wanted), rows(d_out).sum(0) if want_b_down else None


_INPUTS = "Tensor x, Tensor w, Tensor? w_up, Tensor? b, Tensor? b_up, Tensor w_down"

forward = Operator(
    "mlp_recompute",
    tensors=f"{_INPUTS}, Tensor? b_down",
    options="str? layout, str? backend",
    returns="Tensor",
    prepare=_prepare,
    allocate=_allocate,
    save=lambda ctx, tensors, output: ctx.save_for_backward(*tensors[:6]),
    gradient=_gradient,
    per_token=1,
)


def _allocate_backward(d_out: Tensor, *args: Any) -> list[Tensor]:
    inputs, wanted = args[:6], args[-6:]
    return [t.new_empty(t.shape) for t, want in zip(inputs, wanted, strict=True) if want]


def _prepare_backward(d_out: Tensor, x: Tensor, *args: Any) -> Run:
    *_, w_down, activation, layout, backend = args[:-6]
    want_x, *wanted = args[-6:]
    chunks = [
        (
            columns,
            backends.load(backend, x).forward("gate_up", activation),
            down.backward_launcher(x, activation, "gate_up", backend),
        )
        for columns in _chunks(w_down.shape[1], COLUMNS)
    ]

    def sides(t: Tensor | None, t_up: Tensor | None, columns: slice) -> list[Any]:
        """The gate's and the up's part of a chunk, in a weight, a bias or their gradients."""
        pair = split(t, layout, 0) if layout and t is not None else (t, t_up)
        return [None if side is None else side[columns] for side in pair]

    def run(d_out: Tensor, x: Tensor, w: Tensor, w_up: Any, b: Any, b_up: Any, w_down: Tensor) -> list[Tensor]:
        gradients = _allocate_backward(d_out, x, w, w_up, b, b_up, w_down, False, *wanted)
        dw, dw_up, db, db_up, dw_down = scatter(gradients, wanted)
        shape, x, d_out, dx = x.shape, matrix(x), matrix(d_out.contiguous()), None
        for columns, forward, backward in chunks:
            weights, width = torch.cat(sides(w, w_up, columns)), columns.stop - columns.start
            h = linear_into(x.new_empty((len(x), 2 * width)), x, weights, _stacked(sides(b, b_up, columns)))
            y = None if dw_down is None else x.new_empty((len(x), width))
            if want_x or any(wanted[:4]):
                backward(d_out, w_down[:, columns], h, None, h, None, y)  # h is our own, and becomes its gradient
            else:
                forward(h, None, y)
            if dw_down is not None and y is not None:
                torch.mm(d_out.T, y, out=dw_down[:, columns])
            del y
            for i, d_weight, d_bias in zip((0, 1), sides(dw, dw_up, columns), sides(db, db_up, columns), strict=True):
                if d_weight is not None:
                    torch.mm(split(h, "gate_up")[i].T, x, out=d_weight)
                if d_bias is not None:
                    torch.sum(split(h, "gate_up")[i], 0, out=d_bias)
            if want_x:
                dx = add_product_unrounded(dx, h, weights)
            del h, weights  # before the next chunk's are made
        return present(None if dx is None else dx.to(x.dtype).view(shape), *gradients)

    return run


def _stacked(biases: list[Any]) -> Tensor | None:
    given = present(*biases)
    return torch.cat([torch.zeros_like(given[0]) if b is None else b for b in biases]) if given else None


backward = Operator(
    "mlp_recompute_backward",
    tensors=f"Tensor d_out, {_INPUTS}",
    options="str? layout, str? backend, "
    + ", ".join(f"bool want_{name}" for name in ("x", "w", "w_up", "b", "b_up", "w_down")),
    returns="Tensor[]",
    prepare=_prepare_backward,
    allocate=_allocate_backward,
)
