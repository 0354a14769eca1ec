"""The tiles of the weight-only GEMMs, and which one a shape gets. The choices were measured on an H100."""

import math
from typing import NamedTuple

from swiglu.kernels.costs import STEP_BYTES

MOST_STAGES = 8
BARRIER_BYTES = 16 * MOST_STAGES
FEW_TOKENS = 16  # Up to here, `mma.sync` is faster than wgmma.
SM_BYTES, RESERVED_BYTES = 228 * 1024, 1024  # An SM has this much shared memory, and keeps some for each block.


class Ring(NamedTuple):
    """How a thread block's shared memory is divided, for one number of tokens.

    A *box* is 128 bytes of each row: 64 values of x, or all the codes that meet two or four such boxes of x.
    """

    tokens: int
    x_rows: int  # TMA loads this many rows of x: all of the tokens, or a single one.
    boxes: int  # A step takes this many boxes of x.
    steps_per_box: int  # A box of codes lasts for this many steps.
    stages: int  # There is room for this many steps of x.
    scales_bytes: int  # Each box of codes is followed by this much room for its scales.

    @property
    def has_few_tokens(self) -> bool:
        return self.tokens <= FEW_TOKENS

    @property
    def slots(self) -> int:
        """There is room for this many boxes of codes."""
        return math.ceil((self.stages - 1) / self.steps_per_box) + 1

    @property
    def box_bytes(self) -> int:
        """For `mma.sync`, each box of x starts two rows further into the swizzle, which avoids bank conflicts."""
        return (2 if self.x_rows == 1 else self.tokens + 2 * self.has_few_tokens) * STEP_BYTES

    @property
    def stage_bytes(self) -> int:
        return math.ceil(self.boxes * self.box_bytes / 1024) * 1024

    def slot_bytes(self, rows: int) -> int:
        return rows * STEP_BYTES + self.scales_bytes

    def size(self, rows: int) -> int:
        return self.stages * self.stage_bytes + self.slots * self.slot_bytes(rows)


