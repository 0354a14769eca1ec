"""A module whose buffers have their dtypes for a reason."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class FixedDtypes(nn.Module):
    """`model.half()` or `model.to(torch.bfloat16)` would upcast FP8 weights and round scales. Here they only move."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Such casts leave integers alone.
        return super()._apply(lambda t: fn(t.view(_INTEGERS[t.element_size()])).view(t.dtype), recurse)
