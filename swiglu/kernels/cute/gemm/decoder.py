"""Loads Wᵀ from quantised weights: a fourth warpgroup decodes them into the stage that TMA would have filled.

That costs more than decoding in registers, as `weight_only/` does. In return the consumers do not know the difference,
so the down projection's backward keeps its long epilogue, hidden by ping-pong. A step is 64 rows of the stored matrix.
Their codes are copied a few steps ahead, across the ends of tiles too, into a ring of the decoder's own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute, range_constexpr

from swiglu.kernels.costs import STEP_BYTES
from swiglu.kernels.cute import decoding
from swiglu.kernels.cute.decoding import MXFP4, UNIT_BYTES, WORD_BYTES, Format, Scale
from swiglu.kernels.cute.gemm import gather, pipeline
from swiglu.kernels.cute.gemm.scheduler import TileCoordinate, from_lane
from swiglu.kernels.cute.launch import Arguments, Numbers
from swiglu.kernels.cute.ptx import copy_or_zeros, load_vector, load_word, store_vector
from swiglu.kernels.interface import Refusal

THREADS, WARPS = 128, 4
SIDE = STEP_BYTES // 2  # A stage is made of square pieces, with this many weights along K and along N.
MOST_AHEAD = 4


class Unit(NamedTuple):
    """The addresses of a unit's codes and of its scale."""

    codes: Int64
    scale: Int64


class Cursor(NamedTuple):
    """This thread's first unit of some step: its row and its number in the stored matrix, and its addresses."""

    row: Uint32
    unit: Uint32
    place: Unit


class Decoder(NamedTuple):
    thread: Uint32
    weights: Sequence[cute.Tensor]  # These are from `describe`.
    slots: Uint32  # This is the address of its own ring, and the next is that of the stages that it fills.
    stages: Uint32
    work: Any


def stored(x: torch.Tensor, name: str, w: torch.Tensor, scale: torch.Tensor) -> decoding.Stored | Refusal:
    """What a planner needs to know of the weight in x·wᵀ."""
    if x.shape[-1] < MOST_AHEAD * SIDE:
        return Refusal(f"its decoder looks {MOST_AHEAD * SIDE} terms ahead, and needs a K that long")
    return decoding.stored(x, name, [(w, scale)], transposed=True)


def describe(arguments: Arguments, numbers: Numbers, name: str, format: Format) -> tuple[cute.Tensor, cute.Tensor]:
    """The codes and the scales, which `kernel.launch` takes for its `weights`."""
    codes = decoding.bytes_of(arguments[name], numbers, name, "codes", UNIT_BYTES)
    return codes, decoding.bytes_of(arguments[f"{name}_scale"], numbers, name, "scales", format.scale_step)


def create(weights: Sequence[cute.Tensor], slots: cute.Pointer, work: Any) -> Decoder:
    addresses = [from_lane(pointer.toint(), 0) for pointer in (slots, work.w_stages.iterator)]
    return Decoder(gather.my_thread() % THREADS, weights, addresses[0], addresses[1], work)


def start(decoder: Decoder, at: TileCoordinate, gemm: Any) -> Uint32:
    """Starts to copy the first tile's first steps, and returns the slot of the first."""
    for slot in range(_ahead(gemm)):
        _fetch(decoder, _advance(decoder, _cursor(decoder, at, gemm), slot), Uint32(slot), gemm)
    return Uint32(0)


@cute.jit
def decode_tile(
    decoder: Decoder, at: TileCoordinate, following: TileCoordinate, step: Uint32, slot: Uint32, gemm: Constexpr
) -> tuple[Uint32, Uint32]:
    """Fills a tile's stages from `step` on, and returns the next step and slot."""
    ring, steps, ahead = decoder.work.ring, decoder.work.scheduler.steps(Uint32(0)), _ahead(gemm)
    for _ in range_constexpr(gemm.rank_steps):  # An adapter's steps have nothing to decode, but the barrier counts.
        pipeline.wait_until_empty(ring, gemm.tile, step)
        pipeline.arrive(ring, gemm.tile, step)
        step += 1
    here = _cursor(decoder, at, gemm)
    coming = _advance(decoder, here, ahead)
    for k in cutlass.range(steps, unroll=1):
        cute.arch.cp_async_wait_group(ahead - 1)
        units = _read(decoder, here, slot, gemm)
        pipeline.wait_until_empty(ring, gemm.tile, step)
        _store(decoder, units, step, gemm)
        pipeline.arrive(ring, gemm.tile, step)
        if k + ahead == steps:
            coming = _cursor(decoder, following, gemm)
        _fetch(decoder, coming, slot, gemm)
        here, coming = _advance(decoder, here, 1), _advance(decoder, coming, 1)
        step, slot = step + 1, (slot + 1) % ahead
    return step, slot


