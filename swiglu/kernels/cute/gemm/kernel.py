"""The persistent, warp-specialised kernel around the main loop: its shared memory, its warps' roles and its launch."""

from collections.abc import Sequence
from typing import Any

from cutlass import Constexpr, Int32, Int64, Uint8, Uint32, cute, range_constexpr
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import cpasync

from swiglu.kernels.cute.gemm import mainloop, pipeline, tma
from swiglu.kernels.cute.gemm.mainloop import GROUP, Product, Work
from swiglu.kernels.cute.launch import named

# The producer's warpgroup hands its registers to the consumers: (24 + 2 × 240) × 128 of the 65536.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240


@cute.kernel
def kernel(x: Any, weights: Any, operands: Any, product: Constexpr) -> None:
    x_stages, w_stages, buffers, ring = shared_memory(product)
    (m, k), n = x[1].shape, weights[0][1].shape[0]
    # Told that the K loop always runs, LLVM keeps an epilogue's first instructions behind the wait for wgmma.
    steps = max(cute.ceil_div(k, product.k_step * product.run), 1) * product.run
    work = Work(x_stages, w_stages, ring, (Uint32(m), Uint32(n)), Uint32(steps))
    warp = Uint32(cute.arch.make_warp_uniform(cute.arch.warp_idx()))
    if warp == 1:
        for i in range_constexpr(1 + product.matrices):
            cpasync.prefetch_descriptor((x, *weights)[i][0])
    pipeline.create(ring, product.tile)

    if warp < 4:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if warp == 0:
            mainloop.produce(x, weights, work, product)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        mainloop.consume(warp // 4 - 1, buffers[None, warp - 4].iterator, operands, work, product)


def shared_memory(product: Product) -> tuple[Any, ...]:
    """The stages of tokens and of weights, a buffer for each consumer warp, and the barriers."""
    tile, dtype, stages = product.tile, product.dtype, []
    free = cute.arch.get_dyn_smem(Uint8, alignment=1024)  # a swizzle repeats every 1024 bytes
    for rows, k_major in ((tile.tokens, True), (tile.n, product.k_major)):
        stages.append(tma.at(free, dtype, tma.swizzled(dtype, (rows, product.k_step, tile.stages), k_major)))
        free += cute.size(stages[-1]) * dtype.width // 8
    buffers = cute.make_tensor(free, cute.make_layout((product.buffer_bytes, 8)))
    return *stages, buffers, cute.recast_ptr(free + cute.size(buffers), dtype=Int64)


def launch(
    name: str, stream: Any, blocks: Int64, product: Product, x: Tensor, weights: Sequence[Tensor], operands: Any
) -> None:
    """`x` is (M, K) and each of `weights` is (N, K). `operands` are the epilogue's."""
    tile = product.tile
    x_copy = tma.loader(x, (tile.tokens, product.k_step))
    w_copies = tuple(tma.loader(w, (product.piece, product.k_step), product.k_major) for w in weights)
    named(name, kernel)(x_copy, w_copies, operands, product).launch(
        grid=[Int32(blocks), 1, 1],
        block=[3 * GROUP, 1, 1],
        smem=tile.ring_bytes + 8 * product.buffer_bytes,
        min_blocks_per_mp=1,  # which tells ptxas how many registers there are to share out
        stream=stream,
    )
