import cutlass
from cutlass import cute


def gated(gate, up):
    gate, up = gate.to(cutlass.Float32), up.to(cutlass.Float32)
    return gate * cute.math.rcp(1.0 + cute.math.exp(-gate, fastmath=True), approx=True, ftz=True) * up


@cute.kernel
def interleaved_kernel(h, y):
    row, across, _ = cute.arch.block_idx()
    vector = across * 128 + cute.arch.thread_idx()[0]
    if vector < y.shape[1][1]:
        pairs = h[None, (row, vector)].load().reshape((2, 4))  # one load, then (gate or up, which pair)
        y[None, (row, vector)].store(gated(pairs[0, None], pairs[1, None]).to(y.element_type))


@cute.jit
def interleaved(h, y):
    h, y = cute.zipped_divide(h, (1, 8)), cute.zipped_divide(y, (1, 4))  # eight inputs give four results
    tokens, vectors = y.shape[1]
    # The rows go first, because a grid's second size stops at 65,535.
    interleaved_kernel(h, y).launch(grid=(tokens, cute.ceil_div(vectors, 128), 1), block=(128, 1, 1))
