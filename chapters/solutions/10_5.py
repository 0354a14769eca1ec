import cutlass
from cutlass import cute


def gated(gate, up):
    gate, up = gate.to(cutlass.Float32), up.to(cutlass.Float32)
    return gate * cute.math.rcp(1.0 + cute.math.exp(-gate, fastmath=True), approx=True, ftz=True) * up


@cute.kernel
def any_length_kernel(gate, up, y, length):
    vector = cute.arch.block_idx()[0] * 128 + cute.arch.thread_idx()[0]
    gate, up, y = [t[None, vector] for t in (gate, up, y)]
    left = length - 8 * vector  # elements from this vector's first to the end
    if left >= 8:
        y.store(gated(gate.load(), up.load()).to(y.element_type))
    else:
        for i in cutlass.range_constexpr(8):
            if i < left:
                y[i] = gated(gate[i], up[i]).to(y.element_type)


@cute.jit
def any_length(gate, up, y):
    vectors = [cute.zipped_divide(t, (8,)) for t in (gate, up, y)]
    blocks = cute.ceil_div(cute.size(y), 8 * 128)
    any_length_kernel(*vectors, cute.size(y)).launch(grid=(blocks, 1, 1), block=(128, 1, 1))
