"""The values of the down projection's fused backward on a Hopper, with quantised weights, against float64."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("cutlass")

from contract.harness import exact, pack, randn

from cute import quantised
from cute.quantised import FP8, FP8_HALF, MXFP4, Case, Projection, assert_rounded, poisoned, run, strided
from swiglu.kernels import costs, grouped
from swiglu.kernels.cute.gemm import decoder, down_backward, tiles
from swiglu.kernels.cute.gemm import grouped as grouped_gemms
from swiglu.kernels.interface import DownBackward, Refusal

pytestmark = quantised.needs_hopper
COOPERATIVE, PING_PONG = "cooperative", "ping_pong"

# Each is the tokens, N and K. K is the least allowed, or is ragged. In the last, each block has several tiles.
SHAPES = [(1, 32, 256), (67, 160, 259), (261, 416, 840), (2100, 4128, 328)]
# Each is the groups' sizes, N and K. The last is large enough for d_out to be sorted first.
GROUPS = [((0, 19, 1, 0, 8), 96, 264), ((131, 0, 2), 416, 840), ((0, 0), 32, 256), ((1500, 0, 700), 4128, 328)]
GROUPS += [((500, 400), 8224, 256)]


def cases(shapes, *every):
    def decorate(test):
        test = pytest.mark.parametrize("shape", shapes, ids=lambda shape: str(shape).replace(" ", ""))(test)
        return pytest.mark.gpu(pytest.mark.parametrize("case", every, indirect=True, ids=str)(test))

    return decorate


@pytest.fixture
def case(request, monkeypatch):
    """A planner that has a choice takes the case's kind of tile, since that costs nothing."""
    chosen = next(tile for tile in tiles.QUANTIZED if tile.ping_pong == (request.param.tile == PING_PONG))
    monkeypatch.setitem(tiles.QUANTIZED, chosen, 0)
    return request.param


class Backward:
    """The operands that both kinds of down backward have, in `fields`."""

    def __init__(self, case, shape, rows):
        *_, n, k = shape
        self.case, self.down = case, Projection(case, shape, rows, transposed=True)
        self.h = [randn(rows, n, dtype=case.dtype, scale=2) for _ in range(2)]
        self.d_out, self.d_h = strided(case, rows, k), quantised.poisoned_pair(case, rows, n)
        self.y = poisoned(case.dtype, rows, n) if case.saves else None
        pairs = *quantised.pair(pack(*self.h, case.layout)), *self.d_h
        self.fields = dict(zip(("gate", "up", "d_gate", "d_up"), pairs, strict=True))
        self.fields |= {"d_out": self.d_out, "w_down": self.down.w.mT, "w_down_scale": self.down.scale.mT}
        self.fields |= {"y": self.y, "u": self.down.u, "factor": self.down.factor}

    def check(self, dy, routing_weights=1):
        """Returns y. The kernel rounds dy before it uses it, so the gradients are rounded twice."""
        h = [t[: len(dy)].double().requires_grad_() for t in self.h]
        y = exact(*h, self.case.options.activation)
        quantised.assert_pair_rounded(self.case, self.d_h, torch.autograd.grad(y, h, dy * routing_weights), roundings=2)
        if self.case.saves:
            assert_rounded(self.y, y.detach() * routing_weights)
        return y.detach()


@cases(
    SHAPES,
    Case(MXFP4, COOPERATIVE, saves=True),
    Case(MXFP4, COOPERATIVE, rank=16, layout="interleaved"),
    Case(MXFP4, PING_PONG, rank=48, layout="interleaved", saves=True),
    Case(FP8, COOPERATIVE, rank=48, layout="up_gate", saves=True, per_tensor=True),
    Case(FP8, PING_PONG, layout="gate_up"),
    Case(FP8_HALF, PING_PONG, rank=16, saves=True),
)
def test_down_backward(case, shape):
    b = Backward(case, (case.ragged(shape[1]), shape[2]), shape[0])
    run(down_backward.plan_down_backward, DownBackward(**b.fields), case.options)
    b.check(b.down(b.d_out))