class Tile(NamedTuple):
    tokens: tuple[int, ...]  # A block takes the first of these that holds its tokens, or else the last.
    warpgroups: int  # Each takes 64 rows of the weights.
    blocks: int  # This many share an SM.
    splits: int = 1  # This many thread blocks, which form a cluster, divide K.
    depth: int = 3  # The ring aims to hold this many boxes of codes. With more in flight, a few tokens measured slower.
    triggers: bool = False  # It lets the next kernel's blocks start as soon as its own have.
    preloads: bool = False  # It loads its first weights while the same call's first kernel still runs.

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups

    @property
    def warps(self) -> int:
        return 4 * self.warpgroups

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    def ring(self, tokens: int, x_rows: int, boxes_per_codes: int, scales_bytes: int) -> Ring:
        """The deepest ring that fits, up to `depth`, with the longest steps that leave it enough stages."""
        if tokens <= FEW_TOKENS:
            lengths, fewest_stages = [boxes_per_codes], 2
        else:
            lengths, fewest_stages = [n for n in (4, 2, 1) if n <= min(max(128 // tokens, 1), boxes_per_codes)], 3
        rings = (
            Ring(tokens, x_rows, boxes, boxes_per_codes // boxes, stages, scales_bytes)
            for boxes in lengths
            for stages in range(MOST_STAGES, fewest_stages - 1, -1)
            if stages <= max(self.depth * boxes_per_codes // boxes, fewest_stages)
        )
        room = SM_BYTES // self.blocks - RESERVED_BYTES - BARRIER_BYTES
        fitting = [ring for ring in rings if ring.size(self.rows) <= room]
        # A lap of whole boxes of codes is best, since the unrolled loop then knows more of its addresses.
        return next((ring for ring in fitting if ring.stages % ring.steps_per_box == 0), fitting[0])


# Each is for up to its own number of tokens.
DENSE = Tile((8,), 1, 4), Tile((16,), 1, 4, depth=2), *(Tile((tokens,), 2, 2) for tokens in (32, 64, 96, 128))
# Each has the relative time that a block takes of its SM. The more tokens share a decoded weight, the less each pays.
LONG = {
    Tile((256,), 2, 1): 1.0,
    Tile((224,), 2, 1): 0.9,
    Tile((192,), 2, 1): 0.82,
    Tile((192,), 3, 1): 1.13,
    Tile((160,), 3, 1): 1.06,
    Tile((128,), 2, 2): 0.6,
}
# Each is for groups whose mean size is at most this. They differ in size, so the tile has room for larger ones.
GROUPED = {4: Tile((8, 16), 1, 4), 24: Tile((8, 16, 32, 64), 2, 2), math.inf: Tile((32, 64, 96, 128), 2, 2)}
LARGE_GROUPS = Tile((64, 128, 192, 256), 2, 1)  # No other block hides its start and its epilogue, so K must be long.


class Problem(NamedTuple):
    """What the choice of a tile goes by."""

    scheduler: str
    tokens: float  # A matrix is expected to meet this many.
    matrices: int
    rows: int  # Each has this many rows, gate and up together.
    k: int
    row_bytes: int
    most_splits: int
    sm_count: int
    transposed: bool = False


def choose(problem: Problem) -> Tile:
    def serves(tile: Tile) -> bool:
        """Only wgmma's loop takes transposed weights, and only two warpgroups' rows make a width that TMA swizzles."""
        return not problem.transposed or (tile.tokens[0] > FEW_TOKENS and tile.warpgroups == 2)

    if problem.scheduler == "grouped":
        if problem.tokens >= 256 and problem.k >= 1280:
            return LARGE_GROUPS
        return next(tile for most, tile in GROUPED.items() if problem.tokens <= most and serves(tile))
    tile = next((tile for tile in filter(serves, DENSE) if problem.tokens <= tile.tokens[0]), None)
    tile = _with_splits(tile or min(filter(serves, LONG), key=lambda tile: _time(tile, problem)), problem)
    return _with_overlap(tile, problem)


def _with_overlap(tile: Tile, problem: Problem) -> Tile:
    """How the two kernels of unsorted experts overlap, by PDL.

    Blocks that start early land unevenly, in the gaps. So that measured slower after a dense GEMM or a grid of several
    waves, and so did loading early, unless the ring then holds all of a block's weights.
    """
    is_one_wave = _clusters(tile, problem) * tile.splits <= tile.blocks * problem.sm_count
    fits_ring = problem.row_bytes <= tile.splits * tile.depth * STEP_BYTES
    first, second = (problem.scheduler == name for name in ("by_slot", "by_token"))
    return tile._replace(triggers=first and is_one_wave, preloads=second and fits_ring)


def _clusters(tile: Tile, problem: Problem) -> int:
    return problem.matrices * math.ceil(problem.rows / tile.rows) * math.ceil(problem.tokens / tile.tokens[-1])


def _with_splits(tile: Tile, problem: Problem) -> Tile:
    """As many splits as fill one wave, unless nearly every SM has two blocks without any.

    A cluster lies within one GPC, so those of over two blocks leave gaps.
    """
    per_sm = _clusters(tile, problem) / problem.sm_count
    room = tile.blocks / per_sm
    splits = min(int(max(0.9 * room, min(room, 2))), problem.most_splits, problem.row_bytes // (2 * STEP_BYTES))
    if splits < 2 or per_sm > 1.75:
        return tile
    is_short = problem.row_bytes <= splits * 4 * STEP_BYTES  # Its time is then latency, which a deep ring hides.
    return tile._replace(splits=splits, depth=tile.depth if is_short else 2)


def _time(tile: Tile, problem: Problem) -> float:
    """The relative time of a `LONG` tile, on the SM that gets the most blocks."""
    splits = _with_splits(tile, problem).splits
    return math.ceil(_clusters(tile, problem) * splits / problem.sm_count) * LONG[tile] / splits
