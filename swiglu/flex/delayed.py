"""Delayed scaling: predicting the next scale from the last few."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu.flex.state import FixedDtypes
from swiglu.formats import TINY, check_scale


class DelayedScale(FixedDtypes):
    """Turns actual scales into the next expected scale, without waiting for the device::

        result = flex.swiglu(x, layout="gate_up", expected_scale=delayed.expected_scale)
        delayed.update(result.actual_scale)

    Args:
        history: How many steps to remember. The prediction is the largest of them.
        margin: A factor on top. Values that grow by less than this are not clipped; 2 costs one binade of range.
        device: Where the history is kept, which must be where the scales are.
    """

    history: Tensor  # The newest is first. It is zero where there has been no step yet.

    def __init__(self, history: int = 16, margin: float = 2.0, *, device: torch.device | str | None = None) -> None:
        super().__init__()
        if isinstance(history, bool) or not isinstance(history, int) or history < 1:
            raise ValueError(f"history must be a positive number of steps, but is {history!r}")
        if not 1 <= margin < math.inf:
            raise ValueError(f"margin is a factor, and must be at least 1, but is {margin}")
        self.margin, self.started = margin, False
        self.register_buffer("history", torch.zeros(history, dtype=torch.float32, device=device))

    @property
    def expected_scale(self) -> Tensor | None:
        """None before the first update, which makes the first call measure. 1 if every step so far was skipped."""
        if not self.started:
            return None
        return F.threshold(self.history.amax() * self.margin, 0, 1)

    def update(self, actual_scale: Tensor) -> None:
        """Remember a step, unless it says nothing of the next: it held a NaN or an inf, or only zeros.

        Args:
            actual_scale: The step's `FlexResult.actual_scale`, a float32 scalar on the history's device.
        """
        check_scale("actual_scale", actual_scale, self.history, per_row=False)
        actual = actual_scale.detach().reshape(1)
        usable = actual.clamp(2 * TINY, torch.finfo(torch.float32).max) == actual
        torch.where(usable, torch.cat((actual, self.history[:-1])), self.history, out=self.history)
        self.started = True

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self.started = not self.history.is_meta and bool(self.history.any())

    def extra_repr(self) -> str:
        return f"history={len(self.history)}, margin={self.margin}"
