"""How the elementwise kernels index tensors of any shape and strides.

The output is cut into vectors of `lanes` neighbouring elements, one for each thread's load or store. They are as wide
as every address allows: 16 bytes at best, and 8 for a packed width of 2 × 3420. Vectors are numbered in the output's
memory order and dealt out to programs, so no width leaves a program partly idle. Dimensions that can be merged are
merged first: contiguous tensors need no division at all, and rows with gaps need one per vector.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

MAX_BYTES = 16
PAIRS = {"gate": "up", "d_gate": "d_up"}  # These views alternate in memory if the layout is interleaved.


@dataclass(frozen=True)
class Indexing:
    count: int  # The number of vectors.
    sizes: tuple[int, ...] | None  # Innermost first, and without the outermost, which would only make more variants.
    strides: dict[str, tuple[int, ...]]  # Each view's steps: from lane to lane, from vector to vector, then outwards.
    lanes: int
    paired: bool  # Interleaved data is moved as gate-up pairs, in vectors of twice as many elements as lanes.
    int64: bool  # Offsets need 64 bits.


def plan(views: Mapping[str, Tensor | None], order: Tensor, layout: str | None, period: int = 0) -> Indexing:
    """The indexing of views that have one shape.

    Args:
        order: The tensor whose memory order to follow.
        period: If given, no vector crosses a multiple of this many elements.
    """
    given = {name: view for name, view in views.items() if view is not None}
    sizes, strides = _merge(given, order)

    def aligned_to(name: str) -> int:
        itemsize = given[name].element_size()
        return math.gcd(MAX_BYTES // itemsize, given[name].data_ptr() // itemsize, *strides[name][1:])

    def alternate(gate: str, up: str) -> bool:
        return strides[gate][0] == 2 and given[up].data_ptr() - given[gate].data_ptr() == given[gate].element_size()

    pairs = {gate: up for gate, up in PAIRS.items() if gate in given and layout == "interleaved"}
    paired = bool(pairs) and all(alternate(gate, up) and aligned_to(gate) >= 2 for gate, up in pairs.items())
    lanes = math.gcd(
        MAX_BYTES // max(view.element_size() for view in given.values()),
        sizes[0],
        period,
        *(aligned_to(name) for name in given if strides[name][0] == 1),
        *(aligned_to(gate) // 2 for gate in pairs if paired),
    )
    sizes[0] //= lanes
    reach = max(sum((n - 1) * s for n, s in zip(v.shape, v.stride(), strict=True)) for v in given.values())
    steps = {name: (s[0], s[0] * lanes, *s[1:]) for name, s in strides.items()}
    int64 = max(reach, order.numel()) >= 2**31
    return Indexing(math.prod(sizes), tuple(sizes[:-1]) or None, steps, lanes, paired, int64)


def _merge(views: dict[str, Tensor], order: Tensor) -> tuple[list[int], dict[str, list[int]]]:
    """Sizes and strides, innermost first, with each dimension that continues the one before it merged into that."""
    sizes: list[int] = []
    strides: dict[str, list[int]] = {name: [] for name in views}
    for dim in sorted((d for d in range(order.ndim) if order.shape[d] != 1), key=order.stride):
        if sizes and all(view.stride(dim) == strides[name][-1] * sizes[-1] for name, view in views.items()):
            sizes[-1] *= order.shape[dim]
        else:
            sizes.append(order.shape[dim])
            for name, view in views.items():
                strides[name].append(view.stride(dim))
    return (sizes, strides) if sizes else ([1], {name: [1] for name in views})
