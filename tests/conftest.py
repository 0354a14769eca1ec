import gc
import os
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported, so the mode is chosen here, once for the process.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compiling these small programs is the cost.
    # Inductor then writes scalar C++, and does not first build a probe for each of the CPU's vector extensions.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    # XLA's older code generator compiles in two thirds of the time. A release that lacks the flag would abort on it.
    if any(found.version.startswith("0.10.") for found in metadata.distributions(name="jaxlib")):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# JAX and torch_xla: ask no cloud metadata server, leave torch its GPU memory, and have CPU devices to shard over.
os.environ.update(TPU_SKIP_MDS_QUERY="1", XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_NUM_CPU_DEVICES="4")
# Importing bitsandbytes, as PEFT does, fetches a kernel from the model hub, and TRL reports each trainer to it.
# So every process is offline, and the caller's own setting is kept for the tests that download real weights.
os.environ.setdefault("SWIGLU_TEST_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0"))
os.environ["HF_HUB_OFFLINE"] = "1"
# The interpreter and the compilers make millions of small objects, and by default every 700 start a collection.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_configure(config):
    """Each worker has one core, so further threads would only spin on another's. Workers inherit these settings."""
    if config.getoption("numprocesses", None):
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    """What has been imported and collected lives to the end, and every full collection would go through it again."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    """What outlives a file's tests is imports and caches, which are frozen too, unless they may hold a GPU's memory."""
    result = yield
    if nextitem and nextitem.path != item.path and not torch.cuda.is_initialized():
        gc.collect()
        gc.freeze()
    return result


def pytest_unconfigure():
    gc.unfreeze()  # Triton 3.9 would otherwise report its frozen objects as leaks.


@pytest.fixture(autouse=True, scope="session")
def remember_numpy_dtypes():
    """Triton's interpreter builds its whole table of NumPy's dtypes at every operation, to look up one."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = remembered


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def leave_gpu_memory_to_other_workers():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        gc.collect()
        torch.cuda.empty_cache()
