"""Every CuTe kernel and tile on ragged shapes, and some with adapters, as a program for compute-sanitizer to watch."""

import itertools

import torch

from swiglu import Activation
from swiglu.kernels import costs
from swiglu.kernels.cute.backend import CuteBackend
from swiglu.kernels.cute.gemm import tiles
from swiglu.kernels.interface import Activate, ActivateBackward, DownBackward, GateUp, Options, Quantization

SILU, E4M3 = Activation(), torch.float8_e4m3fn


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def pair(layout, *shape):
    return (empty(*shape[:-1], 2 * shape[-1]), None) if layout else (empty(*shape), empty(*shape))


def calls():
    backend = CuteBackend()
    for layout, width in ((None, 77), ("up_gate", 3420), ("interleaved", 1028)):
        x, dx, y = pair(layout, 3, width), pair(layout, 3, width), empty(3, width)
        yield backend.activate, Activate(*x, y), Options(SILU, layout)
        yield backend.activate_backward, ActivateBackward(y, *x, *dx), Options(SILU, layout)
    costs.sm_count = lambda device: 2  # Then each block has several tiles, and the ring goes round.
    for m, n, k in ((67, 48, 16), (261, 304, 336)):
        x, y = empty(m, k), empty(m, n)
        for tile, layout in zip(tiles.GATE_UP, itertools.cycle((None, "interleaved"))):
            w = (empty(2 * n, k), None) if layout else (empty(n, k), empty(n, k))
            with costs.forced(tile):
                yield backend.gate_up, GateUp(x, *w, *pair(layout, n), y, *pair(layout, m, n)), Options(SILU, layout)
        for tile, layout in zip(tiles.DOWN_BACKWARD, itertools.cycle((None, "interleaved"))):
            h = pair(layout, m, n)
            with costs.forced(tile):
                yield backend.down_backward, DownBackward(x, empty(k, n), *h, *h, y), Options(SILU, layout)
        for rank, layout, which in ((16, "up_gate", 0), (96, None, 4)):
            u, h, factors = empty(m, rank), pair(layout, m, n), pair(layout, rank, n)
            w = (empty(2 * n, k), None) if layout else (empty(n, k), empty(n, k))
            operands = GateUp(x, *w, None, None, y, *h, u=u, factor_gate=factors[0], factor_up=factors[1])
            with costs.forced(tiles.GATE_UP[which]):
                yield backend.gate_up, operands, Options(SILU, layout)
            operands = DownBackward(x, empty(k, n), *h, *h, y, u, empty(rank, n))
            with costs.forced(tiles.DOWN_BACKWARD[which]):
                yield backend.down_backward, operands, Options(SILU, layout)
        for tile in tiles.GATE_UP_FP8:
            shapes = {"x_scale": (m, 1), "w_gate_scale": (2 * n, 1), "y_scale": (), "actual_scale": ()}
            scales = {name: empty(*shape, dtype=torch.float32) for name, shape in shapes.items()}
            x8, w8, y8 = (empty(*shape, dtype=E4M3) for shape in ((m, k), (2 * n, k), (m, n)))
            operands = GateUp(x8, w8, None, empty(2 * n), None, y8, **scales)
            with costs.forced(tile):
                yield backend.gate_up, operands, Options(SILU, "gate_up", Quantization(E4M3))


if __name__ == "__main__":
    print(len([plan(operands, options)(operands) for plan, operands, options in calls()]), "launches")
    torch.cuda.synchronize()
