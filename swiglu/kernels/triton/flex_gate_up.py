"""The gate-up product on FP8 tensor cores, with an epilogue that scales, activates, measures and quantises.

The main loops are the 16-bit kernels' own. With a step along K of twice as many elements they move the same bytes
for twice the FLOPs. The tensor cores wait while each step is added in float32, which the CuTe kernel avoids.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swiglu.activation import Activation
from swiglu.flex.ops import Format
from swiglu.kernels.triton import tiles
from swiglu.kernels.triton.activation import constant, gated
from swiglu.kernels.triton.epilogue import columns, store
from swiglu.kernels.triton.flex import (
    await_predecessor,
    bits_of,
    converts_in_hardware,
    inverse,
    live_rows,
    magnitude,
    narrow,
    report,
    starts_early,
)
from swiglu.kernels.triton.gate_up_pointers import alignment, pointer_product
from swiglu.kernels.triton.gate_up_tma import both_weights, descriptor, tma_product
from swiglu.kernels.triton.launch import Launcher, Plan, gpu
from swiglu.kernels.triton.tiles import tile_corner
from swiglu.layout import addressable, rows


@triton.jit(do_not_specialize=["M"], repr=lambda kernel: f"swiglu_flex_gate_up_{kernel.constants['KERNEL']}")
def swiglu_flex_gate_up(
    x: tl.tensor,  # x, w_gate and q are descriptors in the "tma" kernel, where w_gate stands for both weights
    w_gate: tl.tensor,
    w_up: tl.tensor,
    x_scale_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,  # either the weight has one scale, or its rows have the next two
    gate_scale_ptr: tl.tensor,
    up_scale_ptr: tl.tensor,
    b_gate_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    live_ptr: tl.tensor,
    q: tl.tensor,
    largest_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    q_strides: tl.tuple,
    vector_strides: tl.tuple,  # of x's scales, the weight's scales and the bias
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    KERNEL: tl.constexpr,
    UP_FIRST: tl.constexpr,
    W_ALIGNMENT: tl.constexpr,
    MAX: tl.constexpr,
    SATURATE: tl.constexpr,
    HARDWARE: tl.constexpr,
    FP8_RUN: tl.constexpr,
    EARLY: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    await_predecessor(EARLY)
    if live_ptr is not None:
        M = live_rows(live_ptr, M)
    if w_scale_ptr is not None:
        w_scale = tl.load(w_scale_ptr)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
    DTYPE: tl.constexpr = q.dtype if KERNEL == "tma" else q.dtype.element_ty
    largest, total = tl.zeros((BM,), tl.int32), tl.zeros((BM,), tl.int32)
    count = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=KERNEL == "tma"):
        row, col = tile_corner(tile, M, N, BM, BN)
        tokens = row + tl.arange(0, BM)
        # The scales are asked for first, so that they arrive while the product runs.
        row_scale = tl.load(x_scale_ptr + tokens * vector_strides[0], tokens < M, other=0.0)[:, None]
        if w_scale_ptr is None and KERNEL == "decode":
            gate_scale = columns(gate_scale_ptr, vector_strides[1], col, N, BN)
            up_scale = columns(up_scale_ptr, vector_strides[1], col, N, BN)
        if KERNEL == "tma":
            gate, up = tma_product(x, w_gate, row, col, K, BM, BN, BK, UP_FIRST, FP8_RUN)
        else:
            gate, up = pointer_product(
                x, w_gate, w_up, x_strides, w_strides, w_strides, row, col, M, N, K,
                BM, BN, BK, W_ALIGNMENT, KERNEL == "decode", "tf32", FP8_RUN,
            )  # fmt: skip
        if w_scale_ptr is not None:
            row_scale *= w_scale
        elif KERNEL == "decode":
            gate, up = gate * gate_scale, up * up_scale
        else:  # a large tile has no registers to hold these meanwhile
            gate *= columns(gate_scale_ptr, vector_strides[1], col, N, BN)
            up *= columns(up_scale_ptr, vector_strides[1], col, N, BN)
        gate, up = gate * row_scale, up * row_scale
        if b_gate_ptr is not None:
            gate += columns(b_gate_ptr, vector_strides[2], col, N, BN)
            up += columns(b_up_ptr, vector_strides[2], col, N, BN)
        y = gated(gate, up, ACT)
        if scale_ptr is None:
            result = y.to(DTYPE)
            y = result.to(tl.float32)  # the scale has to fit what is stored
        else:
            result = narrow(y * inverse(scale), DTYPE, MAX, SATURATE, HARDWARE)
        store(q, q_strides, result, row, col, M, N)
        # Past column N, y is act(0) = 0 times something, but its sign bit would count in the checksum.
        if largest_ptr is not None:
            largest = tl.maximum(largest, tl.where(tokens < M, tl.max(magnitude(y, scale_ptr is None), 1), 0))
        if checksum_ptr is not None:
            inside = (tokens < M)[:, None] & (col + tl.arange(0, BN) < N)[None, :]
            total += tl.sum(tl.where(inside, bits_of(result), 0), 1)
    report(largest_ptr, largest, checksum_ptr, total, MAX)


def flex_gate_up(layout: str, activation: Activation, format: Format) -> Callable[..., None]:
    launcher = Launcher(functools.partial(_plan, layout, activation, format), layout, pairs={1: 0, 5: 0, 7: 0})

    def launch(
        x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, b: Any, scale: Any, live: Any, q: Tensor, *stats: Any
    ) -> None:
        if q.ndim > 2 and not q.is_contiguous():  # its leading dimensions may not merge into one
            launch(x, x_scale, w, w_scale, b, scale, live, dense := q.contiguous(), *stats)
            q.copy_(dense)
            return
        if live is not None and format.zero_rest:
            q.view(torch.uint8).zero_()
        w_scales = (w_scale, None) if w_scale.numel() == 1 else (None, w_scale)
        launcher(rows(x), w, None, x_scale.contiguous(), *w_scales, None, b, None, scale, live, rows(q), *stats)

    return launch


def _plan(layout: str, activation: Activation, format: Format, *tensors: Any) -> Plan | None:
    x, w_gate, w_up, x_scale, _, gate_scale, _, b_gate, _, _, live, q, _, checksum = tensors
    (m, k), n = x.shape, q.shape[1]
    if m * n == 0:
        return None
    if max(m, n, k) >= 2**30:
        raise ValueError(f"flex.gate_up takes sizes below 2³⁰, but has {m} tokens and {k} → {n}")
    hopper, multiprocessors = gpu(x.device)
    # A TMA store cannot stop at a row count that only the device knows.
    tma = hopper and live is None and k > 0 and all(map(addressable, (x, w_gate, w_up, q)))
    tile = tiles.choose(m, n, k, 1, tma, multiprocessors)
    # Hopper's FP8 tensor cores truncate their running sum, which loses 7% over 4096 terms of one sign. So each step is
    # added in float32. That takes a second accumulator, for which the widest tile has no registers.
    tile = tiles.FP8_SUMMING if tile.n > 64 else tile
    programs, options, up_first = tile.cover(m, n), tile.options, layout == "up_gate"
    strides = x.stride(), w_gate.stride(), q.stride()
    if tile.kernel == "tma":
        programs, strides = min(programs, multiprocessors), (None, None, None)
        options["describe"] = lambda x, w_gate, w_up, *rest: [
            descriptor(x, tile.m, tile.k),
            both_weights(w_gate, w_up, tile, up_first),
            None,
            *rest[:8],
            descriptor(rest[8], tile.m, tile.n),
            *rest[9:],
        ]
    vector_strides = int(x_scale.numel() > 1), *(1 if t is None else t.stride(0) for t in (gate_scale, b_gate))
    early = options["launch_pdl"] = starts_early(x.device)
    rounding = format.max, format.saturate, converts_in_hardware(x.device, format.saturate, checksum is not None)
    modes = tile.kernel, up_first, alignment(w_gate, w_up), *rounding, tile.k, early, constant(activation)
    return Plan(
        swiglu_flex_gate_up, programs, m, n, k, *strides, vector_strides, tile.m, tile.n, tile.k, *modes, **options
    )
