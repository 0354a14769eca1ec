"""`swiglu.jax` and its kernels. The torch API's `pallas` backend is in tests/contract, and in tests/xla."""

import pytest

pytest.importorskip("jax")
