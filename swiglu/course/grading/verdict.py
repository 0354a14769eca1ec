"""`check`, which grades an answer and says what it found."""

import textwrap
from dataclasses import dataclass
from typing import Any, Literal

from swiglu.course import exercises
from swiglu.course.grading.exercise import Exercise, NotAttempted, Wrong
from swiglu.course.runtime import stubs
from swiglu.course.runtime.worker import WorkerError


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "not attempted"]
    message: str

    def __bool__(self) -> bool:
        return self.status == "passed"

    def _ipython_display_(self) -> None:
        """`check` has printed it already."""


def grade(exercise: Exercise, answer: Any) -> Verdict:
    if blank := stubs.blank(answer):
        return Verdict("not attempted", blank)
    try:
        return Verdict("passed", ", ".join(exercise.grade(answer)))
    except NotAttempted as stub:
        return Verdict("not attempted", str(stub))
    except (Wrong, WorkerError) as fault:
        return Verdict("failed", str(fault))


def check(id: str, answer: Any) -> Verdict:
    """Grade an answer to the exercise with this id, such as "03.2". A wrong answer is reported, and raises nothing."""
    exercise = exercises.find(id)
    verdict = grade(exercise, answer)
    name = f"{id} ({exercise.title})"
    if verdict.status == "passed":
        print(f"✓ {name} passed{f': {verdict.message}' * bool(verdict.message)}.")
    elif verdict.status == "failed":
        print(f"✗ {name} failed.\n{textwrap.indent(verdict.message, '  ')}")
    else:
        print(f"○ {name} is not attempted yet: {verdict.message}.")
    return verdict
