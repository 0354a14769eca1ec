"""Block sizes, and the VMEM that they take. Without a TPU, nothing but this arithmetic would notice an overflow.

Each kernel has a preferred block, which depends only on the arrays. A `fit_` function shrinks it to a chip's budget.
"""

from jax.experimental import pallas as pl

MIN_TRANSFER = 512 * 2**10  # A copy of this many bytes outlasts the fixed cost of a grid step.
LANES = 128
MAX_COLUMNS = 2048
TEMPORARIES = 8  # The compiler is allowed this many float32 blocks of y's size for intermediate values.


def round_up(size: int, step: int) -> int:
    return pl.cdiv(size, step) * step


def row_step(itemsize: int, layout: str | None) -> int:
    """Returns the number that a block's rows must be a multiple of.

    Memory tiles are 8 × 128 for 32-bit types and 16 × 128 for 16-bit ones. An interleaved block is transposed, so its
    rows must fill the 128 lanes.
    """
    return LANES if layout == "interleaved" else 32 // itemsize


def elementwise_block(tokens: int, width: int, itemsize: int, layout: str | None) -> tuple[int, int]:
    """Returns the rows and columns of the smallest block of y that makes a full transfer."""
    if layout in ("gate_up", "up_gate"):
        # A grid step writes one block of each output, so only whole rows can hold both halves of the gradient.
        columns = width
    else:
        # Near-equal parts keep the last block from being a sliver.
        columns = round_up(pl.cdiv(width, pl.cdiv(width, MAX_COLUMNS)), LANES)
    rows = min(tokens, pl.cdiv(MIN_TRANSFER, round_up(columns, LANES) * itemsize))
    return round_up(rows, row_step(itemsize, layout)), columns


def elementwise_vmem(block: tuple[int, int], itemsize: int, operands: int) -> int:
    """Returns the bytes of VMEM for double-buffered operands and temporaries. A packed operand counts as two."""
    return block[0] * round_up(block[1], LANES) * (2 * operands * itemsize + 4 * TEMPORARIES)


def fit_elementwise(
    block: tuple[int, int], itemsize: int, layout: str | None, operands: int, budget: int
) -> tuple[int, int] | None:
    """Shrinks `block` to `budget`, rows first. Returns None if it must keep whole rows and they are too wide."""
    (rows, columns), step = block, row_step(itemsize, layout)
    while elementwise_vmem((rows, columns), itemsize, operands) > budget:
        if rows > step:
            rows -= step
        elif layout in ("gate_up", "up_gate") or columns <= LANES:
            return None
        else:
            columns = round_up(columns // 2, LANES)
    return rows, columns


def gemm_block(tokens: int, width: int, hidden: int, itemsize: int, layout: str | None) -> tuple[int, int, int]:
    """Returns the rows (M), columns (N) and depth (K) of the fused GEMM's preferred block.

    A block of each weight is one full transfer. The weights are read again for each block of rows, so those are tall.
    """
    columns = 512
    depth, rows = MIN_TRANSFER // (columns * itemsize), 2048 // itemsize
    return (
        min(rows, round_up(tokens, row_step(itemsize, layout))),
        min(columns, round_up(width, LANES)),
        min(depth, round_up(hidden, LANES)),
    )


def gemm_vmem(block: tuple[int, int, int], itemsize: int, outputs: int) -> int:
    """Returns the bytes of VMEM for double-buffered x, weights, biases and outputs, accumulators and temporaries."""
    rows, columns, depth = block
    buffers = rows * depth + 2 * columns * depth + 2 * row_step(itemsize, None) * columns + outputs * rows * columns
    return 2 * buffers * itemsize + (2 + TEMPORARIES) * 4 * rows * columns


def fit_gemm(block: tuple[int, int, int], itemsize: int, outputs: int, budget: int) -> tuple[int, int, int]:
    """Shrinks `block` to `budget` by lowering its rows to a multiple of 128. A block of 128 rows fits every chip."""
    rows, columns, depth = block
    while rows > LANES and gemm_vmem((rows, columns, depth), itemsize, outputs) > budget:
        rows = round_up(rows, LANES) - LANES
    return rows, columns, depth
