"""Small modules like transformers'. The stored files name these classes, so their names and attributes must stay."""

import torch
from torch import nn


class Swish(nn.Module):
    def forward(self, gate):
        return gate * torch.sigmoid(gate)


class LlamaLike(nn.Module):
    def __init__(self, hidden=16, intermediate=24, out=None, bias=False):
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias)
        self.up_proj = nn.Linear(hidden, intermediate, bias)
        self.down_proj = nn.Linear(intermediate, out or hidden, bias)
        self.act_fn = Swish()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class PhiLike(nn.Module):
    def __init__(self, hidden=16, intermediate=24, out=None, bias=False):
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden, 2 * intermediate, bias)
        self.down_proj = nn.Linear(intermediate, out or hidden, bias)
        self.activation_fn = nn.GELU("tanh")

    def forward(self, hidden_states):
        gate, up = self.gate_up_proj(hidden_states).chunk(2, dim=-1)
        return self.down_proj(up * self.activation_fn(gate))


class GptOssLike(nn.Module):
    """Two experts, which both take every token."""

    def __init__(self, hidden=16, intermediate=8):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(2, hidden, 2 * intermediate))
        self.down_proj = nn.Parameter(torch.randn(2, intermediate, hidden))
        self.alpha, self.limit = 1.702, 7.0

    def _apply_gate(self, gate_up):
        gate, up = gate_up[..., ::2].clamp(max=self.limit), gate_up[..., 1::2].clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + 1)

    def forward(self, x):
        return (self._apply_gate(x @ self.gate_up_proj) @ self.down_proj).sum(0)
