"""Showing code in a notebook."""

import inspect
import re
import textwrap
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from swiglu.course.runtime import mode


@dataclass(frozen=True, repr=False)
class Listing:
    """Code that a notebook highlights in the reader's own theme, and that prints as plain text elsewhere."""

    text: str
    language: str = "python"

    def __repr__(self) -> str:
        return self.text

    def _repr_markdown_(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        return f"{fence}{self.language}\n{self.text}\n{fence}"


def unwrap(value: Any) -> Any:
    """The Python function inside a kernel or a custom op."""
    while mode.is_kernel(value):
        value = value.fn
    if inspect.isfunction(value) and mode.is_cute(value):
        return _as_written(inspect.unwrap(value))
    return getattr(value, "_init_fn", value) if type(value).__name__ == "CustomOpDef" else value


def _as_written(function: Any) -> FunctionType:
    """CuTe DSL rewrites a function's code when it first compiles it. This is a copy with the code that it had."""
    code = getattr(function, "_original_code", function.__code__)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__annotations__, copy.__module__ = function.__annotations__, function.__module__
    return copy


def source(*objects: Any) -> Listing:
    """The source of kernels, functions, classes or modules, read from where they are defined."""
    return Listing("\n\n\n".join(textwrap.dedent(inspect.getsource(unwrap(value))).rstrip() for value in objects))
