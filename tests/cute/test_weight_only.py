"""The values of Hopper's forward and dgrad GEMMs on quantised weights, against float64.

With no GPU, `simulator/` runs the PTX of a few cases. Set SWIGLU_SIMULATE_ALL=1 to have it run all but the largest.
"""

import functools
import itertools
import os

import pytest
import torch

pytest.importorskip("cutlass")

from contract.harness import DEVICE, randn

from cute import quantised, simulator
from cute.quantised import FP8, FP8_HALF, MXFP4, Case, Gated, Projection, assert_rounded, poisoned, run, strided
from swiglu.kernels import grouped
from swiglu.kernels.cute import decoding
from swiglu.kernels.cute.launch import CuteLauncher
from swiglu.kernels.cute.weight_only import kernel, planners, tiles
from swiglu.kernels.cute.weight_only.block import Gemm
from swiglu.kernels.cute.weight_only.tiles import Tile
from swiglu.kernels.interface import GateUp, Linear, Options, Refusal

pytestmark = quantised.needs_hopper
ON_GPU = torch.cuda.is_available()
RUNS_ALL = ON_GPU or os.environ.get("SWIGLU_SIMULATE_ALL") == "1"

# Each tile is named for its tokens, and for the blocks that divide K. None leaves the choice to the planner.
TILES = {
    "chosen": None,
    "8": Tile((8,), 1, 4, 1),
    "8/2": Tile((8,), 2, 2, 2),
    "16/3": Tile((16,), 2, 2, 3),
    "32/3": Tile((32,), 1, 3, 3),
    "64/2": Tile((64,), 2, 2, 2),
    "128": Tile((128,), 2, 1, 1),
    "192/2": Tile((192,), 2, 1, 2),
    "160x3": Tile((160,), 3, 1, 1),
    "256": Tile((256,), 2, 1, 1),
    "8to32/2": Tile((8, 16, 32), 4, 1, 2),
    "16to128": Tile((16, 48, 64, 96, 128), 2, 2, 1),
    "64to256": tiles.LARGE_GROUPS,
}
# Each is the tokens, N and K. The tokens take each size of a tile, and the largest shape takes several groups of tiles.
# K is less than a step, is ragged, leaves a block of a cluster with nothing, and laps the ring.
SHAPES = [(1, 260, 32), (1, 68, 2336), (7, 132, 608), (9, 4, 96), (19, 68, 320), (35, 132, 1184), (261, 72, 2336)]
SHAPES += [(70, 2880, 2880), (1100, 1028, 7200)] * ON_GPU
# Each is the groups' sizes, N and K. Groups are empty, take each size of a tile, outgrow it, and outgrow the sort's.
GROUPS = [((0, 19, 1, 0, 8), 36, 416), ((131, 0, 2), 132, 32), ((40, 70, 12, 50), 68, 1376), ((0, 0), 4, 96)]
GROUPS += [((300, 5, 0, 128, 64, 33, 17, 16), 2880, 2880)] * ON_GPU


def cases(every, shapes, *simulated):
    """A GPU takes every case with every shape, and the simulator takes the pairs that are listed."""
    pairs = list(dict.fromkeys([*simulated, *(itertools.product(every, shapes) if RUNS_ALL else ())]))
    return pytest.mark.parametrize("case, shape", pairs, indirect=["case"], ids=lambda each: str(each).replace(" ", ""))


@pytest.fixture
def case(request, monkeypatch):
    if forced := TILES[request.param.tile]:
        monkeypatch.setattr(tiles, "choose", lambda problem: forced)
    if not ON_GPU:
        monkeypatch.setattr(CuteLauncher, "launch", simulate)
    return request.param


def simulate(launcher, operands, addresses):
    """A kernel may read the routing or weights during the kernel before it only if that one is the same call's."""
    early, allowed = simulator.launch(launcher, operands, addresses), [set()]
    if isinstance(operands, grouped.DecodeExperts):
        allowed.append({"index", "weights", "w_down", "w_down_scale"})
    elif isinstance(operands, grouped.GroupedGateUp):
        allowed = [{"tile_count", "tiles"}]
    assert all(read <= theirs for read, theirs in zip(early, allowed, strict=True))


LINEAR = [Case(format, tile) for format in (MXFP4, FP8) for tile in TILES] + [
    Case(MXFP4, "8/2", "float32", rank=48),
    Case(MXFP4, "16to128", "both", rank=16),
    Case(FP8, "32/3", "float32", rank=48, per_tensor=True),
    Case(FP8_HALF, "8", "both", per_tensor=True),
    Case(FP8_HALF, "8to32/2", "both", rank=16),
]


