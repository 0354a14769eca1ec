"""A small kernel with a known result, which exercises what a broken set-up gets wrong."""

import torch
import triton
import triton.language as tl


@triton.jit
def _silu_times(gate_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, up: tl.tensor) -> None:
    for start in range(0, n, 2):
        i = start + tl.arange(0, 2)
        gate = tl.load(gate_ptr + i, mask=i < n).to(tl.float32)
        tl.store(out_ptr + i, gate * tl.sigmoid(gate) * up, mask=i < n)


def check(device: torch.device) -> None:
    gate = torch.tensor([-1.0, 1.0, 3.0], dtype=torch.bfloat16, device=device)
    out = torch.zeros_like(gate)
    _silu_times[(1,)](gate, out, 3, 2.0)
    # 2·silu(gate) is -0.5379, 1.4621 and 5.7154. The first and last come out otherwise if bfloat16 is truncated.
    expected = [-0.5390625, 1.4609375, 5.71875]
    if out.tolist() != expected:
        raise RuntimeError(
            f"Triton {triton.__version__} gave {out.tolist()} for {expected} on {device}. "
            "Install the versions in requirements.txt."
        )
