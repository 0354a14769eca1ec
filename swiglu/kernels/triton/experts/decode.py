"""The experts for a few tokens: two GEMVs, and no sort. The time is that of reading the chosen experts' weights.

The first kernel has programs for each slot. The second has them for each token, and sums over its slots, so nothing is
left to combine. With PDL, the second starts on its weights while the first is still running. Each thread multiplies the
weights that it has loaded, unless they are stored transposed: then the tensor cores are the quicker way to turn them.
Quantised weights go to the tensor cores too, since decoding them leaves no instructions to spare.

Programs that take the same rows of the weights are neighbours, so two tokens that chose one expert share it in L2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from swiglu.kernels.grouped import DecodeExperts, sorting_is_faster
from swiglu.kernels.interface import SORTING_IS_FASTER, Options, Plan, takes
from swiglu.kernels.triton.activation import as_constant, constant, gated
from swiglu.kernels.triton.gemm import weight_only
from swiglu.kernels.triton.launch import TritonLauncher, is_hopper
from swiglu.kernels.triton.pdl import await_predecessor, has_pdl
from swiglu.weight_only import shape_of

MOST_CHOICES = 32


@triton.jit
def gemv(
    w_rows: tl.tensor,  # These point to the start of each row of weights, as [rows, 1] or [slots, rows, 1].
    w_exists: tl.tensor,
    w_stride: tl.constexpr,
    x_rows: tl.tensor,  # This points to the input, or as [slots, 1, 1] to each slot's.
    x_exists: tl.tensor,
    x_stride: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,  # The first weights are loaded before the kernel that writes x has ended.
) -> tl.tensor:
    """Each row's dot product with its input."""
    ks = tl.arange(0, BLOCK.k).to(tl.int64)
    w_at = w_rows + ks * w_stride
    # Loaded in the weights' shape, x gets their layout, and neither has to pass through shared memory.
    x_ks = ks[:, None] if BLOCK.mma else ks + tl.zeros(w_at.shape, tl.int64)
    x_at = x_rows + x_ks * x_stride
    first = tl.load(w_at, w_exists & (ks < K), other=0.0, eviction_policy="evict_first")
    await_predecessor(PDL)
    total = tl.zeros(w_rows.shape if BLOCK.mma else w_at.shape, tl.float32)
    for start in tl.range(BLOCK.k, K, BLOCK.k, num_stages=BLOCK.stages, loop_unroll_factor=BLOCK.unroll):
        w = tl.load(
            w_at + start.to(tl.int64) * w_stride, w_exists & (ks < K - start), 0.0, eviction_policy="evict_first"
        )
        x = tl.load(x_at + start.to(tl.int64) * x_stride, x_exists & (x_ks < K - start), other=0.0)
        total = multiply_add(w, x, total, BLOCK.mma)
    return tl.sum(multiply_add(first, tl.load(x_at, x_exists & (x_ks < K), other=0.0), total, BLOCK.mma), -1)