def _across(gemm: Any) -> int:
    """A row of a piece has this many units."""
    return SIDE // gemm.format.unit


def _shares(gemm: Any) -> list[tuple[int, int]]:
    """A thread's units in a step. Each is so many rows and units away from the first."""
    across = _across(gemm)
    return [(row % SIDE, row // SIDE * across) for row in range(0, gemm.tile.n, THREADS // across)]


def _slot_bytes(gemm: Any) -> int:
    return len(_shares(gemm)) * THREADS * (UNIT_BYTES + WORD_BYTES)


def _ahead(gemm: Any) -> int:
    return min(gemm.tile.codes_bytes // _slot_bytes(gemm), MOST_AHEAD)


def _in_slot(decoder: Decoder, slot: Uint32, share: int, gemm: Any) -> tuple[Uint32, Uint32]:
    """Where a unit's codes and its scale wait. A thread reads only what it copied itself, so this needs no barrier."""
    codes = decoder.slots + slot * _slot_bytes(gemm)
    scales = codes + len(_shares(gemm)) * THREADS * UNIT_BYTES
    return (
        codes + decoder.thread * UNIT_BYTES + share * THREADS * UNIT_BYTES,
        scales + decoder.thread * WORD_BYTES + share * THREADS * WORD_BYTES,
    )


def _cursor(decoder: Decoder, at: TileCoordinate, gemm: Any) -> Cursor:
    row, unit = decoder.thread // _across(gemm), decoder.thread % _across(gemm) + at.column // gemm.format.unit
    return Cursor(row, unit, Unit(*(decoding.address(t, row, unit, at.expert) for t in decoder.weights)))


def _advance(decoder: Decoder, cursor: Cursor, steps: int) -> Cursor:
    return Cursor(cursor.row + steps * SIDE, cursor.unit, _moved(decoder, cursor.place, steps * SIDE, 0))


def _moved(decoder: Decoder, place: Unit, rows: int, units: int) -> Unit:
    parts = zip(place, decoder.weights, strict=True)
    return Unit(*(address + Int64(rows) * t.stride[0] + units * t.stride[1] for address, t in parts))


def _fetch(decoder: Decoder, cursor: Cursor, slot: Uint32, gemm: Any) -> None:
    all_rows, all_units, _ = decoder.weights[0].shape
    for share, (rows, units) in enumerate(_shares(gemm)):
        codes, scale = _moved(decoder, cursor.place, rows, units)
        exists = (Int32(cursor.row) < all_rows - rows) & (Int32(cursor.unit) < all_units - units)
        to_codes, to_scale = _in_slot(decoder, slot, share, gemm)
        copy_or_zeros(to_codes, codes, UNIT_BYTES, exists)
        copy_or_zeros(to_scale, scale & -WORD_BYTES, WORD_BYTES, exists)
    cute.arch.cp_async_commit_group()


def _read(decoder: Decoder, cursor: Cursor, slot: Uint32, gemm: Any) -> list[tuple[list[Int32], Int32, Int32]]:
    """For each unit, its codes, the word that holds its scale, and the scale's `Scale.place`."""
    units = []
    for share, distance in enumerate(_shares(gemm)):
        codes, scale = _in_slot(decoder, slot, share, gemm)
        byte = Int32(_moved(decoder, cursor.place, *distance).scale) & WORD_BYTES - 1
        units.append((load_vector(codes), load_word(scale), Int32(1) << 8 * byte))
    return units


def _store(decoder: Decoder, units: Sequence[Any], step: Uint32, gemm: Any) -> None:
    """Decodes the units, and writes them with the swizzle that TMA would."""
    across, format, vectors = _across(gemm), gemm.format, gemm.format.unit * 2 // UNIT_BYTES
    row, first_vector = decoder.thread // across, decoder.thread % across * vectors
    here = decoder.stages + step % gemm.tile.stages * (gemm.tile.n * STEP_BYTES) + row * STEP_BYTES
    is_large = decoding.any_large([scale for _, scale, _ in units]) if format == MXFP4 else None
    for share, (words, scale, place) in enumerate(units):
        if format == MXFP4:
            pairs = decoding.mxfp4(words, [Scale.of(scale, place)] * len(words), is_large)
        else:
            factors = [scale.bitcast(Float32)] * 2
            pairs = [decoding.fp8(word >> bit, gemm.dtype, factors) for word in words for bit in (0, 16)]
        for j in range(vectors):
            to = here + ((first_vector + j) ^ row % 8) * UNIT_BYTES + share * THREADS // across * STEP_BYTES
            store_vector(to, pairs[4 * j : 4 * j + 4])
