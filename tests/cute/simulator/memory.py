"""Global and shared memory, which check each access's bounds and alignment."""

import numpy as np
import torch

from cute.simulator.ordering import GRAIN, Ordering
from swiglu.course.tracing.bounds import View

POISON = 0xFF  # Such bytes are NaN in every floating-point format, and as a scale.
SHARED_START, RANK_SHIFT = 1024, 24  # On a Hopper, a shared address also holds its block's rank in the cluster.
VECTOR = 16


class Global:
    """The operands, at their own addresses."""

    def __init__(self, operands):
        self.views = {name: View(t) for name, t in operands._asdict().items() if t is not None}

    def find(self, addresses, size, alignment):
        """The operand that holds each run of bytes, as its name, its storage's bytes, and the runs' places there."""
        assert not (addresses % alignment).any(), f"an address is not a multiple of {alignment}"
        every = addresses[:, None] + np.arange(size)
        for name, view in self.views.items():
            if 0 <= addresses[0] - view.storage.data_ptr() < view.storage.nbytes():
                inside = view.locate(every) >= 0
                is_word_of_scales = name.endswith("_scale") and size == 4
                if (inside.any(1) if is_word_of_scales else inside).all():
                    storage = torch.empty(0, dtype=torch.uint8).set_(view.storage).numpy()
                    return name, storage, (every - view.storage.data_ptr()).clip(max=len(storage) - 1)
        raise AssertionError(f"an access of {size} bytes is outside the operands")


class Shared:
    """Every block's bytes. Each method takes a warp for each address, and accesses at most a vector there."""

    def __init__(self, blocks, warps, cluster, size):
        self.bytes = np.full((blocks, size), POISON, np.uint8)
        self.ordering = Ordering(blocks, warps, cluster, size // GRAIN)

    def read(self, warps, addresses, size, is_async=False):
        blocks, offsets = self._locate(warps, addresses, size)
        self.ordering.read(*_grains(warps, blocks, offsets, size), is_async)
        return self._as_runs(size)[blocks, offsets // size]

    def write(self, warps, addresses, data, barrier=None):
        size = data.shape[1]
        blocks, offsets = self._locate(warps, addresses, size)
        self.ordering.write(*_grains(warps, blocks, offsets, size), barrier)
        self._as_runs(size)[blocks, offsets // size] = data

    def _as_runs(self, size):
        return self.bytes.reshape(len(self.bytes), -1, size)

    def _locate(self, warps, addresses, size):
        ranks, offsets, cluster = (
            addresses >> RANK_SHIFT,
            addresses % 2**RANK_SHIFT - SHARED_START,
            self.ordering.cluster,
        )
        assert not (offsets % size).any(), "a shared address is misaligned"
        assert offsets.min() >= 0 and offsets.max() < self.bytes.shape[1] and ranks.max() < cluster
        return warps // self.ordering.warps // cluster * cluster + ranks, offsets


def _grains(warps, blocks, offsets, size):
    """The accesses as `Ordering` takes them, with one for each grain that they touch."""
    count = max(size // GRAIN, 1)
    return warps.repeat(count), (blocks.repeat(count), (offsets[:, None] // GRAIN + np.arange(count)).ravel())


def swizzled(addresses, row_bytes=128):
    """Applies the swizzle for rows of 64 or 128 bytes, which goes by the address alone."""
    return addresses ^ addresses >> 3 & row_bytes - VECTOR
