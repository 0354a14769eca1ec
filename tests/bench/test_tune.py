"""The tiles' costs, against the measurements that they were fitted to."""

import json
import statistics

import pytest
import torch

from swiglu.bench import tune
from swiglu.bench.suites import gate_up
from swiglu.kernels import costs
from swiglu.kernels.costs import Cost, Problem

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def sweep():
    return tune.Sweep.load(tune.SHIPPED)


def test_the_shipped_costs_are_the_fit_of_the_shipped_sweep(sweep):
    shipped, again = costs.table(), tune.fit(sweep)
    for row in sweep.measurements:
        candidates = tune.GEMMS[row.gemm].by_name()
        assert set(row.times) == set(candidates) == set(shipped.costs[row.gemm])
        for candidate in candidates.values():
            assert shipped.time(candidate, row.problem) == pytest.approx(again.time(candidate, row.problem), rel=2e-3)


@pytest.mark.parametrize("gemm", tune.GEMMS)
@pytest.mark.parametrize("backend", ["cute", "triton"])
def test_the_table_agrees_with_the_measurements_behind_it(sweep, gemm, backend):
    over_the_best = [ratio for ratio, _ in tune.regrets(sweep, costs.table(), gemm, backend)]
    assert len(over_the_best) == len(tune.SHAPES)
    assert statistics.geometric_mean(over_the_best) < 1.015


def test_known_costs_are_recovered():
    tile, truth, rows = tune.cute_tiles.GATE_UP[0], Cost(0.5, 1.5, 0.2, 6.0), []
    for tokens, hidden, width in tune.SHAPES:
        problem = Problem("gate_up", tokens, 2 * width, 2 * hidden, 132)
        rows.append(tune.Measurement(*problem, {tile.name: costs.predict(truth, costs.work(tile, problem), 2e6)}))
    assert tune.fit(tune.Sweep(2e6, rows)).costs == {"gate_up": {tile.name: pytest.approx(truth, rel=1e-3)}}


def test_the_untuned_widths_are_not_swept():
    assert not set(tune.WIDTHS) & set(gate_up.UNTUNED)


@pytest.mark.parametrize("gemm", tune.GEMMS)
def test_every_candidate_is_the_one_that_runs_and_all_agree(gemm):
    _, calls = tune.calls(tune.GEMMS[gemm], (72, 64, 48), DEVICE)
    results = []
    for name, call in calls.items():
        assert type(call.func).__name__.startswith("Unfused") == name.startswith("cuBLAS")
        y = call.args[0].y
        y.view(torch.uint8).zero_()
        call()
        results.append(y.float())
    assert len(results) > 1 and all((y - results[0]).norm() < 0.03 * results[0].norm() for y in results)


def test_a_users_costs_take_the_place_of_the_shipped_ones(tmp_path, monkeypatch, capsys):
    (tmp_path / "sweep.json").write_bytes(tune.SHIPPED.read_bytes())
    tune.main([str(tmp_path)])
    path = tmp_path / "costs.json"
    assert f"SWIGLU_COSTS={path}" in capsys.readouterr().out
    data = json.loads(path.read_text())
    data["costs"]["gate_up"]["cuBLAS"]["once"] = 123
    path.write_text(json.dumps(data), encoding="utf-8-sig")
    monkeypatch.setenv("SWIGLU_COSTS", str(path))
    assert costs.table.__wrapped__().costs["gate_up"]["cuBLAS"].once == 123
    for text in ("", "[]", '{"costs": {"gate_up": {"cuBLAS": 1}}}', '{"bytes_per_us": 0, "costs": {}}'):
        path.write_text(text)
        with pytest.raises(ValueError, match=r"costs\.json is not a table of costs"):
            costs.table.__wrapped__()
