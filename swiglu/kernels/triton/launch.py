"""Launching a Triton kernel without paying for the same decisions twice.

`kernel[grid](...)` works out on every call which compiled variant the arguments need, and that takes longer than a
small kernel runs. A launcher only ever sees tensors of one signature, so its first call plans the launch and goes
through `kernel[grid]`, and later calls hand fresh addresses to the kernel that this compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C
from triton import knobs

from swiglu.kernels.triton import interpreter
from swiglu.layout import split_pairs

INTERPRETED: bool = knobs.runtime.interpret


def gpu(device: torch.device) -> tuple[bool, int]:
    """Whether the device is a Hopper, and its multiprocessor count. For other tensors the interpreter plays an H100."""
    if device.type != "cuda":
        return True, 132
    properties = torch.cuda.get_device_properties(device)
    # The interpreter copies each CUDA tensor to the host on its own, which breaks the distance between the weights.
    return properties.major == 9 and not INTERPRETED, properties.multi_processor_count


class Plan:
    """A kernel with its grid, and with every argument that follows the tensors.

    `describe`, if given, turns the tensors into the kernel's first arguments, for a kernel that takes descriptors.
    """

    def __init__(
        self, kernel: Any, programs: int, *args: Any, describe: Callable[..., Any] | None = None, **options: int
    ) -> None:
        self.kernel, self.programs, self.args, self.describe, self.options = kernel, programs, args, describe, options


class Launcher:
    """Runs a kernel on the tensors' device and the current stream. A call returns False if there is no plan.

    Args:
        planner: Gets the first call's tensors, with each packed one split into its gate and up views.
        layout: How the pairs are packed, if they are.
        pairs: The position of each gate-up pair among the tensors, and the dimension that it would be packed along.
    """

    def __init__(self, planner: Callable[..., Plan | None], layout: str | None, pairs: dict[int, int]) -> None:
        self.planner, self.layout, self.pairs = planner, layout, pairs
        self.planned = False
        self.compiled: tuple[Any, ...] | None = None

    def __call__(self, *tensors: Any) -> bool:
        # A launch hook means that Triton's own profiler is listening.
        if self.compiled is None or self.device != _C._cuda_getDevice() or knobs.runtime.launch_enter_hook.calls:
            return self._through_jit(tensors)
        run, function, metadata, plan, halves = self.compiled
        if plan.describe:
            operands = plan.describe(*self._views(tensors))
        else:
            operands = [None if t is None else t.data_ptr() for t in tensors]
            for i, gate, up in halves:
                operands[i], operands[i + 1] = operands[i] + gate, operands[i] + up
        stream = _C._cuda_getCurrentRawStream(self.device)
        run(plan.programs, 1, 1, stream, function, metadata, None, None, None, *operands, *plan.args)
        return True

    def _through_jit(self, tensors: Sequence[Any]) -> bool:
        if not self.planned:
            self.plan, self.device = self.planner(*self._views(tensors)), tensors[0].get_device()
            self.planned = True
        if (plan := self.plan) is None:
            return False
        if INTERPRETED:
            interpreter.correct()
        views = self._views(tensors)
        with torch.cuda.device(self.device):  # -1, which CPU tensors report, changes nothing
            operands = plan.describe(*views) if plan.describe else views
            kernel = plan.kernel[(plan.programs,)](*operands, *plan.args, **plan.options)
        if not INTERPRETED and kernel is not None:
            # Each packed tensor's position, and how many bytes into it the two views start.
            halves = [
                (i, *(view.data_ptr() - tensors[i].data_ptr() for view in views[i : i + 2]))
                for i in self.pairs
                if views[i] is not tensors[i]
            ]
            self.compiled = kernel.run, kernel.function, kernel.packed_metadata, plan, halves
        return True

    def _views(self, tensors: Sequence[Any]) -> list[Any]:
        return split_pairs(tensors, self.layout, self.pairs)
