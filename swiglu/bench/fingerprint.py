"""Hashes of code, which tell whether a record was measured on the code that is here now.

They are taken over syntax trees, so they are the same on every machine and Python version, and comments, docstrings
and formatting do not change them.
"""

import ast
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "kernels"


@dataclass(frozen=True)
class Kernels:
    """The Python files under a folder, less the modules and packages whose names match a pattern in `without`.

    They are read and not imported, so no kernel language need be installed. Their names do not count.
    """

    folder: Path
    without: tuple[str, ...] = ()

    def files(self) -> list[Path]:
        paths = sorted(self.folder.rglob("[!.]*.py"))
        return [path for path in paths if not self._leaves_out(path.relative_to(self.folder).with_suffix(""))]

    def _leaves_out(self, module: Path) -> bool:
        return any(fnmatchcase(part, pattern) for part in module.parts for pattern in self.without)

    def fingerprint(self) -> str:
        if not (files := self.files()):
            raise ValueError(f"there are no kernels in {self.folder}")
        tables = [ascii(json.loads(path.read_bytes())) for path in self.folder.glob("*.json")]  # The tiles' costs.
        return digest([*(_canonical_source(path.read_bytes()) for path in files), *tables])


# These are the kernels that a call on CUDA tensors can reach, and those that `swiglu.jax` can reach on a GPU.
KERNELS = Kernels(_FOLDER, without=("pallas", "interpreter"))
JAX_KERNELS = Kernels(_FOLDER / "pallas", without=("tpu",))
# A dense op reaches none of the kernels for routed experts or adapters, so work on those keeps its records.
DENSE_KERNELS = Kernels(_FOLDER, without=(*KERNELS.without, "experts", "*grouped*", "*lora*"))


def digest(texts: Iterable[str]) -> str:
    """Sixteen hexadecimal digits, which do not depend on the order of the texts."""
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:16]


def canonical(node: object) -> str:
    """Like `ast.dump`, but without the empty fields that each Python version adds, and without docstrings."""
    if isinstance(node, list):
        return f"[{','.join(canonical(item) for item in node if not _is_docstring(item))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if value is not None and value != []]
    if isinstance(node, ast.JoinedStr):  # Python 3.12 pads some f-strings with empty parts.
        fields = [("values", [part for part in node.values if getattr(part, "value", None) != ""])]
    return f"{type(node).__name__}({','.join(f'{name}={canonical(value)}' for name, value in fields)})"


@cache
def _canonical_source(source: bytes) -> str:
    return canonical(ast.parse(source).body)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
