"""gpt-oss's experts, patched. Their GEMMs stay transformers' own, and only the gating between them is fused."""

from typing import Any

from torch import Tensor

from swiglu import recognise
from swiglu.activation import Activation
from swiglu.checkpointing import as_in_forward
from swiglu.functional import swiglu_packed
from swiglu.layout import pack
from swiglu.patching.base import Patched, Settings, stands_for
from swiglu.patching.reading import guards
from swiglu.patching.transformers_internals import GATING


def read_experts(experts: Any) -> Activation:
    """The activation of experts that gate as gpt-oss's do."""
    if all(hasattr(experts, name) for name in (GATING, "alpha", "limit")):
        activation = Activation("silu", experts.alpha, experts.limit, up_offset=1.0)
        if recognise.computes(lambda gate, up: getattr(experts, GATING)(pack(gate, up, "interleaved")), activation):
            return activation
    raise ValueError("of experts, only gpt-oss's unquantised ones are patched")


class PatchedExperts(Patched):
    alpha: float
    limit: float

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        settings = self.swiglu
        if settings is None or not as_in_forward(self._gates_as_read(settings)):
            return super()._apply_gate(gate_up)  # type: ignore[misc]
        return swiglu_packed(gate_up, layout="interleaved", activation=settings.activation, backend=settings.backend)

    def _gates_as_read(self, settings: Settings) -> bool:
        same_constants = self.alpha == settings.activation.alpha and self.limit == settings.activation.limit
        return same_constants and stands_for(settings)

    def read_again(self, settings: Settings) -> Settings:
        twin = self.unpatched()
        try:
            same = read_experts(twin) == settings.activation
        except Exception:  # This runs someone else's code, which must not keep a file from loading.
            return settings
        return settings._replace(code=guards.methods(type(twin), GATING)) if same else settings
