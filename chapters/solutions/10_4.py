import cutlass
from cutlass import cute


def gated(gate, up):
    gate, up = gate.to(cutlass.Float32), up.to(cutlass.Float32)
    return gate * cute.math.rcp(1.0 + cute.math.exp(-gate, fastmath=True), approx=True, ftz=True) * up


@cute.kernel
def mended_kernel(gate, up, y, where, tv, shape):
    thread, _, _ = cute.arch.thread_idx()
    across, down, _ = cute.arch.block_idx()  # in the grid's order
    gate, up, y, where = [t[None, (down, across)] for t in (gate, up, y, where)]
    # The coordinates go through every step that the data does.
    gate, up, y, where = [cute.composition(t, tv)[thread, None] for t in (gate, up, y, where)]
    if cute.elem_less(where[0], shape):
        y.store(gated(gate.load(), up.load()).to(y.element_type))


@cute.jit
def mended(gate, up, y):
    tile, tv = cute.make_layout_tv(cute.make_layout((8, 8), stride=(8, 1)), cute.make_layout((1, 8)))
    tiles = [cute.zipped_divide(t, tile) for t in (gate, up, y, cute.make_identity_tensor(y.shape))]
    down, across = cute.ceil_div(y.shape, tile)  # rounded up
    mended_kernel(*tiles, tv, y.shape).launch(grid=(across, down, 1), block=(64, 1, 1))
