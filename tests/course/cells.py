"""Runs text as a notebook runs a cell, and makes wrong answers by editing a solution's text."""

import ast
import hashlib
import linecache


def run_cell(text):
    """Execute source as a notebook executes a cell, and return the last thing that it defines."""
    filename = f"cell-{hashlib.sha256(text.encode()).hexdigest()[:12]}.py"
    linecache.cache[filename] = (0, None, (text + "\n").splitlines(keepends=True), filename)
    namespace = {"__name__": "__main__"}
    exec(compile(text, filename, "exec"), namespace)
    for node in reversed(ast.parse(text).body):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            return namespace[node.name]
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            return namespace[node.targets[0].id]
    raise ValueError("a solution must define a function, a class or a variable")


class Edit:
    """A wrong answer, made from the solution: `Edit(old, new, old, new, ...)` replaces text in it."""

    def __init__(self, *pairs):
        self.pairs = list(zip(pairs[::2], pairs[1::2], strict=True))

    def apply(self, text):
        for old, new in self.pairs:
            if old not in text:
                raise ValueError(f"the solution does not contain {old!r}")
            text = text.replace(old, new)
        return run_cell(text)
