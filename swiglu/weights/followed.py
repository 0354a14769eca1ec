"""Following every read and write of a quantised weight, and of its views."""

import weakref
from typing import Any, Self

import torch
from torch import Tensor, nn

from swiglu.torch_internals import tensors
from swiglu.weights.exchange import exchange
from swiglu.weights.store import Store, copy_to, despite_interrupts

aten = torch.ops.aten


class Followed(Tensor):
    """What a quantised weight and its views share: operations on them act on `original`."""

    # `exchange` moves these with the tensor.
    OWN_ATTRIBUTES = ("original", "raw", "store", "plain", tensors.PARAMETER_FLAG)

    original: Tensor

    def write(self, values: Tensor) -> None:
        """Overwrites the original, and whatever follows it. It is safe to repeat."""
        raise NotImplementedError

    def viewed(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of a view operator."""
        raise NotImplementedError

    def read(self) -> Tensor:
        """The values, as a plain tensor on this one's device, which must not be written to."""
        return self.original.to(self.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode sends composite operators here whole, and `reshape` or `to` may give a view or a copy.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        written = _written(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags and written:
            raise RuntimeError(f"{op} would change a quantised weight's shape or storage in place: unpatch first")
        if op.is_view and isinstance(args[0], Followed):
            return args[0].viewed(op, *args[1:], **kwargs)
        if tensors.is_conversion(op) and hasattr(args[0], "original"):  # This saves a trip through the device.
            return op(args[0].original, **kwargs | {"device": kwargs.get("device") or args[0].device})
        if op is aten.copy_.default and written:
            _write_all([(args[0], torch.empty_like(args[0].original).copy_(original_of(args[1])))])
            return args[0]
        # The operator works on copies, so if it fails, nothing has changed.
        copies = {id(t): copy_to(t.original, t.device) for t in written}
        plain = tensors.map_leaves(Followed, lambda t: copies[id(t)] if id(t) in copies else t.read(), (args, kwargs))
        result = op(*plain[0], **plain[1])
        if written and op.namespace == "c10d":
            _wait_for_collective(result)
        _write_all([(t, copies[id(t)]) for t in written])
        owners = {id(copies[id(t)]): t for t in written}
        return tensors.map_leaves(Tensor, lambda t: owners.get(id(t), t), result)

    def tolist(self) -> Any:
        return self.original.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy, since a write to an array could not be followed."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("a write through DLPack would not reach the quantised weight: pass a clone()")


def original_of(tensor: Tensor) -> Tensor:
    """The original values of a quantised weight or of a view of one. Any other tensor is returned as it is."""
    return tensor.original if isinstance(tensor, Followed) else tensor


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Followed]:
    """The quantised weights and views among the arguments that `op` writes to."""
    given = tensors.named_arguments(op, args, kwargs)
    if op.namespace == "c10d":  # The collectives' schemas do not say what they write.
        targets = [] if op.name() == "c10d::send" else list(given.values())
    else:
        targets = [given.get(name) for name in tensors.written_names(op)]
    written = [t for t in tensors.leaves(targets) if isinstance(t, Followed)]
    if not all(hasattr(t, "original") for t in written):
        raise RuntimeError("a compiled or exported graph cannot write to a quantised weight: do that outside it")
    return written


def _write_all(writes: list[tuple[Followed, Tensor]]) -> None:
    def write() -> None:
        for target, values in writes:
            target.write(values)

    despite_interrupts(write)


def _wait_for_collective(result: Any) -> None:
    for work in tensors.leaves(result):
        if isinstance(work, torch.ScriptObject):
            work.wait()  # type: ignore[attr-defined]


class WeightView(Followed):
    """A view of a quantised weight's original: a state dict's entry, `w.data`, `w[0]` or `w.T`.

    It has real memory, `raw`, for code that goes round the dispatcher, as safetensors and `other.data = view` do. For a
    state dict's entry that is the original itself. Otherwise it is a copy on the weight's device.
    """

    raw: Tensor
    store: "weakref.ref[Store] | None"  # It is weak so that a state dict does not hold on to device memory.

    @classmethod
    def of(cls, original: Tensor, raw: Tensor, store: "weakref.ref[Store] | None") -> Self:
        view = tensors.subclass_over(cls, raw)
        view.original, view.raw, view.store = original, raw, store
        return view

    def write(self, values: Tensor) -> None:
        self.original.copy_(values)
        if self.raw.data_ptr() != self.original.data_ptr():
            self.raw.copy_(values)
        if store := self.store and self.store():
            store.refresh()

    def viewed(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        original, raw = op(self.original, *args, **kwargs), op(self.raw, *args, **kwargs)
        if isinstance(original, Tensor):
            return self.of(original, raw, self.store)
        return [self.of(*pair, self.store) for pair in zip(original, raw, strict=True)]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        exchange(self, values.detach())  # As for any view, this rebinds the view and leaves the weight alone.

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        # `nn.Parameter(view)` sets this. A model that is assigned this state dict gets ordinary parameters of its own.
        exchange(self, nn.Parameter(copy_to(self.original, self.device), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A saved state dict holds plain tensors, so it loads with `weights_only=True` and without this package.
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy_to(self.original, self.device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.read())
