"""The suites' contenders and checks, on tiny CPU tensors."""

import pytest
import torch

from swiglu.backends import BACKENDS
from swiglu.bench import peers, run
from swiglu.bench.record import AGAIN, OURS, Case, Record
from swiglu.bench.suite import TOLERANCE, check
from swiglu.bench.suites import SUITES, elementwise, first_call

pytestmark = pytest.mark.usefixtures("pretend_gpu")


def measure(suite, case, skip=()):
    (rows,) = SUITES[suite].measure([case], skip, "cpu")
    return rows


@pytest.mark.parametrize(("layout", "dtype"), list(zip(elementwise.STORAGE, [*TOLERANCE, "bfloat16"], strict=True)))
@pytest.mark.parametrize(
    ("suite", "hidden", "ops"),
    [
        ("elementwise", 0, ["forward", "backward"]),
        ("gate_up", 40, ["forward"]),
        ("mlp", 40, ["step"]),
        ("call", 0, ["activation"]),
        ("call", 40, ["gate_up"]),
    ],
)
def test_every_contender_passes_its_check_and_is_timed(suite, hidden, ops, layout, dtype):
    rows = measure(suite, Case(5, hidden, 24, dtype, layout))
    assert [(row.op, row.problems) for row in rows] == [(op, {}) for op in ops]
    assert all(row.times.keys() >= {OURS, AGAIN, "eager"} for row in rows)


def test_targets_name_real_contenders(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda package: True)
    monkeypatch.setitem(BACKENDS, "cute", BACKENDS["torch"])
    for suite in SUITES.values():
        cases = filter(suite.accepts, [Case(8, 0, 8), Case(8, 16, 8), Case(32, 16, 8)])
        names = {OURS} | {name for case in cases for trial in suite.trials(case, "cpu") for name in trial.contenders}
        assert all({target.ours, *target.against} <= names for target in suite.targets)


def test_a_wrong_or_raising_contender_is_reported_and_the_others_are_timed(monkeypatch):
    broken = {"swapped": lambda gate, up: torch.nn.functional.silu(up) * gate, "raises": lambda gate, up: 1 / 0}
    real = elementwise.functions
    monkeypatch.setattr(elementwise, "functions", lambda layout: broken | real(layout))
    for row in measure("elementwise", Case(5, 0, 24), skip=["torch.compile"]):
        assert "relative error" in row.problems["swapped"]
        assert "ZeroDivisionError" in row.problems["raises"]
        assert row.times.keys() == {OURS, AGAIN, "eager", "copy"}


@pytest.mark.parametrize("result", [torch.zeros(4), torch.full((4,), torch.nan), torch.ones(1), torch.ones(4) * 1.05])
def test_the_check_refuses(result):
    with pytest.raises(ValueError, match="result 0"):
        check(result, torch.ones(4), slice(None), max(TOLERANCE.values()))


def test_a_checked_result_cannot_pass_again_as_leftover_memory():
    result = torch.ones(4)
    check(result, torch.ones(4), slice(None), 1e-3)
    with pytest.raises(ValueError, match="wrong"):
        check(result, torch.ones(4), slice(None), 1e-3)


def test_the_default_cases_cover_every_dtype_and_layout_beyond_the_cache():
    large = [case for case in SUITES["elementwise"].cases if case.tokens * case.width > 40e6 and case.width % 2 == 0]
    assert len({(case.dtype, case.layout) for case in large}) == 12


@pytest.mark.parametrize("case", [Case(4, 0, 8), Case(1, 8, 8), Case(17, 8, 8)])
def test_first_call(case, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "restored afterwards")
    assert first_call.first_call_us(case, "cpu", str(tmp_path)) > 0


def test_a_run_that_is_cut_short_keeps_its_rows_and_the_earlier_record(tmp_path, monkeypatch):
    plan = {"elementwise": [Case(2, 0, 8), Case(3, 0, 8)]}
    (complete,) = run.run(plan, tmp_path, device="cpu")
    assert [path.name for path in tmp_path.iterdir()] == ["elementwise.json"]

    def interrupt(case, device):
        if case.tokens == 3:
            raise KeyboardInterrupt
        return elementwise.trials(case, device)

    monkeypatch.setitem(vars(SUITES["elementwise"]), "trials", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.run(plan, tmp_path, device="cpu")
    assert Record.load(tmp_path / "elementwise.json") == complete
    assert Record.load(tmp_path / "elementwise.partial.json").rows == complete.rows[:2]


@pytest.mark.parametrize(("suite", "hidden"), [("flex", 0), ("flex_mlp", 128)])
@pytest.mark.parametrize("layout", ["separate", "interleaved"])
def test_the_fp8_contenders_pass_their_checks(suite, hidden, layout):
    rows = measure(suite, Case(16, hidden, 128, layout=layout), skip=["torch.compile", "torch.compile 16-bit"])
    assert len(rows) > 1
    assert [row.problems for row in rows] == [{}] * len(rows)
