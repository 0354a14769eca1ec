import torch


def careful(gate, up):
    g = gate.float()  # upcast first: torch.exp(gate) would round its result to 16 bits
    sigmoid = 1 / (1 + torch.exp(-g))  # if this exponential overflows, 1 / inf is 0, which is near enough
    return (g * sigmoid * up.float()).to(gate.dtype)
