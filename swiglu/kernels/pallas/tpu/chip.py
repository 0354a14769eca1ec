"""Which TPU a program is being lowered for, how much of its VMEM a kernel may use, and what it cannot run.

`pltpu.get_tpu_info` has the same facts, and the tests compare them. It is not called here because torch_xla's JAX
predates it, and because it raises an error when a CPU host exports a program without naming a chip.
"""

import re
from typing import Any

import jax
import jax.numpy as jnp

# A TensorCore of a v2, v3 or v4 has 16 MiB of VMEM. One of them is left for the compiler's own scratch.
SMALL_VMEM_BUDGET = 15 * 2**20
# From v5 to v8 a TensorCore has at least 64 MiB, which holds the preferred blocks twice over.
LARGE_VMEM_BUDGET = 32 * 2**20


def generation() -> int | None:
    """Returns the target TPU's generation, such as 5 for a v5e, or None if no TPU is named or attached.

    As in Pallas itself, the device of the current mesh takes precedence over the devices of this host.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    match = re.match(r"TPU ?v?(\d+)", device.device_kind)  # The kinds look like "TPU v4", "TPU v5 lite" and "TPU7x".
    return int(match[1]) if match else None


def vmem_budget() -> int:
    """Returns the bytes of VMEM that a kernel may use. An unknown chip gets the budget that fits every known one."""
    return LARGE_VMEM_BUDGET if generation() in (5, 6, 7, 8) else SMALL_VMEM_BUDGET


def gemm_refusal(dtype: Any) -> str | None:
    """Returns the reason why the target TPU cannot run the fused GEMM in `dtype`, or None if it can."""
    if dtype == jnp.bfloat16 and (version := generation()) in (2, 3):
        return f"Pallas has no bfloat16 matmul on TPU v{version}; use float32, the default backend, or a v4 or newer"
    return None
