"""The course's tools for JAX and Pallas. Unlike the rest of `swiglu.course`, importing this imports JAX."""

import os

import jax

from swiglu.course import alt_text
from swiglu.course.pallas.planning import lowered_for_tpu, plan
from swiglu.course.pallas.profile import gpu_profile, has_tpu, lowered, tpu_profile

__all__ = ["gpu_profile", "lowered", "lowered_for_tpu", "plan", "setup", "tpu_profile"]


def setup() -> bool:
    """Run TPU kernels on a TPU if there is one, and interpreted on the CPU if not. Returns `interpret` for them."""
    alt_text.install()
    # By default, JAX takes most of a GPU's memory as it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if has_tpu():
        print(f"Kernels run on the TPU: {jax.devices()[0].device_kind}.")
        return False
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    print("There is no TPU, so kernels run in Pallas's interpreter, on the CPU: right answers, but no speed.")
    return True
