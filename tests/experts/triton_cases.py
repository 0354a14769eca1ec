"""Operands for the Triton kernels of routed experts, with the routing built in torch."""

import itertools

import torch

from swiglu.activation import resolve
from swiglu.kernels import grouped
from swiglu.kernels.interface import Options, Refusal
from swiglu.kernels.triton.backend import TritonBackend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNWRITTEN = 2**30  # An index that would fault, if a kernel followed one that the sort did not write.


def sort(index, experts):
    chosen = index.flatten().tolist()
    slots = sorted((slot for slot, e in enumerate(chosen) if 0 <= e < experts), key=chosen.__getitem__)
    offsets, tiles = [0, *itertools.accumulate(map(chosen.count, range(experts)))], []
    for expert, (start, end) in enumerate(itertools.pairwise(offsets)):
        tiles += [expert, len(tiles) // 4, start, end] * len(range(start, end, grouped.TILE_ROWS))
    row_of = {slot: row for row, slot in enumerate(slots)}
    tokens, rows = [slot // index.shape[1] for slot in slots], [row_of.get(slot, -1) for slot in range(len(chosen))]
    flat = torch.full((sum(grouped.Routing.sizes(len(chosen), experts)),), UNWRITTEN, dtype=torch.int32, device=DEVICE)
    routing = grouped.Routing.of(flat, len(chosen), experts)
    for part, values in zip(routing, (offsets, [len(tiles) // 4], tiles, slots, tokens, rows), strict=True):
        part[: len(values)] = torch.tensor(values, dtype=torch.int32)
    return routing


class Case:
    """A layer whose groups have the given sizes. Each kernel's method launches it, and returns its operands.

    Outputs start as NaN, and so do the inputs' rows past the last group.
    """

    def __init__(
        self, sizes, hidden, width, dtype, layout="gate_up", activation="silu", transposed=False, extras=True, odd=False
    ):
        self.hidden, self.width, self.dtype, self.experts = hidden, width, dtype, len(sizes)
        self.transposed, self.extras, self.odd = transposed, extras, odd  # Extras are the optional operands.
        self.options = Options(resolve(activation), layout)
        self.live = sum(sizes)
        absent = [-1, self.experts, 99][: 2 + self.live % 2] if self.live else []
        chosen = torch.tensor([e for e, size in enumerate(sizes) for _ in range(size)] + absent, dtype=torch.int64)
        self.index = chosen[torch.randperm(len(chosen))].view(-1, 2).to(DEVICE)
        self.tokens, self.rows = len(self.index), self.index.numel()
        self.routing = sort(self.index, self.experts)
        self.groups = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
        self.weights = torch.randn(self.tokens, 2, device=DEVICE).to(torch.float32 if extras else dtype)

    def strided(self, *shape, scale=1.0):
        values = (torch.randn(shape, device=DEVICE) * scale).to(self.dtype)
        if self.odd:
            return values.new_full((*shape[:-1], 3 * shape[-1] + 1), torch.nan)[..., 1::3].copy_(values)
        return values

    def stack(self, out, inner):
        shape = (inner, out) if self.transposed else (out, inner)
        values = self.strided(self.experts, *shape, scale=max(inner, 1) ** -0.5)
        return values.mT if self.transposed else values

    def by_row(self, columns, dtype=None):
        values = self.output(self.rows, columns, dtype=dtype)
        values[: self.live].normal_()
        return values

    def output(self, *shape, dtype=None):
        return torch.full(shape, torch.nan, dtype=dtype or self.dtype, device=DEVICE)

    def launch(self, kernel, record, *options, **given):
        known = self.routing._asdict() | given
        operands = record(*[known.get(name) for name in record._fields])
        self.plan = getattr(TritonBackend(), kernel)(operands, *options)
        assert not isinstance(self.plan, Refusal), self.plan
        self.plan(operands)
        return operands

    def gate_up(self, **given):
        n = self.width
        made = dict(x=self.strided(self.tokens, self.hidden), w_gate=self.stack(2 * n, self.hidden))
        made["y"] = self.output(self.rows, n)
        if self.extras:
            made |= dict(b_gate=self.strided(self.experts, 2 * n), h_gate=self.output(self.rows, 2 * n))
        return self.launch("grouped_gate_up", grouped.GroupedGateUp, self.options, **made | given)

    def linear(self, **given):
        made = dict(x=self.by_row(self.width), w=self.stack(self.hidden, self.width))
        made |= dict(out=self.output(self.rows, self.hidden), tokens=None)
        return self.launch("grouped_linear", grouped.GroupedLinear, self.options, **made | given)

    def down_backward(self, **given):
        n = self.width
        made = dict(d_out=self.strided(self.tokens, self.hidden), w_down=self.stack(self.hidden, n))
        made |= dict(gate=self.by_row(2 * n), weights=self.weights, d_gate=self.output(self.rows, 2 * n))
        if self.extras:
            made["y"] = self.output(self.rows, n)
            made["partials"] = self.output(self.rows, grouped.partial_sums(n), dtype=torch.float32)
        return self.launch("grouped_down_backward", grouped.GroupedDownBackward, self.options, **made | given)

    def wgrad(self, **given):
        m, n = self.width, self.hidden
        made = dict(by_row=self.by_row(m), by_token=self.strided(self.tokens, n))
        made["out"] = self.output(self.experts, n, m).mT if self.transposed else self.output(self.experts, m, n)
        return self.launch("grouped_wgrad", grouped.GroupedWgrad, **made | given)

    def weights_gradient(self, **given):
        made = dict(partials=self.by_row(grouped.partial_sums(self.width), torch.float32))
        made["d_weights"] = torch.full_like(self.weights, torch.nan)
        if self.extras:
            made |= dict(d_out=self.strided(self.tokens, self.hidden), b_down=self.strided(self.experts, self.hidden))
            made["index"] = self.index
        return self.launch("weights_gradient", grouped.WeightsGradient, **made | given)

    def bias_gradient(self, **given):
        made = dict(d=self.by_row(self.hidden), out=self.output(self.experts, self.hidden))
        if self.extras:
            made |= dict(d=self.strided(self.tokens, self.hidden), weights=self.weights)
        return self.launch("bias_gradient", grouped.BiasGradient, **made | given)
