import torch


def capglu_step(gate, up, beta, dy):
    s, t = torch.sigmoid(beta * gate), torch.tanh(up / 4)
    swish, capped = gate * s, 4 * t
    dz = dy * capped * swish * (1 - s)  # the gradient of z = beta · gate, which both gate and beta feed
    return swish * capped, dy * capped * s + dz * beta, dy * swish * (1 - t * t), (dz * gate).sum(0)