@cases(
    LINEAR,
    SHAPES,
    (Case(MXFP4, "8/2", "float32", rank=48), (1, 68, 2336)),
    (Case(MXFP4, "160x3"), (19, 68, 320)),
    (Case(FP8, "32/3", "float32", rank=48, per_tensor=True), (35, 132, 1184)),
)
def test_linear(case, shape):
    tokens, n, k = *shape[:2], case.ragged(shape[2])
    p, x, out = Projection(case, (n, k), tokens), strided(case, tokens, k), poisoned(case.dtype, tokens, n)
    run(planners.plan_linear, Linear(x, p.w, p.scale, p.b, out, p.u, p.factor))
    assert_rounded(out, p(x))


DGRAD = [Case(format, tile) for format in (MXFP4, FP8) for tile in ("chosen", "64/2", "128", "192/2", "256")] + [
    Case(MXFP4, "chosen", rank=48),
    Case(FP8, "64/2", rank=16, per_tensor=True),
    Case(FP8_HALF, "chosen", rank=16),
]
# N is whole units here, and K is anything. A row of MXFP4's scales starts at every alignment.
DGRAD_SHAPES = [(1, 32, 8), (67, 160, 259), (19, 96, 1187), (261, 416, 840), *[(2100, 4128, 2880)] * ON_GPU]


@cases(
    DGRAD,
    DGRAD_SHAPES,
    (Case(MXFP4, "chosen", rank=48), (19, 96, 1187)),
    (Case(MXFP4, "256"), (67, 160, 259)),
    (Case(FP8, "64/2", rank=16, per_tensor=True), (67, 160, 259)),
)
def test_dgrad(case, shape):
    """The cases with an adapter have an addend too."""
    tokens, n, k = shape[0], case.ragged(shape[1]), shape[2]
    p, x = Projection(case, (n, k), tokens, transposed=True), strided(case, tokens, k)
    addend, out = randn(tokens, n, dtype=case.dtype) if case.rank else None, poisoned(case.dtype, tokens, n)
    run(planners.plan_linear, Linear(x, p.w, p.scale, None, out, p.u, p.factor, addend))
    assert_rounded(out, p(x) + addend if case.rank else p(x))


def check_gate_up(case, gated, rows, n, launch, x, experts=None):
    y, h = poisoned(case.dtype, rows, n), quantised.poisoned_pair(case, rows, n) if case.saves else (None, None)
    launch(y=y, h_gate=h[0], h_up=h[1], **gated.fields)
    want_y, want_h = gated(x, experts)
    assert_rounded(y, want_y)
    if case.saves:
        quantised.assert_pair_rounded(case, h, want_h)


GATE_UP = [
    Case(MXFP4, "chosen", "both", layout="interleaved"),
    Case(MXFP4, "8", "gate", rank=16, saves=True),
    Case(MXFP4, "16/3", "float32", rank=48, layout="interleaved", saves=True),
    Case(MXFP4, "192/2", "both", rank=16, layout="up_gate", saves=True),
    Case(MXFP4, "8to32/2"),
    Case(MXFP4, "160x3", "both", layout="gate_up", saves=True),
    Case(MXFP4, "16to128", "both", rank=48, layout="gate_up", saves=True),
    Case(FP8, "chosen", per_tensor=True),
    Case(FP8, "8/2", "both", layout="gate_up"),
    Case(FP8, "32/3", "up", rank=48, saves=True),
    Case(FP8, "256", "float32", rank=16, layout="interleaved", saves=True, per_tensor=True),
    Case(FP8_HALF, "16to128", "both", rank=16, layout="up_gate", saves=True),
]


@cases(
    GATE_UP,
    SHAPES,
    (Case(MXFP4, "16/3", "float32", rank=48, layout="interleaved", saves=True), (35, 132, 1184)),
    (Case(FP8, "32/3", "up", rank=48, saves=True), (19, 68, 320)),
)
def test_gate_up(case, shape):
    tokens, n, k = *shape[:2], case.ragged(shape[2])
    x = strided(case, tokens, k)

    def launch(**fields):
        run(planners.plan_gate_up, GateUp(x=x, **fields), case.options)

    check_gate_up(case, Gated(case, (n, k), tokens), tokens, n, launch, x)


GROUPED_GATE_UP = [
    Case(MXFP4, "chosen", "both", layout="interleaved"),
    Case(MXFP4, "16/3", "float32", rank=16, layout="interleaved", saves=True),
    Case(MXFP4, "16to128", "both", rank=48, layout="gate_up", saves=True),
    Case(MXFP4, "64/2", layout="up_gate"),
    Case(FP8, "8to32/2", "both", rank=48, layout="up_gate", saves=True),
    Case(FP8_HALF, "128", layout="interleaved", saves=True, per_tensor=True),
]


