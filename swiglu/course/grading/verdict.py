"""Grades an answer, and gives the result as a verdict in place of an exception."""

import textwrap
from collections.abc import Collection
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


def grade(exercise: Exercise, answer: Any, starter: Collection[str] = ()) -> Verdict:
    """`starter` has the fingerprints of the functions with which a find-the-bug exercise begins."""
    if blank := stubs.blank(answer):
        return Verdict("not attempted", f"{blank}.")
    try:
        return Verdict("passed", ", ".join(exercise.grade(answer)))
    except NotAttempted as stub:
        return Verdict("not attempted", f"{stub}.")
    except (Wrong, WorkerError) as fault:
        if stubs.is_unchanged(answer, starter):  # The fault is still shown, because it is the reader's first clue.
            clue = textwrap.indent(str(fault), "  ")
            return Verdict("not attempted", f"the code is as it was given. Here is its first fault.\n{clue}")
        return Verdict("failed", str(fault))
