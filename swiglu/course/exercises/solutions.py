"""The answers. That of exercise 03.2 is the last thing that chapters/solutions/03_2.py defines."""

import ast
import hashlib
import linecache
from pathlib import Path
from typing import Any

from swiglu.course import exercises
from swiglu.course.runtime.listing import Listing

# Beside the notebook, or else in the checkout that holds this package.
FOLDERS = (Path("solutions"), Path(__file__).parents[3] / "chapters" / "solutions")


def solution(id: str) -> Listing:
    """Show the answer to an exercise. It runs as it stands, pasted into a cell."""
    exercises.find(id)
    name = f"{id.replace('.', '_')}.py"
    for folder in FOLDERS:
        if (folder / name).is_file():
            return Listing((folder / name).read_text(encoding="utf-8").rstrip())
    raise FileNotFoundError(f"solutions/{name} is not here: open the notebook in the repository's chapters folder")


def run(text: str) -> Any:
    """Execute source as a notebook executes a cell, and return the last thing that it defines."""
    filename = f"cell-{hashlib.sha256(text.encode()).hexdigest()[:12]}.py"
    linecache.cache[filename] = (0, None, (text + "\n").splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "__main__"}
    exec(compile(text, filename, "exec"), namespace)
    for node in reversed(ast.parse(text).body):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            return namespace[node.name]
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            return namespace[node.targets[0].id]
    raise ValueError("a solution must define a function, a class or a variable")


class Edit:
    """A wrong answer for the tests, made from the solution: `Edit(old, new, old, new, ...)` replaces text in it."""

    def __init__(self, *pairs: str) -> None:
        self.pairs = list(zip(pairs[::2], pairs[1::2], strict=True))

    def apply(self, text: str) -> Any:
        for old, new in self.pairs:
            if old not in text:
                raise ValueError(f"the solution does not contain {old!r}")
            text = text.replace(old, new)
        return run(text)
