"""Lets notebooks compile side by side while only one at a time measures, with all the others at rest.

Each process that has joined holds the lock `gpu` shared, and takes it exclusively to measure. That is granted once
every other process has ended or is waiting to measure too. Those who wait hold `queue` shared, and nobody goes back
to work until it is free, so one pause serves them all. The system releases the locks of a process that dies.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

_files: dict[str, int] = {}


def join(folder: str) -> None:
    """Take turns from now on with every process that joins the same folder."""
    _files.update({name: os.open(Path(folder, name), os.O_CREAT | os.O_RDWR) for name in ("gpu", "queue")})
    _resume()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Hold the machine alone. In a process that has not joined, this does nothing."""
    if not _files:
        yield
        return
    _finish_gpu_work()
    _lock(queue="SH", gpu="UN")
    _lock(gpu="EX")
    try:
        yield
        _finish_gpu_work()
    finally:
        _lock(gpu="UN", queue="UN")
        _resume()


def _resume() -> None:
    _lock(queue="EX", gpu="SH")
    _lock(queue="UN")


def _lock(**steps: str) -> None:
    import fcntl  # Windows lacks this module, and must still replay records.

    for name, kind in steps.items():
        fcntl.flock(_files[name], getattr(fcntl, f"LOCK_{kind}"))


def _finish_gpu_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
