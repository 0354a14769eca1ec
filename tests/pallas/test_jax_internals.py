"""JAX's private names are in one file, they still exist, and losing them breaks no import."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import swiglu
from swiglu.kernels.pallas import jax_internals


def test_one_file_names_jaxs_private_modules():
    files = [path for path in Path(swiglu.__file__).parent.rglob("*.py") if "jax._src" in path.read_text("utf-8")]
    assert files == [Path(jax_internals.__file__)]


def test_the_private_switch_still_turns_shard_maps_check_off():
    varying = []

    def body(x):
        varying.append(jax.typeof(jax.lax.axis_index("data")).manual_axis_type.varying)
        with jax_internals.without_vma_check():
            varying.append(jax.typeof(jax.lax.axis_index("data")).manual_axis_type.varying)
        return x

    mesh = Mesh(np.array(jax.devices("cpu")), ("data",))
    jax.eval_shape(jax.shard_map(body, mesh=mesh, in_specs=P("data"), out_specs=P("data")), jnp.ones(mesh.size))
    assert varying == [{"data"}, set()]


def test_the_package_imports_and_runs_after_jax_renames_the_switch():
    script = """
import sys, types
import swiglu
assert "jax" not in sys.modules
import jax.experimental.pallas.tpu
sys.modules["jax._src.config"] = types.ModuleType("renamed")  # JAX's own modules keep the real one.
import swiglu.jax
x = jax.numpy.arange(4.0)
assert jax.numpy.allclose(swiglu.jax.swiglu(x, x), jax.nn.silu(x) * x)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
