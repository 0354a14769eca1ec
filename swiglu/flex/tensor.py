"""What the flexpoint functions return."""

from typing import NamedTuple

from torch import Tensor

from swiglu.formats import FlexTensor


class FlexResult(NamedTuple):
    """What `flex.swiglu` and `flex.gate_up` return.

    Attributes:
        output: Its scale is the expected scale that was used.
        actual_scale: amax / MAX + 1e-30, the scale that would just have fitted; +inf if y held a NaN or an inf.
            Where it is finite and above the expected scale, values were clipped.
        checksum: The wrapping int32 sum of the live output's bit patterns, if it was asked for.
    """

    output: FlexTensor
    actual_scale: Tensor
    checksum: Tensor | None
