"""Every CuTe kernel and tile on ragged shapes, as a program for compute-sanitizer to watch."""

import torch

from swiglu import Activation
from swiglu.flex.ops import Format
from swiglu.kernels.cute import backend
from swiglu.kernels.cute.gemm import operands, tiles

SILU, E4M3 = Activation(), torch.float8_e4m3fn


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def pair(layout, *shape):
    return (empty(*shape[:-1], 2 * shape[-1]), None) if layout else (empty(*shape), empty(*shape))


def launches():
    for layout, width in ((None, 77), ("up_gate", 3420), ("interleaved", 1028)):
        yield backend.forward(layout, SILU), (*pair(layout, 3, width), empty(3, width))
        yield backend.backward(layout, SILU), (empty(3, width), *pair(layout, 3, width), *pair(layout, 3, width), None)
    operands.multiprocessors = lambda device: 2  # so that each block has several tiles, and the ring goes round
    for m, n, k in ((67, 48, 16), (261, 304, 336)):
        x, y = empty(m, k), empty(m, n)
        for i, tile in enumerate(tiles.GATE_UP):
            tiles.gate_up, layout = lambda *args, tile=tile: tile, (None, "interleaved")[i % 2]
            w = (empty(2 * n, k), None) if layout else (empty(n, k), empty(n, k))
            yield backend.gate_up(layout, SILU, False), (x, *w, *pair(layout, n), y, *pair(layout, m, n))
        for i, tile in enumerate(tiles.DOWN_BACKWARD):
            tiles.down_backward, layout = lambda *args, tile=tile: tile, (None, "interleaved")[i % 2]
            h = pair(layout, m, n)
            yield backend.down_backward(layout, SILU, False), (x, empty(k, n), *h, *h, y)
        for tile in tiles.FP8:
            tiles.flex_gate_up = lambda *args, tile=tile: tile
            scales = [empty(*shape, dtype=torch.float32) for shape in ((m, 1), (2 * n, 1), (), ())]
            inputs = empty(m, k, dtype=E4M3), scales[0], empty(2 * n, k, dtype=E4M3), scales[1], empty(2 * n)
            outputs = scales[2], None, empty(m, n, dtype=E4M3), scales[3], None
            yield backend.flex_gate_up("gate_up", SILU, Format(E4M3, True, True)), (*inputs, *outputs)


if __name__ == "__main__":
    print(sum(launcher(*tensors) for launcher, tensors in launches()), "launches")
    torch.cuda.synchronize()
