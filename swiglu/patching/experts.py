"""gpt-oss's experts, patched. Their GEMMs stay transformers' own, and only the gating between them is fused."""

from torch import Tensor

from swiglu import recognise
from swiglu.checkpointing import as_in_forward
from swiglu.functional import swiglu_packed
from swiglu.patching.base import Patched, Settings

# These are transformers' ways to run the experts that pass through `_apply_gate`.
IMPLEMENTATIONS = (None, "eager", "batched_mm", "grouped_mm", "deepgemm", "auto")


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
        return same_constants and settings.code is not None and recognise.unchanged(settings.code)

    def read_code(self, settings: Settings) -> recognise.Methods | None:
        twin = self.unpatched()
        try:
            same = recognise.read_experts(twin) == settings.activation
        except Exception:  # This runs someone else's code, which must not keep a file from loading.
            return None
        return recognise.methods(type(twin), "_apply_gate") if same else None
