"""The `cute` backend. Importing CuTe DSL takes seconds, so each kernel's file is imported when it is first needed."""

from typing import Any

from swiglu.kernels import costs, grouped
from swiglu.kernels.cute.cute_internals import without_jax
from swiglu.kernels.cute.gemm import grouped_tiles, tiles
from swiglu.kernels.interface import (
    SORTING_IS_FASTER,
    Activate,
    ActivateBackward,
    Backend,
    DownBackward,
    GateUp,
    Linear,
    Options,
    Plan,
    Refusal,
)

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
        if operands.is_weight_only:
            return _weight_only().plan_gate_up(operands, options)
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

    def linear(self, operands: Linear) -> Plan[Linear]:
        return _weight_only().plan_linear(operands)

    def grouped_gate_up(self, operands: grouped.GroupedGateUp, options: Options) -> Plan[grouped.GroupedGateUp]:
        if operands.w_gate_scale is not None:
            return _weight_only().plan_grouped_gate_up(operands, options)
        if options.only_if_faster and grouped_tiles.are_tiny(len(operands.y) / len(operands.w_gate)):
            return _TINY_GROUPS
        with without_jax():
            from swiglu.kernels.cute.gemm.grouped import plan_gate_up

        return plan_gate_up(operands, options)

    def grouped_linear(self, operands: grouped.GroupedLinear, options: Options) -> Plan[grouped.GroupedLinear]:
        if operands.w_scale is not None:
            return _weight_only().plan_grouped_linear(operands, options)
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

    def decode_experts(self, operands: grouped.DecodeExperts, options: Options) -> Plan[grouped.DecodeExperts]:
        if operands.w_gate_scale is None:
            return Refusal("its kernels for a few tokens take only quantised weights")
        if grouped.sorting_is_faster(operands):
            return SORTING_IS_FASTER
        return _weight_only().plan_decode(operands, options)


def _weight_only() -> Any:
    with without_jax():
        from swiglu.kernels.cute.weight_only import planners

    return planners
