from torch import nn

import swiglu


def plain(layer):
    return type(layer) is nn.Linear and not layer._forward_hooks


def fused_forward(mlp, x):
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if plain(gate) and plain(up) and plain(down):
        return swiglu.mlp(x, gate.weight, up.weight, down.weight, gate.bias, up.bias, down.bias)
    return down(swiglu.swiglu(gate(x), up(x)))
