"""Processes that compile kernels into the cache on disk. Threads would not help, as CuTe's compiler holds the GIL.

Nothing waits for a worker or hears from it: whoever needs a kernel that is not yet in the cache compiles it. A worker
is a new interpreter that sees no GPU, never imports the program's main module, and does one job.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable

import torch

MOST_WORKERS = 4
CORES_PER_WORKER = 4

# The alarm ends a worker whose compiler hangs, even if this process has been killed. A worker mostly imports, so it
# goes without the garbage collector, and without two slow packages that the DSL imports only if it finds them.
_PROGRAM = """
import gc, signal, sys
signal.alarm(120)
gc.disable()
sys.path[:] = sys.argv[2:]
sys.modules.update(jax=None, ml_dtypes=None)
import pickle
job = pickle.loads(bytes.fromhex(sys.argv[1]))
job()
"""

_started: list[subprocess.Popen[bytes]] = []


def capacity() -> int:
    """How many workers may run at once. Each GPU is likely to have a process of its own that wants some too."""
    if not os.path.basename(sys.executable or "").startswith("python"):  # This program embeds its interpreter.
        return 0
    return min(MOST_WORKERS, len(os.sched_getaffinity(0)) // max(torch.cuda.device_count(), 1) // CORES_PER_WORKER)


def start(job: Callable[[], object], **variables: str) -> None:
    """Run `job` in a worker with these environment variables, unless there is no room for one."""
    if sum(worker.returncode is None for worker in _started) >= capacity():
        return
    command = [sys.executable, "-c", _PROGRAM, pickle.dumps(job).hex(), *map(str, sys.path)]
    environment = {**os.environ, **variables, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    null = subprocess.DEVNULL
    with contextlib.suppress(OSError):  # The system may be out of processes or memory.
        _started.append(worker := subprocess.Popen(command, stdin=null, stdout=null, stderr=null, env=environment))
        threading.Thread(target=worker.wait, daemon=True).start()  # Without this, it would linger as a zombie.


@atexit.register
def stop() -> None:
    while _started:
        _started.pop().kill()
