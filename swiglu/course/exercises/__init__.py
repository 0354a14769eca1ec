"""The graders: chNN.py holds chapter NN's, in a dict `EXERCISES` keyed by ids such as "03.2"."""

import importlib
import pkgutil

from swiglu.course.grading.exercise import Exercise, Value, Wrong
from swiglu.course.grading.function import Function
from swiglu.course.grading.kernel import Compiled, Kernel

__all__ = ["Compiled", "Exercise", "Function", "Kernel", "Value", "Wrong", "chapters", "find", "of_chapter"]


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
