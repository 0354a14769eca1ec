"""The launcher of the gate-up kernels: it finds out which of them can take the operands, and asks the table."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from swiglu.activation import Activation
from swiglu.kernels.triton import tiles
from swiglu.kernels.triton.activation import constant
from swiglu.kernels.triton.gate_up_pointers import alignment, swiglu_gate_up_pointers
from swiglu.kernels.triton.gate_up_tma import describe, swiglu_gate_up_tma
from swiglu.kernels.triton.launch import Launcher, Plan, gpu
from swiglu.layout import addressable, rows


def gate_up(layout: str | None, activation: Activation, may_decline: bool) -> Callable[..., bool]:
    @functools.cache
    def launcher(order: int, tf32: bool) -> Launcher:
        planner = functools.partial(_plan, layout, activation, may_decline, order, tf32)
        return Launcher(planner, layout, pairs={1: 0, 3: 0, 6: -1})  # the weights, the biases, the pre-activations

    def launch(x: Tensor, w: Tensor, w_up: Tensor | None, *rest: Tensor | None) -> bool:
        # Two things can change under one signature: where separate weights lie, and torch's TF32 setting.
        distance = (-1 if layout == "up_gate" else 1) if w_up is None else w_up.data_ptr() - w.data_ptr()
        order = (distance > 0) - (distance < 0) if abs(distance) < 2**40 else 0
        tf32 = x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return launcher(order, tf32)(x, w, w_up, *rest)

    return launch


def _plan(
    layout: str | None,
    activation: Activation,
    may_decline: bool,
    order: int,  # 1 if up lies after the gate, -1 if before, 0 if no descriptor can span the two
    tf32: bool,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    y: Tensor,
    h_gate: Tensor | None,
    h_up: Tensor | None,
) -> Plan | None:
    x, y = rows(x), rows(y)
    (m, k), n = x.shape, y.shape[1]
    if m * n * k == 0 or max(m, n, k) >= 2**30 or w_gate.stride(1) != w_up.stride(1):
        return None
    hopper, multiprocessors = gpu(x.device)
    aligned = w_gate.stride() == w_up.stride() and all(map(addressable, (x, w_gate, w_up)))
    tile = tiles.choose(m, n, k, x.element_size(), hopper and aligned and addressable(y), multiprocessors)
    # Pointer loads are 16 bytes wide only if Triton can tell that rows are aligned, and it knows multiples of 16.
    fast = aligned and (tile.kernel == "tma" or k % 16 == x.stride(0) % 16 == w_gate.stride(0) % 16 == 0)
    if may_decline and not (fast and tiles.beats_cublas(tile, m, n, k, multiprocessors, layout is None)):
        return None
    # Only now may the weights' addresses matter: cuBLAS rounds differently, and a replay must give the same bits.
    if tile.kernel == "tma" and order == 0:
        tile = tiles.POINTERS

    count = tile.cover(m, n)
    b_strides = tuple(1 if bias is None else bias.stride(0) for bias in (b_gate, b_up))
    blocks = tile.m, tile.n, tile.k
    options = tile.options
    if tile.kernel == "tma":
        args = m, n, k, b_strides, *blocks, order < 0
        options["describe"] = functools.partial(describe, tile, order < 0, layout == "interleaved")
        return Plan(swiglu_gate_up_tma, min(count, multiprocessors), *args, constant(activation), **options)
    h_strides = None if h_gate is None else rows(h_gate).stride()
    strides = x.stride(), w_gate.stride(), w_up.stride(), b_strides, y.stride(), h_strides
    modes = alignment(w_gate, w_up), tile.kernel == "decode", "tf32" if tf32 else "ieee"
    return Plan(swiglu_gate_up_pointers, count, m, n, k, *strides, *blocks, *modes, constant(activation), **options)
