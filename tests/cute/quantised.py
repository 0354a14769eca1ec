"""Operands and float64 results for the tests of the GEMMs on quantised weights."""

import itertools
from typing import NamedTuple

import pytest
import torch
from contract.harness import DEVICE, GPT_OSS, SILU, exact, pack, randn, unpack

from swiglu import mxfp4, weight_only
from swiglu.kernels import grouped
from swiglu.kernels.interface import Linear, Options, Refusal
from swiglu.kernels.launcher import is_hopper

E4M3 = torch.float8_e4m3fn
MXFP4, FP8, FP8_HALF = "mxfp4", "fp8", "fp8_half"  # The last has an x in float16.
SPARE_SLOTS = 3  # This many of a routing's slots have no expert, and so no row.
needs_hopper = pytest.mark.skipif(not is_hopper(torch.device(DEVICE)), reason="the GPU is not a Hopper")


class Case(NamedTuple):
    """What a kernel is compiled for, and how its operands lie."""

    format: str
    tile: str
    bias: str | None = None  # It is "both", "float32", or else "gate" or "up" for one side's alone.
    rank: int = 0
    layout: str | None = None
    saves: bool = False  # The outputs that are optional are wanted.
    per_tensor: bool = False  # FP8 has one scale, with strides of 0.

    def __str__(self):
        options = (name if value is True else str(value) for name, value in self._asdict().items() if value)
        return "-".join(options)

    @property
    def dtype(self):
        return torch.float16 if self.format == FP8_HALF else torch.bfloat16

    @property
    def options(self):
        return Options(GPT_OSS if self.bias or self.layout == "interleaved" else SILU, self.layout)

    def ragged(self, size):
        """Takes a multiple of 32 to an odd number of FP8's units of 16."""
        return size if self.format == MXFP4 else size - 16


def run(plan, operands, *options):
    launcher = plan(operands, *options)
    assert not isinstance(launcher, Refusal), launcher
    launcher(operands)


def padded(t, before, after):
    """The same values, in rows that have NaN on either side."""
    size = t.element_size()
    wide = torch.full((*t.shape[:-1], (before + t.shape[-1] + after) * size), 255, dtype=torch.uint8, device=DEVICE)
    return wide.view(t.dtype)[..., before : before + t.shape[-1]].copy_(t)


def strided(case, rows, columns):
    """A random matrix whose rows are aligned, but are not neighbours."""
    return padded(randn(rows, columns, dtype=case.dtype), 8, 8 + -columns % 8)


def poisoned(dtype, rows, columns, live=0):
    """A matrix of NaN below its first `live` rows. One more row lies behind it, to catch a stray store."""
    whole = torch.full((rows + 1, columns), torch.nan, dtype=dtype, device=DEVICE)
    whole[:live].normal_()
    return whole[:-1]


def pair(tensors):
    """The two operands for what `pack` returns."""
    return [*tensors, None][:2]


def poisoned_pair(case, rows, width):
    return pair([poisoned(case.dtype, rows, width * (2 if case.layout else 1)) for _ in range(1 if case.layout else 2)])


def assert_rounded(got, want, roundings=1):
    """`got` is from `poisoned`, and its rows past those of `want` must be untouched. The sums are in float32."""
    rtol, atol = roundings * torch.finfo(got.dtype).eps, 2e-3 * bool(roundings)
    torch.testing.assert_close(got[: len(want)].double(), want, rtol=rtol, atol=atol, equal_nan=True)
    assert got._base[len(want) :].isnan().all(), "a row past the last was written"


def assert_pair_rounded(case, got, want, roundings=1):
    for ours, theirs in zip(got, pack(*want, case.layout), strict=False):
        assert_rounded(ours, theirs, roundings)


