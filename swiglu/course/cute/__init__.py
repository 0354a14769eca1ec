"""The course's tools for CuTe DSL. It has no interpreter, so they compile a kernel and simulate its PTX."""

from swiglu.course.ptx.syntax import Unsupported
from swiglu.course.runtime.cute_internals import scratchpad

__all__ = ["Unsupported", "scratchpad"]
