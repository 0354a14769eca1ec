"""The `torch` backend's kernels around an adapter."""

import torch

from swiglu.kernels import grouped, lora, torch_grouped
from swiglu.kernels.grouped import Routing
from swiglu.layout import rows


def pack(pieces: list[lora.Piece], unpack: bool, operands: lora.Pack) -> None:
    dtype = getattr(operands, pieces[0].factor).dtype
    for name, value in (lora.unpacked(operands, pieces) if unpack else lora.packed(operands, pieces, dtype)).items():
        getattr(operands, name).copy_(value)


def skinny(t: lora.Skinny) -> None:
    if t.projected is not None:
        projected = torch.mm(rows(t.wide), t.factor.T, out=rows(t.projected))
        if t.wide_up is not None and t.factor_up is not None:
            projected.addmm_(rows(t.wide_up), t.factor_up.T)
    for wide, d_factor in ((t.wide, t.d_factor), (t.wide_up, t.d_factor_up)):
        if t.narrow is not None and wide is not None and d_factor is not None:
            torch.mm(rows(t.narrow).T, rows(wide), out=d_factor)


def grouped_skinny(gathers: bool, t: lora.Skinny) -> None:
    assert t.routing is not None
    r, wide = Routing.of(t.routing, t.rows, len(t.factor)), rows(t.wide)
    tokens = r.tokens if gathers else None
    if t.projected is not None:
        t.projected.copy_(torch_grouped.by_expert(wide, tokens, t.factor, None, r.offsets, t.rows))
        if t.weighted is not None and t.weights is not None:
            t.weighted.copy_(t.projected * torch_grouped.routing_weights(t.weights, r.slots))
    if t.narrow is not None and t.d_factor is not None:
        tokens = torch.arange(t.rows, device=wide.device) if tokens is None else tokens
        torch_grouped.wgrad(grouped.GroupedWgrad(t.narrow, wide, t.d_factor, r.offsets, tokens))
