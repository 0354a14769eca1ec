"""Running a function in the mode that it needs.

A process either interprets its kernels or compiles them. Without a GPU the compile report needs the second mode, and
with one the tracer and the graders need the first. One long-lived process in the other mode serves both.
"""

import atexit
import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from swiglu.course.runtime import errors, mode, shipping

SECONDS = 300  # One request may take this long, because a large kernel can take a minute to compile.


class WorkerError(RuntimeError):
    """The worker process could not be sent a request, or did not survive it."""


def interpreted(function: Callable, *args: Any, data: bool = True) -> Any:
    """Calls `function(*args)` where kernels are interpreted. The worker gets CPU copies of any tensors."""
    if not mode.has_triton() or mode.interpreting():
        return function(*args)
    return _call(function, args, data)


def compiling(function: Callable, *args: Any) -> Any:
    """Calls `function(*args)` where kernels are compiled."""
    return _call(function, args, True) if mode.interpreting() else function(*args)


def isolated(function: Callable, *args: Any, seconds: float) -> Any:
    """Calls `function(*args)` in a new process that can use the GPU. Its crash or hang leaves this one unharmed."""
    request = _request(function, args, True)
    with contextlib.closing(_Worker({})) as worker:
        return _outcome(worker, worker.ask(request, seconds))


class _Worker:
    def __init__(self, settings: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115 - It stays open as long as the process runs.
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"from swiglu.course.runtime.worker import _serve; _serve({theirs.fileno()})"],
                env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                # An interrupted cell must signal only this process, which then stops the worker.
                start_new_session=True,
            )

    def ask(self, request: bytes, seconds: float) -> bytes:
        self.log.truncate(0)
        try:
            self.connection.send_bytes(request)
            if not self.connection.poll(seconds):
                raise WorkerError(f"the worker process gave no answer in {seconds:g} s, and was stopped")
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            raise WorkerError(
                f"the worker process died with status {self.process.wait()}\n{self.complaint()}"
            ) from None

    def complaint(self) -> str:
        """Returns what the compiler's native code complained of, which Python's exception leaves out."""
        self.log.seek(0)
        lines = self.log.read().splitlines()
        return "\n".join([line[line.index("error:") :] for line in lines if "error:" in line][:1] or lines[-5:])

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # Killing the whole group leaves no compiler running.
        self.process.wait()
        self.connection.close()
        self.log.close()


_worker: _Worker | None = None
_lock = threading.Lock()


@atexit.register
def stop() -> None:
    """End the worker. The next request starts another."""
    global _worker
    if _worker:
        _worker.close()
        _worker = None


def _call(function: Callable, args: tuple, data: bool) -> Any:
    global _worker
    request = _request(function, args, data)
    with _lock:
        if _worker is None or _worker.process.poll() is not None:
            stop()
            _worker = _Worker({"TRITON_INTERPRET": "0" if mode.interpreting() else "1", "CUDA_VISIBLE_DEVICES": ""})
        try:
            reply = _worker.ask(request, SECONDS)
        except BaseException:  # After an interrupt too, the late answer must not be taken for the next request's.
            stop()
            raise
        return _outcome(_worker, reply)


def _request(function: Callable, args: tuple, data: bool) -> bytes:
    try:
        return shipping.dumps((function, args), data=data)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise WorkerError(f"your code uses a global that cannot be sent to the worker process: {error}") from error


def _outcome(worker: _Worker, reply: bytes) -> Any:
    printed, failure, result = shipping.loads(reply)
    if failure and (complaint := worker.complaint()).startswith("error:"):
        failure.add_note(complaint)
    print(printed, end="")
    if failure:
        raise failure
    return result


def _serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):  # Either error means that the notebook has gone.
        while True:
            request, printed = connection.recv_bytes(), io.StringIO()
            try:
                with contextlib.redirect_stdout(printed):
                    function, args = shipping.loads(request)
                    result = function(*args)
                reply = shipping.dumps((printed.getvalue(), None, result))
            except Exception as error:
                reply = shipping.dumps((printed.getvalue(), _portable(error), None))
            connection.send_bytes(reply)


def _portable(error: Exception) -> Exception:
    """Returns a copy of the error with the reader's lines as notes, since its traceback stays behind."""
    try:
        copy = shipping.loads(shipping.dumps(error))
    except Exception:
        return RuntimeError(errors.explain(error))
    for line in errors.where(error):
        copy.add_note(line)
    return copy
