import torch
import torch.nn.functional as F


def frugal(gate, up):
    wide = F.silu(gate.float())  # 2 + 4 bytes per element to upcast, then 4 + 4
    return torch.mul(wide, up, out=torch.empty_like(gate))  # 4 + 2 + 2: mul converts as it loads and stores
