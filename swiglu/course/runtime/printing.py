"""Lets a reader print from a kernel without harm: the compiler is spared the calls, and a check is spared the flood."""

import ast
import contextlib
import io
import sys
from collections.abc import Iterator
from typing import TextIO


def _is_print(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return False
    return ast.unparse(node.value.func).rpartition(".")[2] in ("print", "device_print")


def prints(source: str) -> bool:
    """Whether a kernel's source calls `print` or `tl.device_print`."""
    return "print" in source and any(map(_is_print, ast.walk(ast.parse(source))))


class _PrintRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return ast.Pass() if _is_print(node) else node


def without_prints(source: str) -> str:
    return ast.unparse(_PrintRemover().visit(ast.parse(source)))


class _Head(io.TextIOBase):
    """Passes on the first lines that are written to it, and counts them all."""

    def __init__(self, stream: TextIO, limit: int) -> None:
        self.stream, self.limit, self.lines = stream, limit, 0

    def write(self, text: str) -> int:
        for line in text.splitlines(keepends=True):
            if self.lines < self.limit:
                self.stream.write(line)
            self.lines += line.endswith("\n")
        return len(text)

    def flush(self) -> None:
        self.stream.flush()


@contextlib.contextmanager
def first_lines(limit: int) -> Iterator[None]:
    """Shows only the first lines that its block prints, and then says how many more there were."""
    head = _Head(sys.stdout, limit)
    with contextlib.redirect_stdout(head):
        yield
    if head.lines > limit:
        print(f"... and {head.lines - limit:,} more printed lines. Under course.trace you see them all.")
