"""Gated MLPs that differ from Llama's, as those of other families do."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import swiglu

from .small import DEVICE


class Numbered(nn.Module):
    """The activation is a function, and the layers' names and order say nothing of their roles."""

    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(32, 48), nn.Linear(48, 32), nn.Linear(32, 48)

    def forward(self, x):
        return self.w2(F.silu(self.w3(x)) * self.w1(x))


class Clamped(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(32, 96), nn.Linear(48, 32)
        self.limit, self.alpha = 0.5, 1.702

    def forward(self, x):
        up, gate = self.fc1(x).chunk(2, dim=-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(min=-self.limit, max=self.limit)
        return self.fc2((up + 1.0) * (gate * torch.sigmoid(gate * self.alpha)))


class Casting(Numbered):
    """It has a dropout and a cast before the down projection, as T5 has."""

    def __init__(self):
        super().__init__()
        self.act, self.dropout = nn.GELU("tanh"), nn.Dropout(0.25)

    def forward(self, x):
        h = self.dropout(self.act(self.w1(x)) * self.w3(x))
        weight = self.w2.weight
        if isinstance(weight, torch.Tensor) and h.dtype != weight.dtype and weight.dtype != torch.int8:
            h = h.to(weight.dtype)
        return self.w2(h)


class Dropping(Numbered):
    """It calls dropout as a function, on both sides of the down projection."""

    p = 0.25

    def forward(self, x):
        h = F.dropout(F.relu(self.w1(x)) * self.w3(x), self.p, self.training)
        return F.dropout(self.w2(h), p=0.5, training=self.training)


FORMS = [Numbered, Clamped, Casting, Dropping]


def with_forward(forward, base=Numbered, **attributes):
    mlp = type("Custom", (base,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(mlp, name, value)
    return mlp.to(DEVICE)


def patched_and_stock(stock, **options):
    mlp = copy.deepcopy(stock.to(DEVICE))
    assert list(swiglu.patch(mlp, **options).patched) == [""]
    return mlp, stock
