"""The chapters hold together as one book: what they point at is there, and the syllabus describes them."""

import re
from pathlib import Path

import nbformat
import pytest

from swiglu.course import exercises

CHAPTERS = Path(__file__).parents[2] / "chapters"
NOTEBOOKS = {path.name[:2]: path for path in sorted(CHAPTERS.glob("*.ipynb"))}
SYLLABUS = CHAPTERS / "README.md"
PAGES = [SYLLABUS, *NOTEBOOKS.values(), *CHAPTERS.glob("xla/*.ipynb")]
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
each_chapter = pytest.mark.parametrize("number", NOTEBOOKS)


def prose(path):
    """The Markdown cells, and the sentences that `say` writes."""
    if path == SYLLABUS:
        return path.read_text(encoding="utf-8")
    cells = nbformat.read(path, 4).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown" or "say(" in cell.source)


@each_page
def test_relative_links_lead_somewhere(path):
    links = re.findall(r"\[([^\]]+)\]\((?!https?:)([\w./-]+\.\w+)[)#]", prose(path))
    assert links
    for label, target in links:
        assert (path.parent / target).is_file(), target
        if target.endswith(".ipynb") and (number := re.search(r"\b\d\d\b", label)):
            assert Path(target).name.startswith(number[0]), label


@each_page
def test_the_chapters_sections_and_exercises_that_it_names_exist(path):
    text = prose(path)
    assert set(re.findall(r"\b[Cc]hapters?\s+(\d+)", text)) <= set(NOTEBOOKS)
    assert set(re.findall(r"\b[Ss]ections?\s+(\d+)", text)) <= set(re.findall(r"^## (\d+)\. ", text, re.MULTILINE))
    for id in re.findall(r"\b[Ee]xercises?\s+(\d+\.\d+)", text):
        assert id in exercises.of_chapter(id[:2])


@each_chapter
def test_it_sets_at_least_four_exercises_with_two_hints_each(number):
    parts = prose(NOTEBOOKS[number]).split("### Exercise ")[1:]
    assert [part.split()[0] for part in parts] == sorted(exercises.of_chapter(number))
    assert len(parts) >= 4
    assert all(re.findall(r"<summary>Hint (\d)", part) == ["1", "2"] for part in parts)


@each_chapter
def test_it_agrees_with_the_syllabus_and_leads_on(number):
    text = prose(NOTEBOOKS[number])
    (row,) = [line for line in prose(SYLLABUS).splitlines() if line.startswith(f"| [{number} ")]
    needs, count = row.split("|")[3:5]
    assert int(count) == len(exercises.of_chapter(number))
    sentence = re.search(r"^(You need|It needs) .*?\.\s", text, re.MULTILINE)[0]
    assert set(re.findall(r"\d\d", needs)) <= set(re.findall(r"\((\d\d)_", sentence)), sentence
    if following := NOTEBOOKS.get(f"{int(number) + 1:02}"):
        assert f"({following.name})" in text.split("## What to read next")[1]
