"""Every chapter's graders: each passes its solution, and rejects the wrong answers in wrong/chNN.py."""

import json
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("triton")

from cells import Edit, run_cell

from swiglu.course import check, exercises, solution
from swiglu.course.exercises import solutions, starters
from swiglu.course.grading import Function, Kernel
from swiglu.course.grading.verdict import grade

ON_JAX = ("08", "09")
CHAPTERS = [chapter for chapter in exercises.chapters() if chapter not in ON_JAX or find_spec("jax")]
IDS = [id for chapter in CHAPTERS for id in exercises.of_chapter(chapter)]
FILES = [path for chapter in CHAPTERS for path in Path(__file__).parent.glob(f"wrong/ch{chapter}.py")]
WRONG = [row for path in FILES for row in runpy.run_path(path)["WRONG"]]
NOTEBOOKS = sorted(solutions.SOLUTIONS[-1].parent.glob("*.ipynb"))

# Each pattern matches how some solutions write the activation, and its replacement is equal until exp overflows.
OVERFLOWING = {
    r"tl\.sigmoid\(([^()]*)\)": r"(tl.exp(\1) / (1 + tl.exp(\1)))",
    r"torch\.sigmoid\(": "(lambda g: g.exp() / (1 + g.exp()))(",
    r"(\w+)\.sigmoid\(\)": r"(\1.exp() / (1 + \1.exp()))",
    r"\bF\.silu\(": "(lambda g: g * g.exp() / (1 + g.exp()))(",
    r"jax\.nn\.sigmoid\(gate\)": "(jnp.exp(gate) / (1 + jnp.exp(gate)))",
    r"cute\.math\.rcp\(1.0 \+ cute.math.exp\(-gate": "cute.math.exp(gate) * cute.math.rcp(1.0 + cute.math.exp(gate",
}


def overflowing(id):
    text = solution(id).text
    for pattern, replacement in OVERFLOWING.items():
        text = re.sub(pattern, replacement, text)
    return text


# gpt-oss caps its gate at 7, so that form is right in its two exercises.
WITH_A_SIGMOID = [id for id in IDS if overflowing(id) != solution(id).text and id not in ("01.1", "04.2")]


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


@pytest.mark.parametrize("id", [id for id in WITH_A_SIGMOID if isinstance(exercises.find(id), Function)])
def test_a_sigmoid_that_overflows_is_rejected(id):
    exercise = exercises.find(id)
    first_case_only = replace(exercise, cases=dict([next(iter(exercise.cases.items()))]))
    verdict = grade(first_case_only, run_cell(overflowing(id)))
    assert verdict.status == "failed" and 'Case "large gates"' in verdict.message, verdict.message


def test_parallelism_is_graded_wherever_the_reader_writes_the_launch():
    kernels = {id: exercise for id in IDS if isinstance(exercise := exercises.find(id), Kernel)}
    assert [id for id, kernel in kernels.items() if not (kernel.large or kernel.compiled) and id[:2] != "09"] == []


def test_the_starters_are_those_of_the_notebooks():
    assert json.loads(starters.FILE.read_bytes()) == starters.from_notebooks(NOTEBOOKS), (
        "python -m swiglu.course starters"
    )


@pytest.mark.parametrize("id", ["01.3", "03.2", "04.3"])
def test_an_untouched_starter_is_not_attempted_and_an_edited_one_fails(id, capsys):
    source = next(cell for path in NOTEBOOKS for found, cell in starters.exercise_cells(path) if found == id)
    imports = "import torch, triton, triton.language as tl\n"
    code, _, checked = source.partition(f'course.check("{id}", ')
    text = f"{imports}{code}\n" + f"answer = {checked.rstrip().removesuffix(')')}" * bool(checked)
    assert check(id, run_cell(text.replace("):\n", "):  # A comment is no attempt.\n"))).status == "not attempted"
    assert "Here is its first fault.\n  Case " in capsys.readouterr().out
    assert check(id, run_cell(re.sub(r"(?m)^( *)def .*:\n", r"\g<0>\1    pass\n", text, count=1))).status == "failed"


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_every_exercise_has_a_solution_and_a_wrong_answer(chapter):
    ids = set(exercises.of_chapter(chapter))
    assert {path.stem.replace("_", ".") for path in solutions.SOLUTIONS[-1].glob(f"{chapter}_*.py")} == ids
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
