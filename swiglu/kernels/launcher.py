"""What every launcher of a GPU kernel does: find the device, the stream and the operands' addresses."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from swiglu.operands import unpacked
from swiglu.torch_internals import current_device


class Launcher(ABC):
    """Runs a kernel on its operands' device and the current stream. It keeps no tensor.

    A kernel gets a packed tensor as two views, whose offsets are worked out here once.
    """

    def __init__(self, operands: Any, layout: str | None) -> None:
        self.layout = layout
        self.device = next(t for t in operands if t is not None).get_device()  # The device of a CPU tensor is -1.
        self.names: list[str] = []  # The views that exist.
        self.sources: list[tuple[int, int]] = []  # For each, the operand that it lies in, and its offset in bytes.
        for i, (name, view) in enumerate(unpacked(operands, layout)._asdict().items()):
            if view is not None:
                source = i - 1 if operands[i] is None else i
                self.names.append(name)
                self.sources.append((source, view.data_ptr() - operands[source].data_ptr()))
        self.dtypes: list[torch.dtype] = [operands[source].dtype for source, _ in self.sources]

    def __call__(self, operands: Any) -> None:
        if self.device >= 0 and self.device != current_device():
            with torch.cuda.device(self.device):
                return self(operands)
        self.launch(operands, [operands[source].data_ptr() + offset for source, offset in self.sources])

    @abstractmethod
    def launch(self, operands: Any, addresses: list[int]) -> None:
        """Start the kernel. `addresses` are those of the views in `names`."""

    def compile_ahead(self, device: torch.device) -> None:  # noqa: B027
        """A hint that the kernel will soon run on this device. It returns at once, and may do nothing."""


def is_hopper(device: torch.device) -> bool:
    """Tensors that are only interpreted or compiled for stand for an H100's."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132
