"""y = act(x·Wgᵀ + bg) · (x·Wuᵀ + bu): 4·M·N·K FLOPs, and no pre-activation in memory unless it is asked for.

One kernel serves every dtype. An operand that is None is known at compile time, and takes its step out of the epilogue.
With TMA the kernel is persistent, with one program per SM. Otherwise each program computes one tile. At a few tokens,
the time is that of reading the weights.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swiglu.kernels import costs
from swiglu.kernels.interface import GateUp, Launch, Options, Plan, Refusal, rank_of, takes, tma_can_store
from swiglu.kernels.triton.activation import constant, gated
from swiglu.kernels.triton.gemm import tiles, weight_only
from swiglu.kernels.triton.gemm.epilogue import add_bias, columns, save_pre_activations, store
from swiglu.kernels.triton.gemm.mainloop import adapter_tile, pointer_mainloop, tma_mainloop, uses_tf32
from swiglu.kernels.triton.gemm.scheduler import tile_coordinate
from swiglu.kernels.triton.gemm.tiles import Tile
from swiglu.kernels.triton.launch import TritonLauncher, describe, is_hopper, operand_names
from swiglu.kernels.triton.pdl import await_predecessor, has_pdl
from swiglu.kernels.triton.quantization import (
    bits_of,
    inverse,
    live_rows,
    magnitude,
    quantize,
    report,
    rounding_arguments,
)
from swiglu.layout import addressable, rows, views
from swiglu.operands import unpacked


@triton.jit(do_not_specialize=["M"], repr=lambda kernel: f"swiglu_gate_up_{kernel.constants['LOADER']}")
def swiglu_gate_up(
    x: tl.tensor,  # With TMA, x, y and h are descriptors, and w_gate is one that spans both weights.
    w_gate: tl.tensor,
    w_up: tl.tensor,
    b_gate_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    y: tl.tensor,
    h_gate: tl.tensor,
    h_up: tl.tensor,
    x_scale_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    w_gate_scale_ptr: tl.tensor,
    w_up_scale_ptr: tl.tensor,
    y_scale_ptr: tl.tensor,
    n_tokens_ptr: tl.tensor,
    actual_scale_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    u_ptr: tl.tensor,
    factor_gate_ptr: tl.tensor,
    factor_up_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_strides: tl.tuple,  # The matrices' strides are None with TMA.
    w_gate_strides: tl.tuple,
    w_up_strides: tl.tuple,
    y_strides: tl.tuple,
    h_strides: tl.tuple,
    b_strides: tl.tuple,
    x_scale_stride: tl.tensor,
    w_scale_strides: tl.tuple,
    factor_strides: tl.tuple,
    RANK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    LOADER: tl.constexpr,
    UP_FIRST: tl.constexpr,
    W_ALIGNMENT: tl.constexpr,
    PRECISION: tl.constexpr,
    MAX: tl.constexpr,
    SATURATE: tl.constexpr,
    HARDWARE: tl.constexpr,
    PDL: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    WEIGHT_ONLY: tl.constexpr = w_gate_scale_ptr is not None and x_scale_ptr is None  # The main loop then scales.
    PER_CHANNEL: tl.constexpr = w_gate_scale_ptr is not None and x_scale_ptr is not None
    await_predecessor(PDL)
    if n_tokens_ptr is not None:
        M = live_rows(n_tokens_ptr, M)
    if w_scale_ptr is not None:
        w_scale = tl.load(w_scale_ptr)
    factor = None if y_scale_ptr is None else inverse(tl.load(y_scale_ptr))
    DTYPE: tl.constexpr = y.dtype if LOADER == "tma" else y.dtype.element_ty
    amax, checksum = tl.zeros((BM,), tl.int32), tl.zeros((BM,), tl.int32)
    first = tl.program_id(0)
    if LOADER == "tma" or n_tokens_ptr is not None:
        end, step = tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0)
    else:  # The compiler removes a loop that it can see to run once.
        end, step = first + 1, 1
    # Flattening pipelines across tiles: the next tile's first blocks arrive during this one's epilogue.
    for tile in tl.range(first, end, step, flatten=LOADER == "tma"):
        row, col = tile_coordinate(tile, M, N, BM, BN)
        tokens = row + tl.arange(0, BM)
        # Scales are loaded first, so that they arrive during the main loop. A large tile has no registers for them all.
        if x_scale_ptr is not None:
            x_scale = tl.load(x_scale_ptr + tokens * x_scale_stride, tokens < M, other=0.0)[:, None]
        if PER_CHANNEL and LOADER == "decode":
            gate_scale = columns(w_gate_scale_ptr, w_scale_strides[0], col, N, BN)
            up_scale = columns(w_up_scale_ptr, w_scale_strides[1], col, N, BN)

        adapter = None
        if RANK > 0:  # Its columns go in the order that each main loop gives the weights.
            j = tl.arange(0, 2 * BN)
            cols, is_up = (col + j % BN, (j < BN) == UP_FIRST) if LOADER == "tma" else (col + j // 2, j % 2 == 1)
            along = cols * factor_strides[1]
            in_factors = tl.where(is_up, factor_up_ptr + along, factor_gate_ptr + along)
            adapter = adapter_tile(u_ptr, tokens, M, in_factors, cols < N, factor_strides[0], RANK)
        if LOADER == "tma":
            gate, up = tma_mainloop(x, w_gate, row, col, K, BM, BN, BK, UP_FIRST, adapter, RANK)
        else:
            gate, up = pointer_mainloop(
                x, w_gate, w_up, x_strides, w_gate_strides, w_up_strides, row, col, M, N, K,
                BM, BN, BK, W_ALIGNMENT, LOADER == "decode", PRECISION, adapter, RANK,
                w_gate_scale_ptr if WEIGHT_ONLY else None, w_up_scale_ptr, w_scale_strides, SPLITS,
            )  # fmt: skip

        # The epilogue's steps are scale, bias, save the pre-activations, activate, quantise and amax.
        if w_scale_ptr is not None:
            x_scale *= w_scale
        elif PER_CHANNEL:
            if LOADER != "decode":
                gate_scale = columns(w_gate_scale_ptr, w_scale_strides[0], col, N, BN)
                up_scale = columns(w_up_scale_ptr, w_scale_strides[1], col, N, BN)
            gate, up = gate * gate_scale, up * up_scale
        if x_scale_ptr is not None:
            gate, up = gate * x_scale, up * x_scale
        gate, up = add_bias(gate, b_gate_ptr, b_strides[0], col, N), add_bias(up, b_up_ptr, b_strides[1], col, N)
        save_pre_activations(gate, up, h_gate, h_up, h_strides, row, col, M, N)
        result = gated(gate, up, ACT)
        stored = quantize(result, factor, DTYPE, MAX, SATURATE, HARDWARE)
        store(y, y_strides, stored, row, col, M, N)
        if actual_scale_ptr is not None:  # A scale that is yet to be chosen has to fit what is stored.
            measured = stored.to(tl.float32) if y_scale_ptr is None else result
            amax = tl.maximum(amax, tl.where(tokens < M, tl.max(magnitude(measured, y_scale_ptr is None), 1), 0))
        if checksum_ptr is not None:  # Past column N, y is act(0) = 0 times something, whose sign bit would count.
            inside = (tokens < M)[:, None] & (col + tl.arange(0, BN) < N)[None, :]
            checksum += tl.sum(tl.where(inside, bits_of(stored), 0), 1)
    report(actual_scale_ptr, amax, checksum_ptr, checksum, MAX)


@takes(*operand_names(swiglu_gate_up))
def plan_gate_up(operands: GateUp, options: Options) -> Plan[GateUp]:
    x, problem = rows(operands.x), costs.gate_up_problem(operands)
    w_gate, w_up = views(operands.w_gate, operands.w_up, options.layout, 0)
    if not 0 < min(*x.shape, len(w_gate)) <= max(*x.shape, len(w_gate)) < 2**30:
        return Refusal("its kernel takes sizes from 1 to 2³⁰")
    if w_gate.stride(1) != w_up.stride(1):
        return Refusal("its kernel needs both weights to have one stride along K")
    if operands.is_weight_only:
        chosen = tiles.dense_quantized(problem.m, 2 * len(w_gate), False, problem.sm_count, wide=is_hopper(x.device))
        refusal = weight_only.refusal(x, (operands.w_gate, operands.w_gate_scale), (w_up, operands.w_up_scale))
        return refusal or launcher(operands, options, chosen, up_first=False, tf32=False)
    aligned = w_gate.stride() == w_up.stride() and all(map(addressable, (x, w_gate, w_up)))
    # A TMA store cannot stop at a row count that only the device knows.
    tma = is_hopper(x.device) and aligned and tma_can_store(operands, options) and operands.n_tokens is None
    rival = costs.rival(options, separate_weights=options.layout is None)
    if (tile := tiles.gate_up(problem, x.element_size(), tma, rival)) is None:
        return costs.SLOWER
    # Pointer loads are 16 bytes wide only if Triton can tell that rows are aligned, and it knows multiples of 16.
    vectorised = aligned and x.shape[1] % 16 == x.stride(0) % 16 == w_gate.stride(0) % 16 == 0
    if rival and not (tile.loader == "tma" or vectorised):
        return costs.SLOWER
    if x.dtype == torch.float32 or (tile.loader == "tma" and options.layout is None):
        return Variants(tile, options)
    return launcher(operands, options, tile, up_first=options.layout == "up_gate", tf32=False)


class Variants:
    """Two things can change under one signature: where separate weights lie, and torch's TF32 setting.

    Neither may decide between this kernel and cuBLAS, which rounds differently, since a replay must give the same bits.
    """

    def __init__(self, tile: Tile, options: Options) -> None:
        self.tile, self.options = tile, options
        self.launchers: dict[tuple[Tile, bool, bool], Launch[GateUp]] = {}

    def __call__(self, operands: GateUp) -> None:
        tile, up_first = self.tile, False
        if tile.loader == "tma" and operands.w_up is not None:
            distance = operands.w_up.data_ptr() - operands.w_gate.data_ptr()
            up_first = distance < 0
            if not 0 < abs(distance) < 2**40:  # No descriptor can span these two.
                tile = tiles.without_tma(operands.x.element_size())
        if (variant := (tile, up_first, uses_tf32(operands.x.dtype))) not in self.launchers:
            self.launchers[variant] = launcher(operands, self.options, *variant)
        self.launchers[variant](operands)


def launcher(operands: GateUp, options: Options, tile: Tile, up_first: bool, tf32: bool) -> Launch[GateUp]:
    t, problem = unpacked(operands, options.layout), costs.gate_up_problem(operands)
    is_quantised = t.x_scale is not None or t.w_gate_scale is not None
    tma, pdl = tile.loader == "tma", is_quantised and has_pdl(t.x.device)
    arguments = dict(
        _descriptors(t, tile, up_first, options.layout) if tma else _strides(t),
        M=problem.m,
        N=t.y.shape[-1],
        K=t.x.shape[-1],
        b_strides=(_stride(t.b_gate), _stride(t.b_up)),
        x_scale_stride=None if t.x_scale is None else int(t.x_scale.numel() > 1),
        w_scale_strides=(_stride(t.w_gate_scale), _stride(t.w_up_scale)),
        factor_strides=None if t.factor_gate is None else t.factor_gate.stride(),
        RANK=rank_of(t),
        BM=tile.m,
        BN=tile.n // 2,
        BK=tile.k,
        SPLITS=tile.splits,
        LOADER=tile.loader,
        PRECISION="tf32" if tf32 else "ieee",
        PDL=pdl,
        ACT=constant(options.activation),
    )
    if options.quantization:
        arguments |= rounding_arguments(options.quantization, t.x.device, t.checksum is not None)
    programs = min(costs.tile_count(tile, problem), problem.sm_count) if tma else costs.tile_count(tile, problem)
    resources = tile.beside_adapter(rank_of(t)).resources | {"launch_pdl": pdl}
    return TritonLauncher(swiglu_gate_up, programs, operands, options.layout, arguments, **resources)


def _descriptors(t: GateUp, tile: Tile, up_first: bool, layout: str | None) -> dict[str, Any]:
    width, interleaved = tile.n // 2, layout == "interleaved"
    first, second = ("w_up", "w_gate") if up_first else ("w_gate", "w_up")  # A stride cannot be negative.
    descriptors = dict(
        x=describe("x", t.x, tile.m, tile.k),
        w_gate=describe(first, t.w_gate, width, tile.k)._replace(second=second),
        w_up=None,
        y=describe("y", t.y, tile.m, width),
        UP_FIRST=up_first,
    )
    if t.h_gate is not None and t.h_up is not None:
        descriptors["h_gate"] = describe("h_gate", t.h_gate, tile.m, width, spread=2 if interleaved else 1)
        descriptors["h_up"] = None if interleaved else describe("h_up", t.h_up, tile.m, width)
    return descriptors


def _strides(t: GateUp) -> dict[str, Any]:
    assert t.w_up is not None
    row_starts = (n for w in (t.w_gate, t.w_up) for n in (w.data_ptr(), w.stride(0) * w.element_size()))
    return dict(
        x_strides=rows(t.x).stride(),
        w_gate_strides=t.w_gate.stride(),
        w_up_strides=t.w_up.stride(),
        y_strides=rows(t.y).stride(),
        h_strides=None if t.h_gate is None else rows(t.h_gate).stride(),
        W_ALIGNMENT=math.gcd(16, *row_starts),
    )


def _stride(vector: Tensor | None) -> int:
    return 1 if vector is None else vector.stride(0)