def _random_weight(case, shape, deviation):
    """Codes and scales in padded rows. The rows of MXFP4's scales start at every alignment."""
    w = randn(*shape, dtype=torch.float32, scale=deviation)
    if case.format == MXFP4:
        varied = w.unflatten(-1, (-1, 32)) * 2.0 ** torch.randint(-2, 2, (*shape[:-1], shape[-1] // 32, 1)).to(DEVICE)
        codes, scales = mxfp4.as_operands("w", mxfp4.MXFP4.quantize(varied.flatten(-2)))
    else:
        # With four significant bits in a scale, it does not matter whether a kernel rounds the weights to 16 bits.
        fraction, exponent = torch.frexp((w.abs().amax() if case.per_tensor else w.abs().amax(-1, keepdim=True)) / 448)
        scales = ((fraction * 16).ceil() / 16 * 2.0**exponent).expand(*shape[:-1], 1)
        codes = (w / scales).to(E4M3)
    return padded(codes, 16, 32), scales if case.per_tensor else padded(scales, 1, 2 + scales.shape[-1] % 2)


class Projection:
    """Random operands for x·wᵀ + b + u·factor, whose results are near 1. `shape` is w's, and u has so many rows."""

    def __init__(self, case, shape, rows, transposed=False):
        *experts, n, k = shape
        stored = _random_weight(case, (*experts, k, n) if transposed else shape, k**-0.5)
        self.w, self.scale = (t.mT if transposed else t for t in stored)
        self.b = self.u = self.factor = None
        if case.bias:
            self.b = randn(*experts, n, dtype=torch.float32 if case.bias == "float32" else case.dtype)
        if case.rank:
            self.u = randn(rows, case.rank, dtype=case.dtype)
            self.factor = randn(*experts, case.rank, n, dtype=case.dtype, scale=case.rank**-0.5)

    def __call__(self, x, experts=None):
        """Row i of x meets experts[i], if they are given."""
        every = x.double() @ weight_only.decode(self.w, self.scale, torch.float64).mT
        if self.b is not None:
            every += self.b.unsqueeze(-2)
        if self.u is not None:
            every += self.u[: len(x)].double() @ self.factor.double()
        return every if experts is None else every[experts, torch.arange(len(x), device=DEVICE)]


class Gated:
    """Gate and up, with their operands in `fields`. `shape` is that of one side's weight."""

    def __init__(self, case, shape, rows):
        *experts, n, k = shape
        self.case, self.both = case, Projection(case, (*experts, 2 * n, k), rows)
        parts = {"w_{}": self.both.w, "w_{}_scale": self.both.scale, "b_{}": self.both.b, "factor_{}": self.both.factor}
        self.fields = {"b_gate": None, "b_up": None} | ({"u": self.both.u} if case.rank else {})
        for name, t in parts.items():
            if t is not None:
                sides = pair([t] if case.layout else t.chunk(2, -2 if name.startswith("w") else -1))
                for side, part in zip(("gate", "up"), sides, strict=True):
                    self.fields[name.format(side)] = (
                        part.contiguous() if part is not None and "factor" in name else part
                    )
        if lacking := {"gate": "b_up", "up": "b_gate"}.get(case.bias):
            self.fields[lacking].zero_()
            self.fields[lacking] = None

    def __call__(self, x, experts=None):
        """Returns y, and the two pre-activations."""
        h = unpack(self.both(x, experts), self.case.layout)
        return exact(*h, self.case.options.activation), h


def routed(sizes):
    """A routing with groups of these sizes and one slot per token, and each row's expert. The rest of it is poison."""
    rows, ends = sum(sizes), list(itertools.accumulate(sizes))
    slots = rows + SPARE_SLOTS
    flat = torch.full((sum(grouped.Routing.sizes(slots, len(sizes))),), 2**30, dtype=torch.int32)
    routing, table = grouped.Routing.of(flat, slots, len(sizes)), []
    for expert, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        table += [(expert, len(table), end - size, end)] * -(-size // grouped.TILE_ROWS)
    routing.offsets[: len(sizes) + 1] = torch.tensor([0, *ends])
    routing.tile_count[0] = len(table)
    routing.tiles[: 4 * len(table)] = torch.tensor(table).flatten()
    routing.tokens[:rows] = routing.slots[:rows] = torch.randperm(slots)[:rows]
    experts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return grouped.Routing.of(flat.to(DEVICE), slots, len(sizes)), experts.to(DEVICE)


def check_grouped_linear(case, sizes, n, k, launch, transposed=False):
    """`launch` takes a `GroupedLinear`."""
    (r, experts), rows, slots = routed(sizes), sum(sizes), sum(sizes) + SPARE_SLOTS
    p = Projection(case, (len(sizes), n, k), slots, transposed)
    x, out = poisoned(case.dtype, slots, k, live=rows), poisoned(case.dtype, slots, n)
    if case.rank:
        p.u[rows:] = torch.nan
    launch(grouped.GroupedLinear(x, p.w, out, r.offsets, r.tile_count, r.tiles, p.u, p.factor, p.scale))
    assert_rounded(out, p(x[:rows], experts))


def every_code_and_scale(case):
    """Two vectors that list each pair. No FP8 weight overflows, since that depends on where a kernel scales it."""
    if case.format == MXFP4:
        return torch.cartesian_prod(torch.arange(16), torch.arange(256)).byte().T
    code, scale = torch.cartesian_prod(torch.arange(256.0), torch.tensor([1, 0, 3e-6, 0.0123, 100])).T
    return code.byte(), scale


def every_code_in_a_column(case, rows):
    """Codes and scales in which a column has one code. Those that share a scale lie in one row, chosen at random."""
    code, scale = every_code_and_scale(case)
    values, which = scale.unique(return_inverse=True)
    code, which = (t[which.argsort()].repeat_interleave(2) for t in (code, which))  # A scale now has whole units.
    chosen, codes = torch.randperm(rows)[: len(values)], torch.zeros(rows, len(code), dtype=torch.uint8)
    codes[chosen[which], torch.arange(len(code))] = code
    if case.format == MXFP4:
        return codes, torch.randint(128, (rows, len(values)), dtype=torch.uint8).scatter(0, chosen[None], values[None])
    return codes, torch.ones(rows, 1).scatter(0, chosen[:, None], values[:, None])


def check_decodes_exactly(case, codes, scales, tokens, launch, transposed=False):
    """`codes` has a byte per weight. x is all ±1, so an output with at most one weight that is not zero is exact."""
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if case.format == MXFP4 else codes.view(E4M3)
    codes, scales = (t.to(DEVICE).mT if transposed else t.to(DEVICE) for t in (codes, scales))
    w = weight_only.decode(codes, scales, torch.float32).to(case.dtype).double()
    x = (2 * torch.randint(2, (tokens, w.shape[1])) - 1).to(DEVICE, case.dtype)
    out = poisoned(case.dtype, tokens, len(w)).fill_(77)
    launch(Linear(x, codes, scales, None, out))
    assert_rounded(out, x.double() @ w.T, roundings=0)
