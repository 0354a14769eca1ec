"""The course's tools for CuTe DSL. Unlike the rest of `swiglu.course`, importing this imports the DSL."""

from swiglu.course.cute.internals import scratchpad
from swiglu.course.ptx.syntax import Unsupported

__all__ = ["Unsupported", "scratchpad"]
