"""Each chapter's exercises: chNN.py holds chapter NN's, in a dict `EXERCISES` keyed by ids such as "03.2".

A chapter is imported when it is first asked for, because some need JAX or CuTe DSL.
"""

import importlib
import pkgutil
import textwrap
from typing import Any

from swiglu.course.exercises import progress, starters
from swiglu.course.grading import Exercise
from swiglu.course.grading.verdict import Verdict, grade
from swiglu.course.runtime import errors, printing

PRINTED_LINES = 30  # A check runs hundreds of programs, and shows only this much of what they print.


def chapters() -> list[str]:
    return sorted(
        module.name.removeprefix("ch") for module in pkgutil.iter_modules(__path__) if module.name[:2] == "ch"
    )


def of_chapter(chapter: str) -> dict[str, Exercise]:
    return importlib.import_module(f"{__name__}.ch{chapter}").EXERCISES if chapter in chapters() else {}


def find(id: str) -> Exercise:
    exercises = of_chapter(str(id).partition(".")[0])
    if id not in exercises:
        known = f"Its chapter has {', '.join(exercises)}." if exercises else 'An id is a string such as "03.2".'
        raise ValueError(f"There is no exercise {id!r}. {known}")
    return exercises[id]


def check(id: str, answer: Any) -> Verdict:
    """Grade an answer to the exercise with this id, such as "03.2". A wrong answer is reported, and raises nothing."""
    with errors.brief_interrupt(f"The check of {id}"), printing.first_lines(PRINTED_LINES):
        exercise = find(id)
        verdict = grade(exercise, answer, starters.fingerprints(id))
    name = f"{id} ({exercise.title})"
    if verdict.status == "passed":
        print(f"✓ {name} passed{f': {verdict.message}' * bool(verdict.message)}.")
        progress.note_passed(id)
    elif verdict.status == "failed":
        print(f"✗ {name} failed.\n{textwrap.indent(verdict.message, '  ')}")
    else:
        print(f"○ {name} is not attempted yet: {verdict.message}")
    return verdict
