"""An original in host memory, and the quantised buffers that follow it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

ELEMENTS_PER_CHUNK = 2**20  # Quantising makes several float32 temporaries, so it works on this much at a time.

Buffers = tuple[Tensor, ...]


def despite_interrupts(step: Callable[[], object]) -> None:
    """Runs `step`, which must be safe to repeat, to its end. A Ctrl-C on the way is raised afterwards."""
    interrupt = None
    while True:
        try:
            step()
            break
        except KeyboardInterrupt as caught:
            interrupt = caught
    if interrupt:
        raise interrupt


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """A tensor made in inference mode could never be written to, or trained, outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def copy_to(values: Tensor, device: torch.device | str) -> Tensor:
    with lasting_tensors():
        return values.detach().to(device, copy=True)


class Store:
    """An original in host memory, and the buffers on `device` that hold it quantised."""

    def __init__(self, original: Tensor, device: torch.device, quantize: Callable[[Tensor], Buffers]) -> None:
        self.original, self.device, self.quantize = original, device, quantize
        self.buffers: Buffers = ()

    def allocate(self) -> None:
        with lasting_tensors():
            rows = self.quantize(self.original[:1])
            buffers = tuple(row.new_empty((len(self.original), *row.shape[1:]), device=self.device) for row in rows)
        self._fill(buffers)
        self.buffers = buffers

    def release(self) -> None:
        self.buffers = ()

    def refresh(self) -> None:
        if self.buffers:
            self._fill(self.buffers)

    def _fill(self, buffers: Buffers) -> None:
        rows = max(1, ELEMENTS_PER_CHUNK // math.prod(self.original.shape[1:]))
        for start in range(0, len(self.original), rows):
            chunk = self.original[start : start + rows]
            try:
                parts = self.quantize(chunk.to(self.device))
            except torch.OutOfMemoryError:  # A full device must not leave the buffers behind the original.
                parts = self.quantize(chunk)
            for buffer, part in zip(buffers, parts, strict=True):
                buffer[start : start + rows] = part
