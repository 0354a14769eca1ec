"""Placing tensors, counting collectives, and comparing with one process. Every rank draws the same numbers."""

import contextlib
from collections import Counter

import pytest
import torch
from contract.harness import GPT_OSS, step
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

from .ranks import line

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def halves(dim):
    """Each rank has a part of each half."""
    return _StridedShard(dim, split_factor=2)


def inputs_of(op, leading=(4, 4), width=16, bias=True):
    return op.inputs(leading, width, 12, torch.float32, bias)


def shard_of(t, mesh, placements):
    """This rank's part of `t`, worked out without DTensor. The summands of a Partial tensor differ."""
    for i, p in enumerate(placements):
        rank, size = mesh.get_local_rank(i), mesh.size(i)
        if p.is_partial():
            t = t * (rank + 1) / sum(range(size + 1))
        elif not p.is_replicate():
            pieces = t.chunk(getattr(p, "split_factor", 1), p.dim)
            step = -(-pieces[0].shape[p.dim] // size)
            t = torch.cat(
                [q.movedim(p.dim, 0)[rank * step : (rank + 1) * step].movedim(0, p.dim) for q in pieces], p.dim
            )
    return t.contiguous()


def place(t, placements, mesh=None):
    mesh, placements = mesh or line(), placements if isinstance(placements, tuple) else (placements,)
    return DTensor.from_local(shard_of(t, mesh, placements), mesh, placements, shape=t.shape, stride=t.stride())


def assert_close(got, want, tolerance=2e-5):
    if isinstance(got, DTensor):
        assert got.shape == want.shape
        if any(p.is_partial() for p in got.placements):
            got = got.full_tensor()
        else:
            got, want = got.to_local(), shard_of(want, got.device_mesh, got.placements)
    torch.testing.assert_close(got.double(), want.double(), rtol=tolerance, atol=tolerance)


def tensor_parallel(op, x=R, column=S0, row=S1, whole=R):
    """A placement for each of `op`'s inputs."""
    first = [column] if op.layout else [column, column]
    return [x, *first, *first] if op.kind == "gate_up" else [x, *first, row, *first, whole]


@contextlib.contextmanager
def collectives():
    counts = Counter()
    with CommDebugMode() as mode:
        mode.advanced_module_tracker.__exit__()  # its hooks on all modules would make GatedMLP call its projections
        yield counts
    counts.update({str(op).split(".")[-1]: n for op, n in mode.get_comm_counts().items()})


def verify(op, inputs, placements, backend=None, mesh=None, function=None, dy_at=None, activation=GPT_OSS):
    """Compare the result and every gradient with the oracle's. Returns the result."""
    function = function or (lambda *args: op(*args, activation=activation, backend=backend))
    want, dy = step(lambda *args: op.exact(*args, activation=activation), [t.double() for t in inputs])
    placed = [place(t, at, mesh).requires_grad_() for t, at in zip(inputs, placements, strict=False)]
    y = function(*placed)
    gradients = torch.autograd.grad(y, placed, place(dy.float(), dy_at or y.placements, mesh))
    for got, expected in zip((y, *gradients), want, strict=True):
        assert_close(got, expected)
    for t, gradient in zip(placed, gradients, strict=True):
        assert P in t.placements or gradient.placements == t.placements
    return y


def traffic(op, inputs, placements, mesh=None):
    """The collectives of forward, and those of backward."""
    placed = [place(t, at, mesh).requires_grad_() for t, at in zip(inputs, placements, strict=False)]
    with collectives() as forward:
        y = op(*placed)
    dy = torch.ones_like(y)
    with collectives() as backward:
        y.backward(dy)
    return forward, backward


@contextlib.contextmanager
def operators():
    """The names of swiglu's operators that run inside."""
    names = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "swiglu":
                names.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    with Watch():
        yield names
