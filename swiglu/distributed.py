"""Tensor parallelism for a whole gated MLP. The functions' own rule for DTensors is in `ops/sharding.py`."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from swiglu.modules import plain_linear
from swiglu.ops.sharding import move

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
        return x if fused else move(x, [Replicate()]), *rest

    def _leave(self, module: nn.Module, out: DTensor, mesh: DeviceMesh) -> Tensor:
        out = out.redistribute(placements=self.placements)
        return out.to_local() if self.use_local_output else out
