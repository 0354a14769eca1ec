"""From a call's addresses and numbers to the operands of `kernel.py`. One call may launch it twice."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint8, cute

from swiglu.kernels.cute import decoding, vectors
from swiglu.kernels.cute.decoding import UNIT_BYTES
from swiglu.kernels.cute.gemm import matrices
from swiglu.kernels.cute.launch import Argument, Arguments, Numbers
from swiglu.kernels.cute.weight_only import kernel
from swiglu.kernels.cute.weight_only.block import Gemm
from swiglu.kernels.cute.weight_only.epilogue import LANES


class Names(NamedTuple):
    """The operands of one launch. The numbers that are its own start with the name of its first weight."""

    x: str
    weights: tuple[str, ...]
    biases: tuple[str, ...]
    factors: tuple[str, ...]
    out: str


GATE_UP = Names("x", ("w_gate", "w_up"), ("b_gate", "b_up"), ("factor_gate", "factor_up"), "y")
LINEAR = Names("x", ("w",), ("b",), ("factor",), "out")
DOWN = Names("y", ("w_down",), ("b_down",), ("factor",), "out")


class Config(NamedTuple):
    """What is compiled into one launch."""

    names: Names
    gemm: Gemm
    paired: bool  # The pre-activations are wanted, and interleaved.


def host(stream: Any, arguments: Arguments, numbers: Numbers, configs: tuple[Config, ...]) -> None:
    for config in configs:
        tasks = numbers[f"{config.names.weights[0]} tasks"]
        kernel.launch(stream, config.gemm, _operands(arguments, numbers, *config), tasks)


def _operands(arguments: Arguments, numbers: Numbers, names: Names, gemm: Gemm, paired: bool) -> kernel.Operands:
    first, experts = names.weights[0], () if gemm.scheduler == "dense" else (numbers["experts"],)

    def own(name: str) -> Int64:
        return numbers[f"{first} {name}"]

    def codes(name: str) -> cute.Tensor:
        argument, shape = Argument(Uint8, arguments[name].address), (own("rows"), own("units") * UNIT_BYTES)
        if experts:
            return matrices.stack(argument, (*shape, *experts), own("codes row bytes"), own("codes expert bytes"))
        return matrices.matrix(argument, shape, own("codes row bytes"))

    def scales(name: str) -> cute.Tensor:
        return decoding.bytes_of(arguments[f"{name}_scale"], numbers, first, "scales", gemm.format.scale_step)

    def by_weight_row(name: str, kind: str, *more: int) -> cute.Tensor | None:
        """A bias, or with a rank a factor. Its last mode is the expert, if there are experts."""
        shape = own("n"), *more, *experts
        strides = tuple(own(f"{kind} stride {i}") for i in range(len(shape)))
        return matrices.vector(arguments.get(name), *((shape, strides) if len(shape) > 1 else (*shape, *strides)))

    def by_token(name: str, width: Int64, stride: Int64, lanes: Any = LANES) -> cute.Tensor | None:
        sizes = Int32(width) // LANES, Int32(own("out rows"))
        return vectors.view(*arguments[name], lanes, sizes, (cute.size(lanes), stride)) if name in arguments else None

    if paired:
        h = [by_token("h_gate", own("n"), own("h stride"), (2, LANES)), None]
    else:
        h = [by_token(name, own("n"), own("h stride")) for name in ("h_gate", "h_up")]
    return kernel.Operands(
        x=matrices.matrix(arguments[names.x], (own("x rows"), own("k")), own("x stride")),
        codes=tuple(map(codes, names.weights)),
        scales=tuple(map(scales, names.weights)),
        biases=tuple(by_weight_row(name, "b") for name in names.biases),
        u=by_token("u", Int64(gemm.rank), Int64(gemm.rank)),
        factors=tuple(by_weight_row(name, "factor", gemm.rank) for name in names.factors),
        outputs=(by_token(names.out, own("n"), own("out stride")), *h, by_token("addend", own("n"), own("n"))),
        routing=_routing(arguments, numbers, gemm.scheduler),
    )


def _routing(arguments: Arguments, numbers: Numbers, scheduler: str) -> tuple[Any, ...]:
    """The scheduler's arguments."""
    if scheduler == "dense":
        return (numbers["rows"],)
    if scheduler == "grouped":
        return matrices.sorted_tiles(arguments, numbers)
    slots = matrices.vector(arguments["index"], numbers["rows"]), numbers["experts"], numbers["choices"]
    return slots if scheduler == "by_slot" else (*slots, matrices.vector(arguments["weights"], numbers["rows"]))
