"""Running a test's body on every rank. The ranks are started once, and again after a failure."""

import atexit
import functools
import gc
import importlib
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

WORLD = int(os.environ.get("SWIGLU_TEST_RANKS", 2))  # 4 makes the two-dimensional mesh 2 × 2
PATIENCE = 300  # seconds for one test


class Ranks:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            arguments = rank, self.folder.name, theirs, gc.get_threshold()
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
        atexit.register(self.stop)

    def run(self, test, arguments, patience=PATIENCE):
        """The first failure, if there is one. The other ranks may then be stuck in a collective."""
        for pipe in self.pipes:
            pipe.send((test.__module__, test.__name__, arguments))
        busy = list(self.pipes)
        while busy:
            ready = wait([*busy, *(process.sentinel for process in self.processes)], patience)
            if not ready:
                return f"{len(busy)} of the ranks did not answer in {patience} s"
            if any(process.sentinel in ready for process in self.processes):
                return "a rank died"
            try:
                if failure := ready[0].recv():
                    return failure
            except (EOFError, ConnectionError):
                return "a rank died"
            busy.remove(ready[0])
        return None

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, folder, pipe, thresholds):
    # Also on a machine with a GPU these are CPU processes, and interpret Triton.
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", TRITON_INTERPRET="1")
    torch.set_num_threads(1)
    gc.set_threshold(*thresholds)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=WORLD)
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


_ranks = functools.cache(Ranks)


def on_ranks(test):
    @functools.wraps(test)
    def run(**arguments):
        failure = "interrupted"
        try:
            failure = _ranks().run(test, arguments)
        finally:
            if failure:
                _ranks().stop()
                _ranks.cache_clear()
        if failure:
            pytest.fail(failure, pytrace=False)

    return pytest.mark.xdist_group("distributed")(run)


@functools.cache
def line():
    return init_device_mesh("cpu", (WORLD,))


@functools.cache
def grid(dp=WORLD // 2):
    return init_device_mesh("cpu", (dp, WORLD // dp), mesh_dim_names=("dp", "tp"))
