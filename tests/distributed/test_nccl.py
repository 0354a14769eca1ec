"""One rank on NCCL: the engines around the real kernels, though with nobody to talk to."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from swiglu.distributed import MLPParallel
from swiglu.nn import GatedMLP

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("nccl")]
DEVICE, BACKEND = "cuda", "nccl"


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh(DEVICE, (1,))
        dist.destroy_process_group()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "tp", "compiled tp"])
def test_one_rank_agrees_with_the_plain_module(mesh, engine, recompute):
    like = {"device": DEVICE, "dtype": torch.bfloat16}
    alone = torch.nn.Sequential(*(GatedMLP(256, 512, recompute=recompute, **like) for _ in range(2)))
    model = copy.deepcopy(alone)
    if engine == "ddp":
        model = DistributedDataParallel(model)
    elif engine == "fsdp":
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"*": MLPParallel()})
        model = model if engine == "tp" else torch.compile(model, fullgraph=True)
    for _ in range(2):  # FSDP frees the weights in between, so a kernel that kept their addresses would show
        x, dy = torch.randn(2, 2, 256, 256, **like)
        results = []
        for m in (model, alone):
            y = m(x.requires_grad_())
            y.backward(dy)
            results.append([y, x.grad, *(p.grad for p in m.parameters())])
            x.grad = None
            m.zero_grad()
        for got, want in zip(*results, strict=True):
            got = got.full_tensor() if isinstance(got, DTensor) else got
            assert (got - want).float().norm() < 0.01 * want.float().norm()