@triton.jit
def multiply_add(w: tl.tensor, x: tl.tensor, total: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    if MMA:
        return tl.dot(w, x, total)
    else:
        return total + w.to(tl.float32) * x.to(tl.float32)


@triton.jit(do_not_specialize=["TOKENS"])
def swiglu_decode_gate_up(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    w_gate_ptr: tl.tensor,  # This and the bias hold gate and up, packed.
    b_gate_ptr: tl.tensor,
    y_ptr: tl.tensor,
    w_gate_scale_ptr: tl.tensor,
    TOKENS: tl.tensor,
    x_stride: tl.tensor,  # The last position of each sequence has a stride that changes with the sequences' length.
    SHAPE: tl.constexpr,
    X_COLUMN_STRIDE: tl.constexpr,
    W_STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    B_STRIDES: tl.constexpr,
    LAYOUT: tl.constexpr,
    CHOICES: tl.constexpr,
    BN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    await_predecessor(PDL)
    WIDTH: tl.constexpr = SHAPE[1] // 2
    slot, col = tl.program_id(0) % (TOKENS * CHOICES), tl.program_id(0) // (TOKENS * CHOICES) * (BN // 2)
    expert, j = tl.load(index_ptr + slot).to(tl.int64), tl.arange(0, BN)
    if (expert >= 0) & (expert < SHAPE[0]):
        if LAYOUT == "interleaved":
            packed, exists = 2 * col + j, 2 * col + j < SHAPE[1]
        else:
            packed, exists = col + j % (BN // 2) + j // (BN // 2) * WIDTH, col + j % (BN // 2) < WIDTH
        w_rows = (w_gate_ptr + expert * W_STRIDES[0] + packed.to(tl.int64) * W_STRIDES[1])[:, None]
        x_row = x_ptr + (slot // CHOICES).to(tl.int64) * x_stride
        if w_gate_scale_ptr is None:
            h = gemv(w_rows, exists[:, None], W_STRIDES[2], x_row, True, X_COLUMN_STRIDE, SHAPE[2], BLOCK, False)
        else:
            scale_rows = w_gate_scale_ptr + expert * SCALE_STRIDES[0] + packed.to(tl.int64) * SCALE_STRIDES[1]
            x_rows = x_row + tl.zeros((1, 1, 1), tl.int32)
            parts = weight_only.gemv(
                w_rows[None, :, :], exists[None, :, None], scale_rows[None, :, None], x_rows, True, X_COLUMN_STRIDE,
                SHAPE[2], BLOCK.k, BLOCK.warps, BLOCK.warps,
            )  # fmt: skip
            h = tl.sum(tl.sum(parts, 2), 0)
        if b_gate_ptr is not None:
            h += tl.load(b_gate_ptr + expert * B_STRIDES[0] + packed.to(tl.int64) * B_STRIDES[1], exists)
        if LAYOUT == "interleaved":
            gate, up = tl.split(tl.reshape(h, (BN // 2, 2)))
        else:
            gate, up = tl.split(tl.reshape(h, (2, BN // 2)).T)
        if LAYOUT == "up_gate":
            gate, up = up, gate
        cols = col + tl.arange(0, BN // 2)
        tl.store(y_ptr + slot.to(tl.int64) * WIDTH + cols, gated(gate, up, ACT), cols < WIDTH)


@triton.jit(do_not_specialize=["TOKENS"])
def swiglu_decode_down(
    index_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    w_down_ptr: tl.tensor,
    b_down_ptr: tl.tensor,
    y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    w_down_scale_ptr: tl.tensor,
    TOKENS: tl.tensor,
    SHAPE: tl.constexpr,
    W_STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    B_STRIDES: tl.constexpr,
    CHOICES: tl.constexpr,
    SLOTS: tl.constexpr,  # This is CHOICES, rounded up to a power of two.
    BN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # Only y comes from the first kernel. That one waits for all earlier kernels before it lets this one start.
    token, cols = (tl.program_id(0) % TOKENS).to(tl.int64), tl.program_id(0) // TOKENS * BN + tl.arange(0, BN)[None, :]
    SPLITS: tl.constexpr = 1 if w_down_scale_ptr is None else BLOCK.warps // SLOTS  # This many warps share each slot.
    j = tl.arange(0, SLOTS * SPLITS)[:, None] // SPLITS
    experts = tl.load(index_ptr + token * CHOICES + j, j < CHOICES, other=-1).to(tl.int64)
    present = (experts >= 0) & (experts < SHAPE[0])
    weights = tl.load(weights_ptr + token * CHOICES + j, present, other=0.0).to(tl.float32)
    exists = present & (cols < SHAPE[1])
    if b_down_ptr is not None:
        biases = tl.load(b_down_ptr + experts * B_STRIDES[0] + cols.to(tl.int64) * B_STRIDES[1], exists, other=0.0)
    w_rows = w_down_ptr + experts * W_STRIDES[0] + cols.to(tl.int64) * W_STRIDES[1]
    y_rows, y_exists = (y_ptr + (token * CHOICES + j) * SHAPE[2])[:, :, None], present[:, :, None]
    if w_down_scale_ptr is None:
        terms = gemv(w_rows[:, :, None], exists[:, :, None], W_STRIDES[2], y_rows, y_exists, 1, SHAPE[2], BLOCK, PDL)
    else:
        scale_rows = w_down_scale_ptr + experts * SCALE_STRIDES[0] + cols.to(tl.int64) * SCALE_STRIDES[1]
        await_predecessor(PDL)
        parts = weight_only.gemv(
            w_rows[:, :, None], exists[:, :, None], scale_rows[:, :, None], y_rows, y_exists, 1,
            SHAPE[2], BLOCK.k, BLOCK.warps, SPLITS,
        )  # fmt: skip
        terms = tl.sum(parts, 2)
    if b_down_ptr is not None:
        terms += biases if SPLITS == 1 else biases.to(tl.float32) * (1 / SPLITS)
    tl.store(out_ptr + token * SHAPE[1] + cols, tl.sum(terms * weights, 0)[None, :], cols < SHAPE[1])


class Block(NamedTuple):
    """The weights that a program loads at a time, for each of its slots."""

    rows: int
    k: int
    warps: int
    unroll: int = 1  # This many blocks are in flight in registers.
    stages: int = 1  # Or this many in shared memory, from where the tensor cores take them.

    @property
    def mma(self) -> bool:
        return self.stages > 1


# These have not been tuned. The second needs a warp for each slot, for the reason that `down_block` gives.
QUANTIZED_GATE_UP, QUANTIZED_DOWN = Block(rows=32, k=128, warps=4, stages=3), Block(rows=16, k=128, warps=8, stages=3)
MOST_QUANTIZED_CHOICES = 16


def gate_up_block(w: Tensor) -> Block:
    """Along K, small programs are fastest. Across it, a block needs whole cache lines, and the tensor cores."""
    if w.stride(2) == 1:
        return _along_k(w, 1024, warps=4)
    return Block(rows=128, k=128, warps=8, stages=3) if w.element_size() == 2 else Block(rows=32, k=128, warps=4)


def down_block(w: Tensor, slots: int) -> Block:
    if w.stride(2) == 1:
        return _along_k(w, max(1024 // slots, 256), warps=8 if w.shape[2] > 1280 else 4)
    if w.element_size() == 2 and slots <= 8:  # A stage takes up to 32 KiB, and other GPUs have as little as 99.
        # Each slot needs a warp of its own, since Triton 3.6 gets a batched dot wrong if it has more.
        return Block(rows=64, k=min(256 // slots, 128), warps=max(slots, 4), stages=6 if is_hopper(w.device) else 3)
    return Block(rows=32, k=max(128 // slots, 8), warps=4)


def _along_k(w: Tensor, most: int, warps: int) -> Block:
    k = min(triton.next_power_of_2(w.shape[2]), most)
    loops = triton.cdiv(w.shape[2], k) - 1  # The first block is loaded before the loop.
    return Block(rows=2, k=k, warps=warps, unroll=max(min(loops, 4), 1))


@takes(*DecodeExperts._fields)
def plan_decode(operands: DecodeExperts, options: Options) -> Plan[DecodeExperts]:
    x, w, w_down, (tokens, choices) = operands.x, operands.w_gate, operands.w_down, operands.index.shape
    scale, down_scale = operands.w_gate_scale, operands.w_down_scale
    if sorting_is_faster(operands) or choices > (MOST_CHOICES if scale is None else MOST_QUANTIZED_CHOICES):
        return SORTING_IS_FASTER
    if refusal := weight_only.refusal(x, (w, scale), (w_down, down_scale)):
        return refusal
    slots, pdl = triton.next_power_of_2(choices), has_pdl(x.device)

    def launcher(
        kernel: Any, gemvs: int, w: Tensor, scale: Tensor | None, b: Tensor | None, block: Block, **own: Any
    ) -> TritonLauncher:
        weights = dict(SHAPE=shape_of(w, scale), W_STRIDES=w.stride(), B_STRIDES=None if b is None else b.stride())
        resources = dict(num_warps=block.warps, launch_pdl=pdl)
        if scale is not None:
            weights["SCALE_STRIDES"], resources["num_stages"] = scale.stride(), block.stages
        tile = dict(BN=block.rows, BLOCK=as_constant(block._asdict() | {"mma": block.mma}))
        arguments = dict(TOKENS=tokens, CHOICES=choices, PDL=pdl, **weights, **tile, **own)
        programs = gemvs * triton.cdiv(w.shape[1], block.rows)
        return TritonLauncher(kernel, programs, operands, None, arguments, **resources)

    first: dict[str, Any] = dict(x_stride=x.stride(0), X_COLUMN_STRIDE=x.stride(1), LAYOUT=options.layout)
    first["ACT"] = constant(options.activation)
    block = gate_up_block(w) if scale is None else QUANTIZED_GATE_UP
    gate_up = launcher(swiglu_decode_gate_up, tokens * choices, w, scale, operands.b_gate, block, **first)
    quantized = QUANTIZED_DOWN._replace(warps=max(QUANTIZED_DOWN.warps, slots))
    block = down_block(w_down, slots) if scale is None else quantized
    down = launcher(swiglu_decode_down, tokens, w_down, down_scale, operands.b_down, block, SLOTS=slots)

    def launch(operands: DecodeExperts) -> None:
        gate_up(operands)
        down(operands)

    return launch
