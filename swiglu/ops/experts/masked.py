"""The grouped steps in plain torch, with static shapes and no writes, for ONNX and for batched gradients.

Every expert works on every row, and a mask picks out its own. That is slow, and it is all that those two can follow.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu.kernels.grouped import Routing
from swiglu.layout import rows


def sort(index: Tensor, experts: int) -> Tensor:
    """The flat routing. Its tiles are left as zeros, since only kernels read them."""
    chosen, slots = index.reshape(-1).long(), torch.arange(index.numel(), device=index.device)
    chosen = torch.where((chosen >= 0) & (chosen < experts), chosen, experts)
    order = (chosen * index.numel() + slots).argsort()  # No two keys are equal, so the order is stable.
    offsets = (chosen < torch.arange(experts + 1, device=index.device)[:, None]).sum(1)
    row_of_slot = torch.where(chosen < experts, order.argsort(), -1)
    parts = Routing(offsets, offsets[:1], offsets[:1], order, order // max(index.shape[-1], 1), row_of_slot)
    sizes = Routing.sizes(index.numel(), experts)
    return torch.cat([F.pad(part, (0, size - part.shape[0])) for part, size in zip(parts, sizes, strict=True)]).int()


class Groups:
    def __init__(self, flat: Tensor, slots: int, experts: int) -> None:
        routing, row = Routing.of(flat.long(), slots, experts), torch.arange(slots, device=flat.device)
        starts, ends = routing.offsets[:experts, None], routing.offsets[1 : experts + 1, None]
        self.is_member = ((starts <= row) & (row < ends))[:, :, None]  # It is [experts, rows, 1].
        is_written = row < routing.offsets[experts : experts + 1]
        self.slots = torch.where(is_written, routing.slots[:slots], 0)
        self.tokens = torch.where(is_written, routing.tokens[:slots], 0)
        self.rows = routing.rows[:slots]

    def own(self, by_row: Tensor) -> Tensor:
        """[experts, rows, n], in which each expert has zeros in the place of the others' rows."""
        return torch.where(self.is_member, by_row, by_row.new_zeros(()))

    def gather(self, by_token: Tensor) -> Tensor:
        return rows(by_token).index_select(0, self.tokens)

    def routing_weights(self, weights: Tensor) -> Tensor:
        """Each row's, as a column."""
        return weights.reshape(-1, 1).index_select(0, self.slots)

    def bias(self, b: Tensor) -> Tensor:
        return self.own(b[:, None]).sum(0)

    def linear(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        by_expert = x @ w.transpose(1, 2)
        return self.own(by_expert if b is None else by_expert + b[:, None]).sum(0)

    def adapted(self, by_row: Tensor, u: Tensor | None, factor: Tensor | None) -> Tensor:
        return by_row if u is None or factor is None else by_row + self.linear(u, factor.transpose(1, 2))

    def by_slot(self, by_row: Tensor, choices: torch.Size) -> Tensor:
        """[..., k, n], with zeros for a slot that has no row."""
        found = by_row.index_select(0, self.rows.clamp(min=0))
        return torch.where(self.rows[:, None] >= 0, found, found.new_zeros(())).reshape(*choices, by_row.shape[1])
