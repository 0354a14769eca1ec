"""Calls on ragged, quantised weights, for compute-sanitizer to watch. It takes a backend, a format and a kind."""

import sys

import torch
from contract.harness import step

from .harness import Call

TOKENS = 1, 11, 301  # These take the loop for a few tokens, with and without a sort, and the loop for many.


@torch.no_grad()
def inference(call, backend):
    return [call(*call.inputs, backend=backend)]


def results(backend, format, kind):
    for tokens in TOKENS:
        yield inference(Call(kind, "interleaved", (tokens,), format=format), backend)
    call = Call(kind, "gate_up", (TOKENS[-1],), adapted=("gate_up", "down"), format=format)
    yield step(lambda *inputs: call(*inputs, backend=backend), call.inputs)[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    print(sum(all(t.cpu().isfinite().all() for t in each) for each in results(*sys.argv[1:])), "calls are finite")
