"""From the transposed accumulator to the output: the sum over a cluster, the pre-activations, and the activation.

Each block writes its part of the sum into its own shared memory, with a row for each token. The cluster's threads then
share out the tile, and add the parts through distributed shared memory, in the order of the ranks. So split-K needs no
atomics, no workspace and no second launch.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Uint32, cute
from cutlass.cute import Tensor, TensorSSA

from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated
from swiglu.kernels.cute.ptx import load_vector, ptx, store_vector, store_word
from swiglu.kernels.cute.weight_only.block import Block, Gemm

LANES = 4


class Views(NamedTuple):
    """Each is from `vectors.view`."""

    out: Tensor
    h_gate: Tensor | None
    h_up: Tensor | None
    addend: Tensor | None


def row_bytes(gemm: Gemm) -> int:
    """The padding gives each thread of a warp a bank of its own."""
    return 4 * (gemm.tile.rows + 4)


def share(total: Tensor, block: Block, gemm: Gemm) -> None:
    """For each 8 tokens, a thread holds four sums: two tokens in its first row of weights, and then in its second."""
    first, second = (block.shared + block.lane % 4 * 2 * row_bytes(gemm) + 4 * column for column in block.columns)
    for i in (i for i in range(cute.size(total)) if i % 4 < 2):
        token = (i // 4 * 8 + i % 2) * row_bytes(gemm)
        if gemm.transposed:  # Its two rows are then neighbours.
            store_vector(first + token, (total[i], total[i + 2]))
        else:
            store_word(first + token, total[i])
            store_word(second + token, total[i + 2])
    meet(gemm)


@cute.jit
def finish(flat: Any, block: Block, column_tile: Uint32, first_row: Uint32, tokens: Uint32, gemm: Constexpr) -> None:
    across, threads = gemm.columns // LANES, gemm.cluster * gemm.tile.threads
    me = Uint32(cute.arch.block_idx()[0]) * gemm.tile.threads + 32 * block.warp + block.lane
    vector = column_tile * across + me % across
    if vector < Uint32(flat[0].shape[1][0]):
        for token in cutlass.range(me // across, tokens, threads // across, unroll=4 if gemm.cluster == 1 else 1):
            at = block.shared + token * row_bytes(gemm) + me % across * (4 * LANES)
            _store(Views(*flat), at, (vector, first_row + token), gemm)


def _store(views: Views, at: Uint32, where: tuple[Uint32, Uint32], gemm: Gemm) -> None:
    result = _cluster_sum(at, gemm.cluster)
    if gemm.activation is not None:
        up = _cluster_sum(at + 4 * gemm.columns, gemm.cluster)
        vectors.store_gate_up(views.h_gate, views.h_up, where, result, up)
        result = gated(result, up, gemm.activation)
    if views.addend is not None:
        result += vectors.load(views.addend, where).to(Float32)
    vectors.store(views.out, where, result)


def _cluster_sum(at: Uint32, cluster: int) -> TensorSSA:
    if cluster == 1:
        parts = [load_vector(at, Float32)]
    else:
        places = [ptx("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", 1, Int32(at), Int32(r)) for r in range(cluster)]
        parts = [load_vector(theirs, Float32, "shared::cluster") for theirs in places]
    total = cute.make_rmem_tensor(LANES, Float32)
    for i in range(LANES):
        total[i] = sum((part[i] for part in parts[1:]), parts[0][i])
    return total.load()


def meet(gemm: Gemm) -> None:
    if gemm.cluster == 1:
        cute.arch.sync_threads()
    else:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
