"""gpt-oss's experts, patched. Their products stay transformers' own, and only the gating between them is fused."""

from torch import Tensor

from swiglu.functional import swiglu_packed
from swiglu.patching.base import Patched

# transformers' ways to run the experts that pass through `_apply_gate`.
IMPLEMENTATIONS = (None, "eager", "batched_mm", "grouped_mm", "deepgemm", "auto")


class PatchedExperts(Patched):
    alpha: float
    limit: float

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        settings = self.swiglu
        if settings is None or self.alpha != settings.activation.alpha or self.limit != settings.activation.limit:
            return super()._apply_gate(gate_up)  # type: ignore[misc]
        return swiglu_packed(gate_up, layout="interleaved", activation=settings.activation, backend=settings.backend)
