import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from swiglu.course.runtime import mode, shipping, worker


def elsewhere(function, *args):
    return (worker.compiling if mode.interpreting() else worker.interpreted)(function, *args)


def test_one_process_in_the_other_mode_serves_every_request(capsys):
    assert elsewhere(mode.interpreting) != mode.interpreting()
    assert elsewhere(os.getpid) == elsewhere(os.getpid) != os.getpid()
    elsewhere(lambda: print("hello"))
    assert capsys.readouterr().out == "hello\n"


def test_an_error_comes_back_with_its_line():
    def divide():
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        elsewhere(divide)
    assert caught.value.__notes__ == ["  in divide: return 1 / 0"]
    with pytest.raises(worker.WorkerError, match="cannot be sent"):
        elsewhere(print, threading.Lock())


def test_a_worker_that_dies_or_hangs_is_replaced(monkeypatch):
    with pytest.raises(worker.WorkerError, match="died with status 3"):
        elsewhere(os._exit, 3)
    with monkeypatch.context() as patch, pytest.raises(worker.WorkerError, match="no answer"):
        patch.setattr(worker, "SECONDS", 0.1)
        elsewhere(time.sleep, 60)
    assert elsewhere(abs, -1) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_tensors_keep_their_layout_and_their_shared_storage(dtype):
    memory = torch.arange(24.0).view(4, 6).to(dtype)
    sent = [memory[:, 1::2], memory.T, memory[0, 2].expand(3, 2), memory[1, 1], memory[:0]]
    received = shipping.loads(shipping.dumps(sent))
    for a, b in zip(sent, received, strict=True):
        assert (a.dtype, a.stride(), a.storage_offset()) == (b.dtype, b.stride(), b.storage_offset())
        assert torch.equal(a.float(), b.float())
        assert b.untyped_storage() is received[0].untyped_storage() is not a.untyped_storage()


def test_the_notebooks_device_becomes_the_workers():
    assert shipping.loads(shipping.dumps(torch.device("cuda"))) == torch.device("cpu")
    assert shipping.loads(shipping.dumps(torch.ones(2), device="meta")).is_meta


@pytest.mark.skipif(not mode.interpreting(), reason="this process is in that mode already")
def test_the_tools_work_from_a_process_that_compiles():
    """As on a GPU: the tracer and the graders have to send the reader's code to the worker."""
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("tracer", "compiler", "grading")]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