@cases(GROUPED_GATE_UP, GROUPS, (GROUPED_GATE_UP[3], GROUPS[2]))
def test_grouped_gate_up(case, shape):
    sizes, n, k = *shape[:2], case.ragged(shape[2])
    (r, experts), slots = quantised.routed(sizes), sum(sizes) + quantised.SPARE_SLOTS
    x, tables = (
        strided(case, slots, k),
        {name: getattr(r, name) for name in ("offsets", "tile_count", "tiles", "tokens")},
    )

    def launch(**fields):
        run(planners.plan_grouped_gate_up, grouped.GroupedGateUp(x=x, **tables, **fields), case.options)

    gated = Gated(case, (len(sizes), n, k), slots)
    check_gate_up(case, gated, slots, n, launch, x[r.tokens[: len(experts)]], experts)


GROUPED_LINEAR = [
    Case(MXFP4, "chosen"),
    Case(MXFP4, "8"),
    Case(MXFP4, "32/3", rank=16),
    Case(MXFP4, "8to32/2", rank=48),
    Case(FP8, "16to128", rank=16, per_tensor=True),
    Case(FP8, "64/2"),
    Case(FP8_HALF, "8to32/2", rank=48),
]


@cases(GROUPED_LINEAR, GROUPS, *((Case(FP8_HALF, "8to32/2", rank=48), groups) for groups in GROUPS[:4]))
def test_grouped_linear(case, shape):
    def launch(operands):
        run(planners.plan_grouped_linear, operands, Options(None, None))

    quantised.check_grouped_linear(case, *shape[:2], case.ragged(shape[2]), launch)


GROUPED_DGRAD = [
    Case(MXFP4, "chosen", rank=16),
    Case(MXFP4, "64to256"),
    Case(FP8, "64to256", rank=48),
    Case(FP8_HALF, "chosen"),
]
DGRAD_GROUPS = [((0, 19, 1, 0, 8), 96, 264), ((131, 0, 2), 160, 72), ((0, 0), 32, 256)]
DGRAD_GROUPS += [((1500, 0, 700, 64, 200), 2880, 5760)] * ON_GPU


@cases(GROUPED_DGRAD, DGRAD_GROUPS, (GROUPED_DGRAD[3], DGRAD_GROUPS[1]))
def test_grouped_dgrad(case, shape):
    def launch(operands):
        run(planners.plan_grouped_linear, operands, Options(None, None))

    quantised.check_grouped_linear(case, shape[0], case.ragged(shape[1]), shape[2], launch, transposed=True)


def decode_operands(case, choices, hidden, width, experts=4):
    """The first token repeats an expert, the second lacks one, and the third has none."""
    tokens, index_dtype = 4, torch.int64 if case.format == MXFP4 else torch.int32
    gated, down = Gated(case, (experts, width, hidden), 0), Projection(case, (experts, hidden, width), 0)
    index = torch.randint(experts, (tokens, choices), dtype=index_dtype, device=DEVICE)
    index[0, -1], index[1, 0], index[2] = index[0, 0], experts, -1
    index[2, 0] = torch.iinfo(index_dtype).min + 1  # The low half of this int64 would name an expert.
    weights = randn(tokens, choices, dtype=torch.float32 if case.bias else case.dtype)
    weights[(index < 0) | (index >= experts)] = torch.nan
    y, out = poisoned(case.dtype, tokens * choices, width), poisoned(case.dtype, tokens, hidden)
    fields = {"w_down": down.w, "w_down_scale": down.scale, "b_down": down.b, **gated.fields}
    return grouped.DecodeExperts(strided(case, tokens, hidden), index, weights, y=y, out=out, **fields), gated, down


DECODE = [
    Case(MXFP4, "chosen", "both", layout="interleaved"),
    Case(MXFP4, "8/2", "float32", layout="gate_up"),
    Case(FP8, "chosen", per_tensor=True),
    Case(FP8_HALF, "8", "both", layout="up_gate"),
]
# A shape here is the experts per token, the hidden size and the width. These take the largest and smallest counts.
OTHER_CHOICES = [(Case(MXFP4, "8"), (8, 96, 160)), (Case(FP8, "32/3"), (1, 160, 416))]


@cases(
    DECODE,
    [(4, 160, 96), (4, 288, 1184), *[(4, 2880, 2880)] * ON_GPU],
    (DECODE[1], (3, 96, 320)),
    (DECODE[0], (2, 96, 160)),
    *OTHER_CHOICES * RUNS_ALL,
)
def test_decode(case, shape):
    choices = shape[0]
    t, gated, down = decode_operands(case, choices, *map(case.ragged, shape[1:]))
    run(planners.plan_decode, t, case.options)

    weights = t.weights.view(-1, 1)
    chosen = t.index.flatten().where(weights[:, 0].isfinite(), 0)
    assert_rounded(t.y, gated(t.x.repeat_interleave(choices, 0), chosen)[0].where(weights.isfinite(), torch.nan))
    terms = (down(t.y.nan_to_num(), chosen) * weights).where(weights.isfinite(), 0)
    assert_rounded(t.out, terms.unflatten(0, (-1, choices)).sum(1))


