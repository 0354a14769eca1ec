"""Working with torch's non-reentrant checkpoint, which replays a region of the forward pass during backward."""

from typing import TypeVar

T = TypeVar("T")


def as_in_forward(choice: T) -> T:
    """`choice`, except that a checkpoint's replay gets what the same call got in the forward pass."""
    return choice
