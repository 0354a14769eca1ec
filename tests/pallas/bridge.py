"""`swiglu.jax` as differentiable torch functions, so that the contract's oracle and bounds apply to it."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from contract import harness

import swiglu.jax


def to_jax(t):
    return jnp.asarray(t.detach().float().cpu().numpy().astype(jnp.dtype(str(t.dtype)[6:])))


def to_torch(x):
    return torch.from_numpy(np.array(x, np.float32)).to(harness.DEVICE, getattr(torch, x.dtype.name))


def function(op, **options):
    if op.layout:
        return lambda *arrays: getattr(swiglu.jax, f"{op.kind}_packed")(*arrays, layout=op.layout, **options)
    return lambda *arrays: getattr(swiglu.jax, op.kind)(*arrays, **options)


def step(f):
    """Returns a function that maps `(dy, *arrays)` to the output and every gradient."""

    def run(dy, *arrays):
        y, pull_back = jax.vjp(f, *arrays)
        return [y, *pull_back(dy)]

    return run


def verify(op, inputs, activation=harness.SILU, run=None, **options):
    """Checks `run`, a function like those from `step`, against the contract. The default is the public function."""
    run = run or jax.jit(step(function(op, activation=activation, **options)))
    dy = torch.randn_like(op.exact(*inputs))
    y, *gradients = map(to_torch, run(*map(to_jax, (dy, *inputs))))

    class Replay(torch.autograd.Function):
        forward = staticmethod(lambda ctx, *inputs: y)
        backward = staticmethod(lambda ctx, dy: tuple(gradients))

    harness.verify(op, inputs, activation=activation, backend="pallas", function=Replay.apply, dy=dy)


def lowered(f, arrays, platform):
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    return jax.jit(f).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