EXACT = [Case(MXFP4, "8"), Case(MXFP4, "16/3"), Case(MXFP4, "32/3"), Case(MXFP4, "128"), Case(FP8, "8")]
EXACT += [Case(FP8, "128"), Case(FP8_HALF, "8"), Case(FP8_HALF, "32/3")]


@cases(EXACT, [(8, 32), (8, 736)], (EXACT[0], (8, 736)), (EXACT[2], (8, 736)), (Case(FP8, "8"), (8, 32)))
def test_every_code_under_every_scale(case, shape):
    """A row has one code, so that an overflow hides no other. In the sorted rows, a warp's scales are all alike."""
    (tokens, k), (code, scale) = shape, quantised.every_code_and_scale(case)
    order = torch.cat((scale.argsort(), torch.randperm(len(code))[:512]))
    rows, places = torch.arange(len(order)), torch.randint(k, order.shape)
    codes, scales = torch.zeros(len(rows), k, dtype=torch.uint8), scale[order, None]
    codes[rows, places] = code[order]
    if case.format == MXFP4:
        scales = torch.randint(128, (len(rows), k // 32), dtype=torch.uint8).scatter(1, places[:, None] // 32, scales)
    quantised.check_decodes_exactly(case, codes, scales, tokens, functools.partial(run, planners.plan_linear))


EXACT_DGRAD = [Case(MXFP4, "chosen"), Case(MXFP4, "256"), Case(FP8, "chosen"), Case(FP8_HALF, "128")]


@cases(EXACT_DGRAD, [(8, 328)], (EXACT_DGRAD[0], (8, 264)))
def test_every_code_under_every_scale_in_dgrad(case, shape):
    codes, scales = quantised.every_code_in_a_column(case, shape[1])
    launch = functools.partial(run, planners.plan_linear)
    quantised.check_decodes_exactly(case, codes, scales, shape[0], launch, transposed=True)


REFUSED = {
    "a float16 x with MXFP4": lambda t: t._replace(x=t.x.half(), out=t.out.half()),
    "a float32 x": lambda t: t._replace(x=t.x.float(), out=t.out.float()),
    "a misaligned x": lambda t: t._replace(x=quantised.padded(t.x, 1, 7)),
    "misaligned codes": lambda t: t._replace(w=quantised.padded(t.w, 8, 8)),
    "scales in columns": lambda t: t._replace(w_scale=t.w_scale.T.contiguous().T),
    "an N of no whole vectors": lambda t: t._replace(w=t.w[:62], w_scale=t.w_scale[:62], out=t.out.new_empty(3, 62)),
    "an addend in padded rows": lambda t: t._replace(addend=quantised.padded(t.out, 8, 8)),
}


@pytest.mark.parametrize("spoil", REFUSED.values(), ids=REFUSED)
def test_linear_refuses(spoil):
    p = Projection(Case(MXFP4, "chosen"), (64, 64), 3)
    operands = Linear(randn(3, 64), p.w, p.scale, None, randn(3, 64))
    assert not isinstance(planners.plan_linear(operands), Refusal)
    assert isinstance(planners.plan_linear(spoil(operands)), Refusal)


def test_gate_up_refuses_sides_whose_strides_differ():
    case = Case(MXFP4, "chosen")
    t = GateUp(x=randn(3, 64), y=randn(3, 8), **Gated(case, (8, 64), 3).fields)
    assert isinstance(planners.plan_gate_up(t._replace(w_up=t.w_up.contiguous()), case.options), Refusal)


def test_decode_refuses_more_experts_than_a_cluster_has_blocks():
    case = Case(MXFP4, "chosen")
    assert isinstance(planners.plan_decode(decode_operands(case, 9, 32, 32)[0], case.options), Refusal)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", [decoding.MXFP4, decoding.FP8], ids=["MXFP4", "FP8"])
def test_every_tile_that_is_chosen_fits_an_sm(format, transposed):
    sizes = (
        ("dense", "grouped"),
        (1, 9, 17, 33, 65, 129, 300, 400, 9000),
        (4, 512, 4096, 28672),
        (32, 2880, 14336),
        (78, 132),
    )
    chosen = {
        tiles.choose(tiles.Problem(scheduler, tokens, 1, rows, k, k * 16 // format.unit, 8, sm_count, transposed))
        for scheduler, tokens, rows, k, sm_count in itertools.product(*sizes)
    }
    for tile in chosen:
        size = kernel.shared_bytes(Gemm(None, format, tile, None, "dense", False, tile.splits, 0, transposed))
        assert tile.blocks * (size + tiles.RESERVED_BYTES) <= tiles.SM_BYTES, tile
