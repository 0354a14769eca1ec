"""Grades an answer, and gives the result as a verdict in place of an exception."""

from dataclasses import dataclass
from typing import Any, Literal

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
