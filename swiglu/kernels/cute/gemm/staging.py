"""From the accumulator's layout to that of memory.

A warp holds 16 rows of every 64, and a thread two neighbouring columns of every 8. Stored from there, each access would
move 4 bytes and half fill a sector. So a warp passes a chunk of its rows through a buffer of its own, writing with
`stmatrix` and reading back whole vectors. After that an epilogue is an elementwise kernel. No other warp is involved,
so it needs no barrier, and the 16 KiB that eight such buffers take leave the ring a fifth stage.
"""

import math

from cutlass import Uint32, cute
from cutlass.cute import Tensor, TensorSSA
from cutlass.cute.nvgpu import warp

from swiglu.kernels.cute import vectors

ROWS, MOST_COLUMNS = 16, 64
ELEMENTS = ROWS * MOST_COLUMNS


def chunk_width(columns: int) -> int:
    return math.gcd(columns, MOST_COLUMNS)


def chunk(accumulator: Tensor, slab: int, column: int, width: int) -> TensorSSA:
    """This thread's values in so many columns of the accumulator's slab-th 64 rows."""
    return cute.local_tile(cute.coalesce(accumulator[None, slab, 0]), (width // 2,), (column // width,)).load()


def my_columns(width: int) -> list[Uint32]:
    """The column of each of those values. They come in fours: two neighbours, and the two 8 rows below them."""
    return [i // 4 * 8 + Uint32(cute.arch.lane_idx()) % 4 * 2 + i % 2 for i in range(width // 2)]


def my_vectors(row: Uint32, column: Uint32, width: int, lanes: int) -> list[tuple[Uint32, Uint32]]:
    """The (vector, row) coordinates of what `read` gives this thread, in a slab's chunk that starts at (row, column)."""
    row += Uint32(cute.arch.thread_idx()[0]) // 32 % 4 * ROWS
    return [(column // lanes + vector, row + r) for vector, r in _within(width, lanes)]


def _within(width: int, lanes: int) -> list[tuple[Uint32, Uint32]]:
    across, lane = width // lanes, Uint32(cute.arch.lane_idx())
    return [(lane % across, first + lane // across) for first in range(0, ROWS, 32 // across)]


def _vectors(buffer: cute.Pointer, width: int, lanes: int) -> Tensor:
    """The buffer as (lanes, (vector, row)), swizzled so that neither side meets a bank conflict."""
    swizzle = cute.make_swizzle((width // 8).bit_length() - 1, 4, 3)
    return cute.make_tensor(cute.recast_ptr(buffer, swizzle), cute.make_layout((lanes, (width // lanes, ROWS))))


def write(buffer: cute.Pointer, values: TensorSSA) -> None:
    """Round a chunk into the buffer."""
    width, lane = 2 * cute.size(values.shape), Uint32(cute.arch.lane_idx())
    registers = cute.make_rmem_tensor((8, width // 16), buffer.dtype)
    registers.store(values.to(buffer.dtype).reshape(registers.shape))
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), buffer.dtype)
    cute.arch.sync_warp()  # the last chunk has been read
    for i in range(width // 16):
        # One instruction stores 16 × 16, and each lane names the address of half a row.
        cute.copy(atom, registers[None, i], _vectors(buffer, width, 8)[None, (2 * i + lane // ROWS, lane % ROWS)])
    cute.arch.sync_warp()


def read(buffer: cute.Pointer, width: int, lanes: int) -> list[TensorSSA]:
    return [vectors.load(_vectors(buffer, width, lanes), at) for at in _within(width, lanes)]
