"""The kinds of exercise, and how an answer to each is graded. The exercises themselves are in `exercises`."""

from swiglu.course.grading.exercise import Exercise, Value, Wrong
from swiglu.course.grading.function import Function
from swiglu.course.grading.kernel import Compiled, Kernel

__all__ = ["Compiled", "Exercise", "Function", "Kernel", "Value", "Wrong"]
