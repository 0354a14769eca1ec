"""DTensors: each rank runs the ordinary op on its own shards. Where each operand belongs follows from its axes.

Along each dimension of the mesh the ranks divide the tokens, or divide the width of gate and up, or all do the same
work. Operands that lie in any other way are redistributed first.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from swiglu.operands import Field
from swiglu.ops.library import OPS
from swiglu.ops.operator import Op, needs_grad

Placements = Sequence[Placement]


@torch.compiler.allow_in_graph  # Dynamo cannot follow code on placements. The stage after it traces this, as it runs.
def on_shards(name: str, arguments: Sequence[Any]) -> Tensor:
    """The op of this name, given its flat arguments, which have passed its checks."""
    op = OPS[name]
    t, o = op.schema.unflatten([float(a) if isinstance(a, torch.SymFloat | torch.SymInt) else a for a in arguments])
    is_elementwise = o.layout is None and all(field.per_token for field in op.schema.fields)
    return _elementwise(op, t, o) if is_elementwise else _by_axes(op, t, o)


def _elementwise(op: type[Op], t: Any, o: Any) -> Tensor:
    """Operands of one shape may be divided along any dimension, as long as all are divided alike."""
    by_mesh_dim = zip(*(operand.placements for operand in t), strict=True)
    at = [next((p for p in placements if _dim(p) is not None), Replicate()) for placements in by_mesh_dim]
    return _join(op.apply(t._make(_local(operand, at, at) for operand in t), o), t[0].device_mesh, t[0].shape, at)


def _by_axes(op: type[Op], t: Any, o: Any) -> Tensor:
    """The first gate-up pair says where the width is divided, and the first operand where the tokens are."""
    given = {field: operand for field, operand in zip(op.schema.fields, t, strict=True) if operand is not None}
    x, (pair, pair_dim) = t[0], next((v, v.ndim + dim) for f, v in given.items() if (dim := f.dim("gate")) is not None)
    width, tokens, mesh = _width(pair, pair_dim, o.layout), _tokens(x), x.device_mesh
    work = _choose(width, Shard(x.ndim - 1), tokens)

    def placements(field: Field, operand: DTensor) -> Placements:
        otherwise = tokens if field.per_token else Replicate()
        if field.dim("gate", "up") is not None:
            return _choose(width, pair.placements, otherwise)
        dim = field.dim("width")
        return _choose(width, Replicate() if dim is None else Shard(operand.ndim + dim), otherwise)

    local = {f.name: None if f.summand else _local(v, placements(f, v), work) for f, v in given.items()}
    result = op.apply(t._replace(**local), o)
    if op.result.names.endswith("width"):
        return _join(result, mesh, (*x.shape[:-1], pair.shape[pair_dim] // (2 if o.layout else 1)), work)
    shape = (*x.shape[:-1], result.shape[-1])
    out = move(_join(result, mesh, shape, _choose(width, Partial(), tokens)), tokens)
    for field in (field for field in given if field.summand):
        summand = _local(given[field], tokens if field.per_token else [Replicate()] * mesh.ndim, tokens)
        out = _join(out.to_local() + summand, mesh, shape, tokens)
    return out


def _dim(placement: Placement) -> int | None:
    """The dimension that it shards, strided or not."""
    return getattr(placement, "dim", None)


def _tokens(x: DTensor) -> Placements:
    """The placements of `x` that divide its tokens."""
    return [Replicate() if _dim(p) in (None, -1, x.ndim - 1) else p for p in x.placements]


def _width(t: DTensor, dim: int, layout: str | None) -> list[bool]:
    """The dimensions of the mesh that divide `t` along `dim`. None of them, if that parts any gate from its up."""
    cuts = [i for i, p in enumerate(t.placements) if _dim(p) in (dim, dim - t.ndim)]
    pieces = [getattr(t.placements[i], "split_factor", 1) for i in cuts]  # a strided shard has a part of each piece
    paired = pieces == ([2] if layout in ("gate_up", "up_gate") else [1] * len(cuts))
    even = layout is None or t.shape[dim] % (2 * math.prod([t.device_mesh.size(i) for i in cuts])) == 0
    return [paired and even and i in cuts for i in range(t.device_mesh.ndim)]


def _choose(flags: list[bool], *choices: Placement | Placements) -> Placements:
    """For each dimension of the mesh, the first choice if it is flagged, and else the second."""
    first, second = ([c] * len(flags) if isinstance(c, Placement) else c for c in choices)
    return [p if flag else q for flag, p, q in zip(flags, first, second, strict=True)]


def _local(t: DTensor | None, at: Placements, work: Placements) -> Any:
    """This rank's part of `t` when placed `at`, for a computation that is divided as `work` is."""
    if t is None:
        return None
    # Ranks that share a tensor and divide the work each find a summand of its gradient.
    shared = [p.is_replicate() and not q.is_replicate() for p, q in zip(at, work, strict=True)]
    t = move(t, at)
    if _strided(at):  # `move` has left the sum to us. Along the shared dimensions, the shard itself is replicated.
        t = DTensor.from_local(t.to_local(), t.device_mesh, [Replicate()] * len(at))
    return t.to_local(grad_placements=_choose(shared, Partial(), t.placements))


def move(t: DTensor, at: Placements) -> DTensor:
    """`t` placed `at`. Even if it lies there already, backward brings its gradient back to how `t` lies."""
    if t.placements == tuple(at) and (_strided(at) or not needs_grad((t,))):
        return t
    if _strided((*t.placements, *at)):
        raise ValueError(
            f"a DTensor of shape {tuple(t.shape)} is placed {t.placements} but is needed {tuple(at)}, "
            "and swiglu does not move strided shards: redistribute it first"
        )
    moved = t.redistribute(placements=at)
    # torch 2.9 takes a Partial gradient of a Partial tensor for the whole. A second call's backward sums it first.
    return moved.redistribute(placements=at) if any(p.is_partial() for p in t.placements) else moved


def _strided(placements: Placements) -> bool:
    """Whether any is a `_StridedShard`, which torch 2.11 cannot redistribute, even to where it is."""
    return any(hasattr(p, "split_factor") for p in placements)


def _join(local: Tensor, mesh: DeviceMesh, shape: Sequence[int], at: Placements) -> DTensor:
    """The DTensor that `local` is this rank's part of. Its shape has to be given, as shards may be uneven."""
    stride = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return DTensor.from_local(local.contiguous(), mesh, at, shape=torch.Size(shape), stride=stride)
