"""The README's chart and figures."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from swiglu.bench import charts, headlines
from swiglu.bench.envelope import Origin
from swiglu.bench.record import OURS, SHIPPED, Case, Record, Row
from swiglu.bench.suites import SUITES
from swiglu.bench.suites.ladder import RUNGS
from swiglu.bench.timing import Quantiles

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is then not interpreted")
@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize("case", [Case(20, 128, 128), Case(1, 128, 128, layout="interleaved")])
def test_every_rung_that_a_cpu_can_run_passes_its_check_and_is_timed(case):
    ((row,),) = SUITES["ladder"].measure([case], (), "cpu")
    assert row.problems == {}
    assert RUNGS.keys() - row.times.keys() == {f"{OURS} cute"}


def test_the_chart_compares_within_a_row_and_says_what_was_not_timed():
    def row(tokens, times):
        return Row("forward", Case(tokens, 8, 8), times={name: Quantiles.of([us]) for name, us in times.items()})

    record = Record("ladder", Origin("GPU", {}), [row(64, {"eager": 100, "textbook": 250}), row(1, {"eager": 7})])
    labels = [[text.get_text() for text in axes.texts] for axes in charts.ladder(record).axes]
    assert labels == [["1.00×", "0.40×"], ["1.00×", "not timed"]]


def test_the_readme_agrees_with_the_records():
    assert headlines.refreshed(README) == README, "python -m swiglu.bench.headlines README.md"


def test_a_changed_record_changes_the_readme(tmp_path):
    shutil.copytree(SHIPPED, tmp_path, dirs_exist_ok=True)
    record = Record.load(tmp_path / "mlp.json")
    record.rows[0].times[OURS] = replace(record.rows[0].times[OURS], median=98765)
    record.save(tmp_path / "mlp.json")
    assert "98765" in headlines.refreshed(README, tmp_path)


def test_the_shipped_records_have_every_headline():
    assert all(headlines.line(headline, SHIPPED) for headline in headlines.HEADLINES)
