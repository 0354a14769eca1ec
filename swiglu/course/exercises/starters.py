"""Knows the code with which each find-the-bug exercise begins, since no `...` marks it as not attempted.

A reader's notebook holds their edits, so the starters' fingerprints are kept in a file beside the solutions.
`python -m swiglu.course starters` writes it from the chapters.
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from swiglu.course.runtime import stubs

FILE = Path(__file__).parents[3] / "chapters" / "solutions" / "starters.json"
_CHECK = re.compile(r"""^course\.check\(["']([\d.]+)["'], (\w+)""", re.MULTILINE)


def fingerprints(id: str) -> list[str]:
    """The fingerprints of the functions that the exercise begins with. There are none if it has blanks instead."""
    return json.loads(FILE.read_bytes()).get(id, []) if FILE.is_file() else []


def from_notebooks(paths: Iterable[Path]) -> dict[str, list[str]]:
    """Finds the exercises whose cell defines whole functions, with nothing to fill in."""
    found = {}
    for id, source in (exercise for path in paths for exercise in exercise_cells(path)):
        tree = ast.parse(source)
        outermost = [node for top in tree.body for node in (top.body if isinstance(top, ast.ClassDef) else [top])]
        functions = [node for node in outermost if isinstance(node, ast.FunctionDef)]
        if functions and not stubs.has_blank(tree) and "raise NotImplementedError" not in source:
            found[id] = sorted(map(stubs.fingerprint, functions))
    return dict(sorted(found.items()))


def exercise_cells(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each exercise's id, and the last cell up to its check that defines the name which is checked."""
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    for index, cell in enumerate(cells):
        for id, name in _CHECK.findall(cell):
            definition = re.compile(rf"^(def |class )?{name}( =|[(:])", re.MULTILINE)
            if source := next(filter(definition.search, reversed(cells[: index + 1])), None):
                yield id, source


def write(paths: Iterable[Path]) -> None:
    FILE.write_text(json.dumps(from_notebooks(paths), indent=1) + "\n", encoding="utf-8")
