"""The committed notebooks and their records agree. nbval checks that the outputs agree with today's code."""

import json
from pathlib import Path

import nbformat
import pytest

from swiglu.course.upkeep.notebooks import STABLE_ID, shown_records

CHAPTERS = Path(__file__).parents[2] / "chapters"
NOTEBOOKS = sorted(CHAPTERS.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.mark.parametrize("path", NOTEBOOKS + sorted(CHAPTERS.glob("xla/*.ipynb")), ids=lambda path: path.stem)
def test_it_was_saved_by_the_run_command(path):
    cells = nbformat.read(path, 4).cells
    counts = [cell.execution_count for cell in cells if cell.cell_type == "code" and cell.source.strip()]
    assert counts == list(range(1, len(counts) + 1)), f"python -m swiglu.course run {path.name[:2]}"
    assert all(STABLE_ID.fullmatch(cell.id) and "execution" not in cell.metadata for cell in cells)


@each_notebook
def test_no_record_is_missing_stale_or_incomplete(path):
    for shown in shown_records(nbformat.read(path, 4)):
        assert (shown["status"], shown["problems"]) == ("recorded", []), shown["name"]
        record = json.loads((CHAPTERS / "records" / f"{shown['name']}.json").read_bytes())
        assert record["fingerprint"] == shown["fingerprint"], shown["name"]


def test_every_record_belongs_to_one_cell():
    names = [shown["name"] for path in NOTEBOOKS for shown in shown_records(nbformat.read(path, 4))]
    assert sorted(names) == sorted(path.stem for path in CHAPTERS.glob("records/*.json"))
