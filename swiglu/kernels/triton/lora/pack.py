"""Packs all of a call's adapters into factors, or unpacks their gradients, in one launch: each byte moves once.

In torch this would be a dozen small launches each way. PEFT also stores one of an expert's matrices with the experts
as its contiguous dimension, which a copy has to transpose a block at a time to read and write whole cache lines.
"""

import math

import triton
import triton.language as tl

from swiglu.kernels.interface import Plan, takes
from swiglu.kernels.lora import Pack, Piece
from swiglu.kernels.triton.activation import as_constant
from swiglu.kernels.triton.launch import TritonLauncher

# A block has this many experts, ranks and columns.
BLOCK, TRANSPOSING_BLOCK = (1, 16, 256), (32, 2, 64)


@triton.jit
def swiglu_lora_pack(
    lora_a_ptr: tl.tensor,
    lora_a_up_ptr: tl.tensor,
    lora_b_ptr: tl.tensor,
    lora_b_up_ptr: tl.tensor,
    lora_a_down_ptr: tl.tensor,
    lora_b_down_ptr: tl.tensor,
    factor_a_ptr: tl.tensor,
    factor_b_ptr: tl.tensor,
    factor_b_up_ptr: tl.tensor,
    factor_a_down_ptr: tl.tensor,
    factor_b_down_ptr: tl.tensor,
    scales: tl.tuple,
    PIECES: tl.constexpr,
    UNPACK: tl.constexpr,
) -> None:
    operands = (
        lora_a_ptr, lora_a_up_ptr, lora_b_ptr, lora_b_up_ptr, lora_a_down_ptr, lora_b_down_ptr,
        factor_a_ptr, factor_b_ptr, factor_b_up_ptr, factor_a_down_ptr, factor_b_down_ptr,
    )  # fmt: skip
    for i in tl.static_range(len(PIECES)):
        block = tl.program_id(0) - PIECES[i].first_program
        if (block >= 0) & (block < PIECES[i].programs):
            matrix_ptr, factor_ptr = operands[PIECES[i].matrix], operands[PIECES[i].factor]
            move(matrix_ptr, factor_ptr, scales[i], block, PIECES, i, UNPACK)


@triton.jit
def move(
    matrix_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    scale: tl.tensor,
    block: tl.tensor,
    PIECES: tl.constexpr,
    WHICH: tl.constexpr,
    UNPACK: tl.constexpr,
) -> None:
    P: tl.constexpr = PIECES[WHICH]
    ACROSS: tl.constexpr = (P.n + P.BN - 1) // P.BN
    DOWN: tl.constexpr = (P.stop - P.start) // P.BR
    e = (block // (ACROSS * DOWN) * P.BE + tl.arange(0, P.BE)).to(tl.int64)[:, None, None]
    r = (P.start + block // ACROSS % DOWN * P.BR + tl.arange(0, P.BR)).to(tl.int64)[None, :, None]
    n = (block % ACROSS * P.BN + tl.arange(0, P.BN)).to(tl.int64)[None, None, :]
    in_factor = (e < P.experts) & (n < P.n)
    in_matrix = in_factor & (r >= P.first) & (r < P.first + P.rank)
    matrix = matrix_ptr + e * P.matrix_e + (r - P.first) * P.matrix_r + n * P.matrix_n
    factor = factor_ptr + e * P.factor_e + r * P.factor_r + n * P.factor_n
    if UNPACK:
        tl.store(matrix, tl.load(factor, in_factor).to(tl.float32) * scale, in_matrix)
    else:
        tl.store(factor, tl.load(matrix, in_matrix, other=0.0).to(tl.float32) * scale, in_factor)


@takes(*Pack._fields)
def plan_pack(operands: Pack, pieces: list[Piece], unpack: bool) -> Plan[Pack]:
    described, programs = [], 0
    for piece in pieces:
        matrix, factor = piece.oriented(getattr(operands, piece.matrix)), getattr(operands, piece.factor)
        matrix, factor = (t if t.ndim == 3 else t[None] for t in (matrix, factor))
        experts, _, n = factor.shape
        block = TRANSPOSING_BLOCK if experts > 1 and matrix.stride(0) == 1 else BLOCK
        blocks = math.prod(map(triton.cdiv, (experts, piece.stop - piece.start, n), block))
        fields = dict(matrix=Pack._fields.index(piece.matrix), factor=Pack._fields.index(piece.factor))
        fields |= dict(start=piece.start, stop=piece.stop, first=piece.first, rank=piece.rank, experts=experts, n=n)
        fields |= zip(("matrix_e", "matrix_r", "matrix_n"), matrix.stride(), strict=True)
        fields |= zip(("factor_e", "factor_r", "factor_n"), factor.stride(), strict=True)
        fields |= zip(("BE", "BR", "BN"), block, strict=True)
        described.append(as_constant({**fields, "first_program": programs, "programs": blocks}))
        programs += blocks
    arguments = dict(scales=tuple(float(piece.scale) for piece in pieces), PIECES=tuple(described), UNPACK=unpack)
    return TritonLauncher(swiglu_lora_pack, programs, operands, None, arguments)
