import cutlass
from cutlass import cute


def gated(gate, up):
    gate, up = gate.to(cutlass.Float32), up.to(cutlass.Float32)
    return gate * cute.math.rcp(1.0 + cute.math.exp(-gate, fastmath=True), approx=True, ftz=True) * up


@cute.kernel
def interleaved_kernel(x, y):
    across, row, _ = cute.arch.block_idx()
    vector = across * 128 + cute.arch.thread_idx()[0]
    if vector < y.shape[1][1]:
        pairs = x[None, (row, vector)].load().reshape((2, 4))  # one load, then (gate or up, which pair)
        y[None, (row, vector)].store(gated(pairs[0, None], pairs[1, None]).to(y.element_type))


@cute.jit
def interleaved(x, y):
    x, y = cute.zipped_divide(x, (1, 8)), cute.zipped_divide(y, (1, 4))  # eight inputs give four results
    tokens, vectors = y.shape[1]
    interleaved_kernel(x, y).launch(grid=(cute.ceil_div(vectors, 128), tokens, 1), block=(128, 1, 1))
