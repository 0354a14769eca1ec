"""The persistent, warp-specialised kernel around the main loop: its shared memory, its warps' roles and its launch."""

from collections.abc import Sequence
from typing import Any

from cutlass import Constexpr, Int32, Int64, Uint8, Uint32, cute, range_constexpr
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import cpasync

from swiglu.kernels.cute.gemm import mainloop, pipeline, scheduler, tma
from swiglu.kernels.cute.gemm.mainloop import WARPGROUP_THREADS, Gemm, Work
from swiglu.kernels.cute.launch import named

# The producer's warpgroup hands its registers to the consumers: (24 + 2 × 240) × 128 of the 65536.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240


@cute.kernel
def kernel(x: Any, weights: Any, operands: Any, group_m: Int32, gemm: Constexpr) -> None:
    x_stages, w_stages, buffers, ring = shared_memory(gemm)
    (m, k), n = x[1].shape, weights[0][1].shape[0]
    # Told that the K loop always runs, LLVM keeps an epilogue's first instructions behind the wait for wgmma.
    multiple = gemm.steps_per_promotion
    steps = max(cute.ceil_div(k, gemm.k_step * multiple), 1) * multiple
    work = Work(x_stages, w_stages, ring, scheduler.Grid(Uint32(m), Uint32(n), Uint32(group_m)), Uint32(steps))
    warp = Uint32(cute.arch.make_warp_uniform(cute.arch.warp_idx()))
    if warp == 1:
        for i in range_constexpr(1 + gemm.matrices):
            cpasync.prefetch_descriptor((x, *weights)[i][0])
    pipeline.create(ring, gemm.tile)

    if warp < 4:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if warp == 0:
            mainloop.produce(x, weights, work, gemm)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        mainloop.consume(warp // 4 - 1, buffers[None, warp - 4].iterator, operands, work, gemm)


def shared_memory(gemm: Gemm) -> tuple[Any, ...]:
    """The stages of tokens and of weights, a buffer for each consumer warp, and the barriers."""
    tile, dtype, stages = gemm.tile, gemm.dtype, []
    free = cute.arch.get_dyn_smem(Uint8, alignment=1024)  # A swizzle repeats every 1024 bytes.
    for rows, k_major in ((tile.tokens, True), (tile.n, gemm.k_major)):
        stages.append(tma.at(free, dtype, tma.swizzled(dtype, (rows, gemm.k_step, tile.stages), k_major)))
        free += cute.size(stages[-1]) * dtype.width // 8
    buffers = cute.make_tensor(free, cute.make_layout((gemm.buffer_bytes, 8)))
    return *stages, buffers, cute.recast_ptr(free + cute.size(buffers), dtype=Int64)


def launch(
    name: str, stream: Any, blocks: Int64, gemm: Gemm, x: Tensor, weights: Sequence[Tensor], operands: Any
) -> None:
    """`x` is (M, K) and each of `weights` is (N, K). `operands` are the epilogue's."""
    tile = gemm.tile
    x_copy = tma.loader(x, (tile.tokens, gemm.k_step))
    w_copies = tuple(tma.loader(w, (gemm.piece, gemm.k_step), gemm.k_major) for w in weights)
    named(name, kernel)(x_copy, w_copies, operands, scheduler.group_height(x.shape[0], tile.tokens), gemm).launch(
        grid=[Int32(blocks), 1, 1],
        block=[3 * WARPGROUP_THREADS, 1, 1],
        smem=tile.ring_bytes + 8 * gemm.buffer_bytes,
        min_blocks_per_mp=1,  # This tells ptxas how many registers there are to share out.
        stream=stream,
    )
