"""Changing a model all or nothing."""

from collections.abc import Callable
from typing import TypeVar

from swiglu.weights import Store, despite_interrupts

T = TypeVar("T")


class Transaction:
    """A log of how to undo each change.

    An entry is logged before its change is made. So it must be harmless if the change never happened, happened in
    part, or has been undone already.

    Attributes:
        spare: The stores of weights that have been restored. They keep their buffers while memory allows, so that
            undoing leaves a captured CUDA graph valid.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self.spare: list[Store] = []

    def on_failure(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def roll_back(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()


def all_or_nothing(change: Callable[[Transaction], T]) -> T:
    """Runs `change`, and undoes it if anything is raised, Ctrl-C and out-of-memory included."""
    transaction = Transaction()
    try:
        return change(transaction)
    except BaseException:
        despite_interrupts(transaction.roll_back)
        raise
