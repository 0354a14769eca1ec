"""How the elementwise kernels walk tensors of any shape and strides.

The output is cut into vectors of `lanes` neighbouring elements, one for each thread's load or store. They are as wide
as every address allows: 16 bytes at best, and 8 for a packed width of 2 × 3420. Vectors are numbered in the output's
memory order and dealt out to programs, so no width leaves a program partly idle. Dimensions that can be merged are
merged first: contiguous tensors need no division at all, and rows with gaps need one a vector.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

MAX_BYTES = 16


@dataclass(frozen=True)
class Walk:
    count: int  # of vectors
    sizes: tuple[int, ...] | None  # innermost first; the outermost is the token count, and would only make variants
    strides: list[tuple[int, ...] | None]  # of each view: from lane to lane, from vector to vector, then outwards
    lanes: int
    paired: bool  # interleaved data is moved as gate-up pairs, twice as many elements as there are lanes
    wide: bool  # offsets need 64 bits


def over(views: Sequence[Tensor | None], order: Tensor, pairs: Sequence[int], period: int = 0) -> Walk:
    """The walk over views of one shape.

    Args:
        order: The tensor whose memory order to follow.
        pairs: The positions of the gate views that may be interleaved with the view after them.
        period: If given, no vector crosses a multiple of this many elements.
    """
    given = {i: view for i, view in enumerate(views) if view is not None}
    sizes, strides = _merge(given, order)

    def aligned_to(i: int) -> int:
        itemsize = given[i].element_size()
        return math.gcd(MAX_BYTES // itemsize, given[i].data_ptr() // itemsize, *strides[i][1:])

    def alternates(i: int) -> bool:
        return strides[i][0] == 2 and given[i + 1].data_ptr() - given[i].data_ptr() == given[i].element_size()

    paired = bool(pairs) and all(alternates(i) and aligned_to(i) >= 2 for i in pairs)
    lanes = math.gcd(
        MAX_BYTES // max(view.element_size() for view in given.values()),
        sizes[0],
        period,
        *(aligned_to(i) for i in given if strides[i][0] == 1),
        *(aligned_to(i) // 2 for i in pairs if paired),
    )
    sizes[0] //= lanes
    reach = max(sum((n - 1) * s for n, s in zip(v.shape, v.stride(), strict=True)) for v in given.values())
    steps = [(s[0], s[0] * lanes, *s[1:]) if (s := strides.get(i)) else None for i in range(len(views))]
    return Walk(math.prod(sizes), tuple(sizes[:-1]) or None, steps, lanes, paired, max(reach, order.numel()) >= 2**31)


def _merge(views: dict[int, Tensor], order: Tensor) -> tuple[list[int], dict[int, list[int]]]:
    """Sizes and strides, innermost first, with each dimension that continues the one before it merged into that."""
    sizes: list[int] = []
    strides: dict[int, list[int]] = {i: [] for i in views}
    for dim in sorted((d for d in range(order.ndim) if order.shape[d] != 1), key=order.stride):
        if sizes and all(view.stride(dim) == strides[i][-1] * sizes[-1] for i, view in views.items()):
            sizes[-1] *= order.shape[dim]
        else:
            sizes.append(order.shape[dim])
            for i, view in views.items():
                strides[i].append(view.stride(dim))
    return (sizes, strides) if sizes else ([1], {i: [1] for i in views})
