"""Every chapter's graders: each passes its solution, and rejects the wrong answers in wrong/chNN.py."""

import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("triton")

from cells import Edit, run_cell

from swiglu.course import exercises, solution
from swiglu.course.exercises import solutions
from swiglu.course.grading.verdict import grade

ON_JAX = ("08", "09")
CHAPTERS = [chapter for chapter in exercises.chapters() if chapter not in ON_JAX or find_spec("jax")]
IDS = [id for chapter in CHAPTERS for id in exercises.of_chapter(chapter)]
FILES = [path for chapter in CHAPTERS for path in Path(__file__).parent.glob(f"wrong/ch{chapter}.py")]
WRONG = [row for path in FILES for row in runpy.run_path(path)["WRONG"]]


@pytest.mark.parametrize("id", IDS)
def test_the_solution_passes(id):
    verdict = grade(exercises.find(id), run_cell(solution(id).text))
    assert verdict, verdict.message


@pytest.mark.parametrize(("id", "words", "answer"), WRONG, ids=[f"{id} {words}" for id, words, _ in WRONG])
def test_a_wrong_answer_is_rejected_in_the_expected_words(id, words, answer):
    if isinstance(answer, Edit):
        answer = answer.apply(solution(id).text)
    verdict = grade(exercises.find(id), answer)
    assert verdict.status == "failed" and words and words in verdict.message, f"{verdict.status}: {verdict.message}"


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_every_exercise_has_a_solution_and_a_wrong_answer(chapter):
    ids = set(exercises.of_chapter(chapter))
    assert {path.stem.replace("_", ".") for path in solutions.FOLDERS[-1].glob(f"{chapter}_*.py")} == ids
    assert {id for id, _, _ in WRONG if id.startswith(chapter)} == ids


def test_only_the_chapters_on_jax_need_it():
    ids = [id for id in IDS if id[:2] not in ON_JAX]
    script = f"""
import importlib, pkgutil, sys
sys.modules["jax"] = None
from swiglu import course
from swiglu.course import exercises, figures
for id in {ids}:
    exercises.find(id), course.solution(id)
for module in pkgutil.iter_modules(figures.__path__):
    if module.name[2:] not in {ON_JAX}:
        importlib.import_module(f"swiglu.course.figures.{{module.name}}")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
