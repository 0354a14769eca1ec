"""DTensors: each rank runs the ordinary kernels on its own shards.

Along each dimension of the mesh the ranks divide the tokens, or divide the width of gate and up, or all do the same
work. Arguments that lie in any other way are redistributed first.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from swiglu.activation import Activation
from swiglu.functional import gate_up, gate_up_packed, mlp, mlp_packed, swiglu, swiglu_packed
from swiglu.nn import plain_linear
from swiglu.ops.operator import needs_grad

Placements = Sequence[Placement]

_PROJECTIONS = "gate_proj", "up_proj", "down_proj"


class MLPParallel(ParallelStyle):
    """A `parallelize_module` style for a whole gated MLP: column-wise gate and up, row-wise down.

    The weights are sharded as by `ColwiseParallel` and `RowwiseParallel`. Those hook each projection, so that only the
    activation can be fused, and backward all-reduces twice. This hooks only the MLP.

    Args:
        placement: How the input and the output lie. None is `Replicate()`, and `Shard(1)` is sequence parallelism.
        use_local_output: Return this rank's plain tensor, and not a DTensor.
    """

    def __init__(self, placement: Placement | None = None, *, use_local_output: bool = True) -> None:
        self.placements, self.use_local_output = [placement or Replicate()], use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name in _PROJECTIONS:
            if not isinstance(getattr(module, name, None), nn.Linear):
                raise TypeError(f"MLPParallel needs an nn.Linear called {name}, and {type(module).__name__} has none")
        return distribute_module(module, device_mesh, self._shard, self._enter, self._leave)  # type: ignore[arg-type]

    def _shard(self, name: str, layer: nn.Module, mesh: DeviceMesh) -> None:
        for key, p in list(layer.named_parameters(recurse=False)):
            column = name in ("gate_proj", "up_proj")
            placement = Shard(0) if column else Shard(1) if (name, key) == ("down_proj", "weight") else Replicate()
            shard = distribute_tensor(p, mesh, [placement], src_data_rank=self.src_data_rank)
            layer.register_parameter(key, nn.Parameter(shard, p.requires_grad))

    def _enter(self, module: nn.Module, inputs: tuple[Tensor, ...], mesh: DeviceMesh) -> tuple[Tensor, ...]:
        x, *rest = inputs
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, self.placements)
        # `mlp` gathers the tokens itself, so that it can scatter its result. A projection that is called does not.
        fused = all(plain_linear(getattr(module, name)) for name in _PROJECTIONS)
        return x if fused else _move(x, [Replicate()]), *rest

    def _leave(self, module: nn.Module, out: DTensor, mesh: DeviceMesh) -> Tensor:
        out = out.redistribute(placements=self.placements)
        return out.to_local() if self.use_local_output else out


@torch.compiler.allow_in_graph  # Dynamo cannot follow code on placements. The stage after it traces this, as it runs.
def on_shards(tensors: Any, activation: Any, layout: str | None, backend: str | None, recompute: bool) -> Tensor:
    """The public function that takes this many tensors, which are checked. `activation` is an Activation's fields."""
    fields: Any = [float(f) if isinstance(f, torch.SymFloat | torch.SymInt) else f for f in activation]
    options = {"activation": Activation(*fields), "backend": backend} | ({"layout": layout} if layout else {})
    if len(tensors) == 2:
        return _swiglu_packed(tensors[0], options) if layout else _swiglu(tensors[0], tensors[1], options)
    return _products(tensors, layout, recompute, options)


def _swiglu(gate: DTensor, up: DTensor, options: dict[str, Any]) -> Tensor:
    pairs = zip(gate.placements, up.placements, strict=True)
    at = [p if _dim(p) is not None else q if _dim(q) is not None else Replicate() for p, q in pairs]
    return _join(swiglu(_local(gate, at, at), _local(up, at, at), **options), gate.device_mesh, gate.shape, at)


def _swiglu_packed(x: DTensor, options: dict[str, Any]) -> Tensor:
    width, tokens = _width(x, x.ndim - 1, options["layout"]), _tokens(x)
    at, y_at = _choose(width, x.placements, tokens), _choose(width, Shard(x.ndim - 1), tokens)
    return _join(swiglu_packed(_local(x, at, at), **options), x.device_mesh, (*x.shape[:-1], x.shape[-1] // 2), y_at)


def _products(tensors: Any, layout: str | None, recompute: bool, options: dict[str, Any]) -> Tensor:
    x, w = tensors[:2]
    mesh, width, tokens = x.device_mesh, _width(w, 0, layout), _tokens(x)
    y_at, y_shape = _choose(width, Shard(x.ndim - 1), tokens), (*x.shape[:-1], w.shape[0] // (2 if layout else 1))
    x = _local(x, _choose(width, Replicate(), tokens), y_at)
    w, w_up, b, b_up = [_local(t, _choose(width, w.placements, Replicate()), y_at) for t in tensors[1:5]]
    if len(tensors) == 5:
        y = gate_up_packed(x, w, b, **options) if layout else gate_up(x, w, w_up, b, b_up, **options)
        return _join(y, mesh, y_shape, y_at)

    w_down, b_down = _local(tensors[5], _choose(width, Shard(1), Replicate()), y_at), tensors[6]
    if layout:
        summand = mlp_packed(x, w, w_down, b, recompute=recompute, **options)
    else:
        summand = mlp(x, w, w_up, w_down, b, b_up, recompute=recompute, **options)
    shape = (*y_shape[:-1], w_down.shape[0])
    out = _move(_join(summand, mesh, shape, _choose(width, Partial(), tokens)), tokens)
    if b_down is None:
        return out
    return _join(out.to_local() + _local(b_down, [Replicate()] * mesh.ndim, tokens), mesh, shape, tokens)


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
    t = _move(t, at)
    if _strided(at):  # `_move` has left the sum to us. Along the shared dimensions, the shard itself is replicated.
        t = DTensor.from_local(t.to_local(), t.device_mesh, [Replicate()] * len(at))
    return t.to_local(grad_placements=_choose(shared, Partial(), t.placements))


def _move(t: DTensor, at: Placements) -> DTensor:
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
