"""Telling a reader where in their own code something went wrong."""

import contextlib
import signal
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

_LIBRARIES = (Path(__file__).parents[2], Path(sysconfig.get_path("stdlib")))


class TookTooLong(BaseException):
    """Not an `Exception`, so that the code being timed cannot catch it by accident."""


class Interrupted(KeyboardInterrupt):
    """An interrupt that a notebook shows as one line. It still stops Run All."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@contextlib.contextmanager
def brief_interrupt(activity: str) -> Iterator[None]:
    """Spares the reader the traceback of an interrupt, which runs through the tools and says nothing of their code."""
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"{activity} was interrupted.") from None


def is_readers(filename: str) -> bool:
    path = Path(filename)
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, _LIBRARIES))
    return not installed and not filename.startswith(("<frozen", "<string>"))


def where(error: BaseException) -> list[str]:
    """The last few of the reader's lines that led to `error`. File names are left out: a cell's is random."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_readers(frame.filename)]
    return [f"  in {frame.name}: {frame.line}" for frame in frames[-3:]]


def explain(error: BaseException) -> str:
    return "\n".join([f"{type(error).__name__}: {error}", *where(error), *getattr(error, "__notes__", [])])


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TookTooLong` after this much processor time, which a busy machine does not use up."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(*_: object) -> None:
        raise TookTooLong(f"stopped after {seconds:g} s. Is there a loop that never ends, or far too large a grid?")

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
