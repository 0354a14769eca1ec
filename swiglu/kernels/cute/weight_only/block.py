"""What is compiled into the kernel, and what one of its thread blocks knows while it runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int32, Uint32, cute

from swiglu.activation import Activation
from swiglu.kernels.costs import STEP_BYTES
from swiglu.kernels.cute.decoding import MXFP4, UNIT_BYTES, Format
from swiglu.kernels.cute.weight_only.tiles import Ring, Tile

BOX_COLUMNS = STEP_BYTES // 2  # A box of x has this many.
BOX_UNITS = STEP_BYTES // UNIT_BYTES  # A row of a box of codes has this many.
SCALES_BYTES = 2048  # A box of transposed codes has this much room for its scales.


class Gemm(NamedTuple):
    dtype: Any
    format: Format
    tile: Tile
    activation: Activation | None  # Given this, a thread's two rows of weights are a gate and its up.
    scheduler: str  # It names a function in `schedulers.py`.
    one_token: bool  # A task has a single row of x.
    cluster: int
    rank: int
    transposed: bool = False  # The weights are packed along N, as in dgrad.

    def ring(self, tokens: int) -> Ring:
        x_rows, boxes_per_codes = 1 if self.one_token else tokens, BOX_UNITS * self.format.unit // BOX_COLUMNS
        return self.tile.ring(tokens, x_rows, boxes_per_codes, SCALES_BYTES * self.transposed)

    @property
    def has_chunks(self) -> bool:
        """Whether its scales come as `scales.py` describes."""
        return self.format == MXFP4 and not self.transposed

    @property
    def stored_width(self) -> int:
        """A box of codes has this many bytes of each of the stored matrix's rows."""
        return self.tile.rows // self.format.unit * UNIT_BYTES if self.transposed else STEP_BYTES

    @property
    def columns(self) -> int:
        """A tile has this many of the output's."""
        return self.tile.rows // (1 if self.activation is None else 2)

    @property
    def starts_early(self) -> bool:
        """Whether the scheduler may run before PDL's wait. It reads the routing, which the last kernel may be writing.

        So it must need none, or follow a kernel of the same call: the gate-up GEMM, or the copy that sorts x.
        """
        follows_copy = self.scheduler == "grouped" and self.activation is not None
        return self.scheduler in ("dense", "by_token") or follows_copy


class Block(NamedTuple):
    """What a thread block multiplies, and where. A thread has one row of weights in each half of the tile."""

    warp: Uint32
    lane: Uint32
    shared: Uint32  # This is the address of the stages of x, which the slots of codes follow.
    barriers: cute.Pointer
    x: Any  # It is a `tma.Copy`.
    codes: Sequence[Any]  # Each half of the tile has a `tma.Copy`, and a first row.
    rows: Sequence[Uint32]
    expert: Uint32 | None
    columns: Sequence[Uint32]  # This thread's two rows of the weights are these of the tile.
    # These are the addresses of the first scale that it loads in each of them. Transposed, it is the whole matrix.
    scales: Any
    first_unit: Uint32  # The block's part of K starts here, and takes this many steps.
    steps: Uint32
    units: Int32  # A row has this many from `first_unit` to its end.
    x_row: Any = None  # The present tile of tokens starts at this row of x.
    steps_before: Any = None  # The earlier ones have passed this many steps through the ring.


def step_units(ring: Ring) -> int:
    return BOX_UNITS // ring.steps_per_box