@cases(
    GROUPS,
    Case(MXFP4, PING_PONG, layout="interleaved", saves=True),
    Case(MXFP4, PING_PONG, rank=48, layout="gate_up"),
    Case(FP8, PING_PONG, rank=16, layout="interleaved", saves=True, per_tensor=True),
    Case(FP8_HALF, PING_PONG, layout="up_gate", saves=True),
)
def test_grouped_down_backward(case, shape):
    sizes, n, k = shape[0], case.ragged(shape[1]), shape[2]
    (r, experts), rows, slots = quantised.routed(sizes), sum(sizes), sum(sizes) + quantised.SPARE_SLOTS
    b, weights, sums = Backward(case, (len(sizes), n, k), slots), randn(slots, 1), grouped.partial_sums(n)
    weights, partials = weights.to(case.dtype), poisoned(torch.float32, slots, sums) if case.saves else None
    tables = {name: t for name, t in r._asdict().items() if name != "rows"}
    operands = grouped.GroupedDownBackward(weights=weights, partials=partials, **tables, **b.fields)
    run(grouped_gemms.plan_down_backward, operands, case.options)

    dy = b.down(b.d_out[r.tokens[:rows]], experts)
    y = b.check(dy, weights[r.slots[:rows]])
    if case.saves:
        terms = F.pad(dy * y, (0, -n % grouped.PARTIAL_COLUMNS)).view(rows, sums, grouped.PARTIAL_COLUMNS)
        bound = torch.finfo(case.dtype).eps * terms.abs().sum(2) + 1e-2
        assert ((partials[:rows] - terms.sum(2)).abs() <= bound).all() and partials[rows:].isnan().all()


@cases([(40, 328)], Case(MXFP4, COOPERATIVE), *(Case(format, PING_PONG) for format in (MXFP4, FP8, FP8_HALF)))
def test_every_code_under_every_scale(case, shape):
    """With gate at 32 and up at 1, the gradient of gate is dy itself."""

    def launch(t):
        gate, up, d_up = torch.full_like(t.out, 32), torch.ones_like(t.out), torch.empty_like(t.out)
        operands = DownBackward(t.x, t.w.T, gate, up, t.out, d_up, None, w_down_scale=t.w_scale.T)
        run(down_backward.plan_down_backward, operands, case.options)

    codes, scales = quantised.every_code_in_a_column(case, shape[1])
    quantised.check_decodes_exactly(case, codes, scales, shape[0], launch, transposed=True)


@pytest.mark.parametrize(
    "case, tokens, k, only_if_faster, reason",
    [
        (Case(MXFP4, PING_PONG), 3, 248, False, "needs a K"),
        (Case(MXFP4, PING_PONG), 3, 256, True, costs.SLOWER.reason),
        (Case(FP8, PING_PONG), 600, 256, True, costs.SLOWER.reason),
    ],
    ids=str,
)
def test_down_backward_refuses(case, tokens, k, only_if_faster, reason):
    operands = DownBackward(**Backward(case, (64, k), tokens).fields)
    plan = down_backward.plan_down_backward(operands, case.options._replace(only_if_faster=only_if_faster))
    assert isinstance(plan, Refusal) and reason in plan.reason


def test_down_backward_refuses_weights_that_are_packed_along_k():
    case = Case(MXFP4, PING_PONG)
    operands, p = DownBackward(**Backward(case, (64, 256), 3).fields), Projection(case, (64, 256), 3)
    plan = down_backward.plan_down_backward(operands._replace(w_down=p.w.T, w_down_scale=p.scale.T), case.options)
    assert isinstance(plan, Refusal)
    assert "other axis" in decoder.stored(operands.d_out, "w_down", p.w, p.scale).reason
