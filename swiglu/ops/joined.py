"""What ops share when their autograd nodes are joined into one, which costs the host less."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from swiglu.kernels import plans
from swiglu.ops.composed import Composed
from swiglu.ops.operator import ByName, Op, S, T
from swiglu.torch_internals import current_checkpoint, is_watched


class Joined(Op[T, S, list[Tensor]]):
    """Its outputs are the result, then h, and then whatever else backward needs."""

    op: ClassVar[type[Op]]  # This is the op whose nodes it joins.

    @classmethod
    def plan(cls, t: T, o: S) -> Self | None:
        """A compiler or a checkpoint gets separate nodes, so that its replay can stop short of the down GEMM."""
        return None if is_dynamo_compiling() or is_watched() or current_checkpoint() else plans.find(cls, t, o)

    @classmethod
    def check(cls, t: T, o: S) -> None:
        cls.op.check(t, o)

    @staticmethod
    def constant_outputs(t: T, o: S, outputs: Sequence[Tensor], wanted: T) -> Sequence[Tensor]:
        return outputs[2:]  # Backward reads h, whose history makes a second-order gradient raise.


class JoinedSteps(Joined[T, S], Composed[T, S, list[Tensor]]):
    """One whose plan follows from its `steps`."""

    saved_by_down: ClassVar[Sequence[str]]  # These are fields of the last node's operands.

    @classmethod
    def keep_for_down(cls, operands: Any) -> ByName:
        """What the last node would save. An earlier node saves other tensors under some of the same names."""
        return {f"down.{field}": getattr(operands, field) for field in cls.saved_by_down}

    @classmethod
    def take_for_down(cls, kept: ByName) -> dict[str, Any]:
        """Removes those from `kept`, so that they are freed when a node of their own would free them."""
        return {field: kept.pop(f"down.{field}") for field in cls.saved_by_down}
