import torch


def shard(w, w_down, rank, ranks):
    w_gate, w_up = w.chunk(2)
    return torch.cat([w_gate.chunk(ranks)[rank], w_up.chunk(ranks)[rank]]), w_down.chunk(ranks, dim=1)[rank]
