"""The `cute` backend. Importing CuTe DSL takes seconds, so each kernel's file is imported when it is first needed."""

from swiglu.kernels import costs, grouped
from swiglu.kernels.cute.cute_internals import without_jax
from swiglu.kernels.cute.gemm import grouped_tiles, tiles
from swiglu.kernels.interface import Activate, ActivateBackward, Backend, DownBackward, GateUp, Options, Plan, Refusal

_TINY_GROUPS = Refusal("at a few rows per expert, Triton's short tiles are faster")


class CuteBackend(Backend):
    def activate(self, operands: Activate, options: Options) -> Plan[Activate]:
        with without_jax():
            from swiglu.kernels.cute.elementwise import plan_forward

        return plan_forward(operands, options)

    def activate_backward(self, operands: ActivateBackward, options: Options) -> Plan[ActivateBackward]:
        with without_jax():
            from swiglu.kernels.cute.elementwise import plan_backward

        return plan_backward(operands, options)

    def gate_up(self, operands: GateUp, options: Options) -> Plan[GateUp]:
        decoding = costs.gate_up_problem(operands).m <= tiles.DECODE_TOKENS
        if decoding and (options.only_if_faster or operands.x_scale is not None):
            return Refusal(f"up to {tiles.DECODE_TOKENS} tokens, Triton's decode kernel is faster")
        with without_jax():
            from swiglu.kernels.cute.gemm.gate_up import plan_gate_up

        return plan_gate_up(operands, options)

    def down_backward(self, operands: DownBackward, options: Options) -> Plan[DownBackward]:
        with without_jax():
            from swiglu.kernels.cute.gemm.down_backward import plan_down_backward

        return plan_down_backward(operands, options)

    def grouped_gate_up(self, operands: grouped.GroupedGateUp, options: Options) -> Plan[grouped.GroupedGateUp]:
        if options.only_if_faster and grouped_tiles.are_tiny(len(operands.y) / len(operands.w_gate)):
            return _TINY_GROUPS
        with without_jax():
            from swiglu.kernels.cute.gemm.grouped import plan_gate_up

        return plan_gate_up(operands, options)

    def grouped_linear(self, operands: grouped.GroupedLinear, options: Options) -> Plan[grouped.GroupedLinear]:
        if options.only_if_faster and grouped_tiles.are_tiny(len(operands.out) / len(operands.w)):
            return _TINY_GROUPS
        with without_jax():
            from swiglu.kernels.cute.gemm.grouped import plan_linear

        return plan_linear(operands, options)

    def grouped_down_backward(
        self, operands: grouped.GroupedDownBackward, options: Options
    ) -> Plan[grouped.GroupedDownBackward]:
        with without_jax():
            from swiglu.kernels.cute.gemm.grouped import plan_down_backward

        return plan_down_backward(operands, options)

    def grouped_wgrad(self, operands: grouped.GroupedWgrad) -> Plan[grouped.GroupedWgrad]:
        with without_jax():
            from swiglu.kernels.cute.gemm.grouped_wgrad import plan_wgrad

        return plan_wgrad(operands)
