import torch
import triton
import triton.language as tl


@triton.jit
def experts_kernel(gate_ptr, up_ptr, q_ptr, counts_ptr, scales_ptr, capacity, width, BLOCK: tl.constexpr):
    expert = tl.program_id(1)
    first = expert.to(tl.int64) * capacity * width
    n = tl.minimum(tl.load(counts_ptr + expert), capacity) * width
    factor = 1 / tl.load(scales_ptr + expert)
    for tile in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        offsets = tile * BLOCK + tl.arange(0, BLOCK)
        gate = tl.load(gate_ptr + first + offsets, offsets < n).to(tl.float32)
        up = tl.load(up_ptr + first + offsets, offsets < n).to(tl.float32)
        y = gate * tl.sigmoid(gate) * up
        tl.store(q_ptr + first + offsets, (y * factor).to(tl.float8e4nv), offsets < n)


def all_experts(gate, up, counts, scales):
    experts, capacity, width = gate.shape
    q = torch.zeros(gate.shape, dtype=torch.float8_e4m3fn, device=gate.device)
    experts_kernel[4, experts](gate, up, q, counts, scales, capacity, width, BLOCK=1024)
    return q
