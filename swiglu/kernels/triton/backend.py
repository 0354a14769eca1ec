"""The `triton` backend."""

from swiglu.kernels.interface import Backend
from swiglu.kernels.triton.backward import plan_backward
from swiglu.kernels.triton.experts.bias_gradient import plan_bias_gradient
from swiglu.kernels.triton.experts.combine import plan_combine
from swiglu.kernels.triton.experts.decode import plan_decode
from swiglu.kernels.triton.experts.down_backward import plan_grouped_down_backward
from swiglu.kernels.triton.experts.gate_up import plan_grouped_gate_up
from swiglu.kernels.triton.experts.linear import plan_grouped_linear
from swiglu.kernels.triton.experts.sort import plan_sort
from swiglu.kernels.triton.experts.weights_gradient import plan_weights_gradient
from swiglu.kernels.triton.experts.wgrad import plan_grouped_wgrad
from swiglu.kernels.triton.forward import plan_forward
from swiglu.kernels.triton.gemm.down_backward import plan_down_backward
from swiglu.kernels.triton.gemm.gate_up import plan_gate_up
from swiglu.kernels.triton.gemm.linear import plan_linear
from swiglu.kernels.triton.lora.pack import plan_pack
from swiglu.kernels.triton.lora.skinny import plan_skinny
from swiglu.kernels.triton.quantize import plan_quantize
from swiglu.kernels.triton.quantize_rows import plan_quantize_rows


class TritonBackend(Backend):
    activate = staticmethod(plan_forward)
    activate_backward = staticmethod(plan_backward)
    gate_up = staticmethod(plan_gate_up)
    down_backward = staticmethod(plan_down_backward)
    linear = staticmethod(plan_linear)
    quantize = staticmethod(plan_quantize)
    quantize_rows = staticmethod(plan_quantize_rows)
    lora_pack = staticmethod(plan_pack)
    lora_skinny = staticmethod(plan_skinny)
    sort = staticmethod(plan_sort)
    combine = staticmethod(plan_combine)
    decode_experts = staticmethod(plan_decode)
    grouped_gate_up = staticmethod(plan_grouped_gate_up)
    grouped_linear = staticmethod(plan_grouped_linear)
    grouped_down_backward = staticmethod(plan_grouped_down_backward)
    weights_gradient = staticmethod(plan_weights_gradient)
    grouped_wgrad = staticmethod(plan_grouped_wgrad)
    bias_gradient = staticmethod(plan_bias_gradient)
