"""Steps on ragged groups with one backend, with adapters too, and decoding, for compute-sanitizer to watch.

What the sort leaves unwritten points far outside every tensor, so a kernel that follows it faults.
"""

import sys

import torch
from contract.harness import step
from lora import harness as lora

from .harness import OSS, QWEN, decoding, gemms_in, poisoned, with_groups


def steps(backend):
    for layer, hidden, width, ranks in ((QWEN, 256, 192, (16, 5)), (OSS, 200, 136, (40, 100))):
        for sizes in ([1, 63, 0, 65, 129, 257, 0, 3], [0, 1, 0, 0, 2, 0, 0, 1]):
            index = with_groups(sizes, k=3)
            inputs, function = layer.inputs(index, len(sizes), hidden, width), layer.on(index, backend)
            with gemms_in(backend):
                results = [function(*inputs), *step(function, inputs)[0]]
            yield results
        adapted, index = lora.Routed(ranks, layer), with_groups([129, 0, 63, 2], k=3)
        with gemms_in(backend, adapted=True):
            results = lora.step(adapted.on(backend), adapted.inputs(index.shape[:1], hidden, width, index=index))
        yield results.values()
        index = torch.tensor([[31, -1, 0], [32, 2**40, 31]], device=index.device)  # The last expert ends the stack.
        with decoding():
            out = layer.on(index, backend)(*layer.inputs(index, 32, hidden, width))
        yield [out]
    index = with_groups([1100, 0, 63], k=3)  # CuTe gathers x beforehand for so wide a layer.
    yield [QWEN.on(index, backend)(*QWEN.inputs(index, 3, 64, 4096))]


if __name__ == "__main__":
    torch.manual_seed(0)
    with poisoned(integers=2**30):
        print(sum(all(t.cpu().isfinite().all() for t in results) for results in steps(sys.argv[1])), "steps are finite")
