"""Low-rank adapters (Hu et al., 2021): a projection's weight acts as W + scale · B·A, though that sum is never built.

With u = x·(scale · A)ᵀ, the projection is [x, u]·[W, B]ᵀ: the same GEMM, with a few more steps along K. Its dgrad is
[d, du]·[W; scale · A], with du = d·B. So the kernels need just two *factors*, scale · A and Bᵀ, and backward is forward
with the two swapped.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

MAX_RANK = 256
RANK_MULTIPLE = 16  # One tensor-core instruction sums this many terms, so a factor's rank is padded with zeros to it.
SEPARATE, PACKED = ("gate", "up", "down"), ("gate_up", None, "down")  # These are the keys of `lora=`.


class LoRA(NamedTuple):
    """A projection's adapter, which adds `scale * dropout(x) @ a.mT @ b.mT` to its output.

    Its matrices may have any strides and any floating-point dtype. They are multiplied in x's, as under autocast.

    Attributes:
        a: [rank, in], with a rank from 1 to 256. For `experts` it is [experts, rank, in].
        b: [out, rank], or [experts, out, rank]. For a packed weight, its rows are in that weight's layout.
        scale: It is alpha / rank in LoRA, and alpha / √rank in rsLoRA.
        dropout: The probability of dropping an element of the adapter's input. Pass 0 when not training.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0
    dropout: float = 0.0


def padded(rank: int) -> int:
    return (rank + RANK_MULTIPLE - 1) // RANK_MULTIPLE * RANK_MULTIPLE


def by_projection(adapters: Mapping[str, LoRA], packed: bool) -> list[LoRA | None]:
    """The adapters of gate, up and down. A packed weight's takes the gate's place."""
    keys = PACKED if packed else SEPARATE
    if not isinstance(adapters, Mapping):
        raise TypeError(f"lora must be a dict such as {{{keys[0]!r}: LoRA(a, b)}}, but is a {type(adapters).__name__}")
    for key, adapter in adapters.items():
        if key is None or key not in keys:
            raise ValueError(f"lora has the key {key!r}, but the projections here are {tuple(filter(None, keys))}")
        if adapter is not None:
            _check(key, adapter)
    return [adapters.get(key) if key else None for key in keys]


def _check(key: str, adapter: LoRA) -> None:
    """The op checks the rest, once for each signature."""
    if not isinstance(adapter, LoRA):
        raise TypeError(f"lora[{key!r}] must be a swiglu.LoRA, but is a {type(adapter).__name__}")
    a, b, scale, dropout = adapter
    if a is None or b is None:
        raise TypeError(f"lora[{key!r}] needs both a and b, but one is None")
    if not (isinstance(scale, (int, float)) and isinstance(dropout, (int, float))):
        kinds = f"{type(scale).__name__} and {type(dropout).__name__}"
        raise TypeError(f"lora[{key!r}] must have Python numbers as its scale and dropout, but has {kinds}")
    if not (-math.inf < scale < math.inf and 0 <= dropout <= 1):
        raise ValueError(f"lora[{key!r}] needs a finite scale and a dropout from 0 to 1, but has {scale} and {dropout}")


def public_name(operand: str, packed: bool) -> str:
    """How the caller wrote an op's operand: `lora_b_up` is `lora['up'].b`."""
    _, matrix, *projection = operand.split("_")
    return f"lora[{projection[0] if projection else (PACKED if packed else SEPARATE)[0]!r}].{matrix}"
