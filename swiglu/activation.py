"""Which gated activation to compute."""

import math
from dataclasses import dataclass

NAMES = ("silu", "gelu_tanh", "gelu", "relu")

# gelu_tanh(g) = g·(1 + tanh z)/2 with z = √(2/π)·(g + 0.044715·g³). That equals g·σ(2z), which does not cancel
# for negative gates, and 2z = g·(GELU_LINEAR + GELU_CUBIC·g²).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715

_FLOAT32_MAX = 3.4028234e38


@dataclass(frozen=True)
class Activation:
    """The function y = act(gate) · (up + up_offset).

    Attributes:
        name: `"silu"` is g·σ(alpha·g). The others are `"gelu_tanh"`, `"gelu"` (with erf) and `"relu"`.
        alpha: The slope inside SiLU's sigmoid.
        limit: If given, gate is first capped at `limit` and up is clamped to ± `limit`.
        up_offset: Added to up, after the clamp.
        approx: Take σ from the GPU's approximate tanh, which loses relative accuracy for negative gates.
    """

    name: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    approx: bool = False

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(
                f"unknown activation name {self.name!r}: expected one of {NAMES}"
                ' (the preset "gpt_oss" is passed as a plain string, activation="gpt_oss")'
            )
        _check_number("alpha", self.alpha)
        _check_number("up_offset", self.up_offset)
        if self.limit is not None:
            _check_number("limit", self.limit)
            if self.limit <= 0:
                raise ValueError(f"limit must be positive, or None for no clamp, but is {self.limit}")
        if not isinstance(self.approx, bool):
            raise TypeError(f"approx must be True or False, but is {self.approx!r}")
        if self.alpha != 1 and self.name != "silu":
            raise ValueError(f"alpha belongs to 'silu', but alpha={self.alpha} was given with {self.name!r}")
        if self.approx and self.name not in ("silu", "gelu_tanh"):
            raise ValueError(f"approx=True approximates a sigmoid, and {self.name!r} has none")


def _check_number(field: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{field} must be a Python number, but is a {type(value).__name__}")
    if not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
        raise ValueError(f"{field} must be finite in float32, but is {value}")


PRESETS = {name: Activation(name) for name in NAMES} | {"gpt_oss": Activation("silu", 1.702, 7.0, 1.0)}


def resolve(activation: str | Activation) -> Activation:
    """The `Activation` that an `activation=` argument stands for."""
    if isinstance(activation, str):
        if activation not in PRESETS:
            raise ValueError(f"unknown activation {activation!r}: expected one of {tuple(PRESETS)} or an Activation")
        return PRESETS[activation]
    if not isinstance(activation, Activation):
        raise TypeError(f"activation must be a name or an Activation, but is a {type(activation).__name__}")
    return activation
