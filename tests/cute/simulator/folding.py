"""Compiles a `CuteLauncher`'s host function and one of its launches into a single kernel, for `grid.py` to run.

Sizes stay dynamic, as they are in the real kernel. What only a host or the driver can do becomes a made-up instruction,
which ptxas sees as a comment:

- `parameter` fetches one of the host's parameters, and `grid` reports the launch's grid.
- `tma` is a TMA load with its descriptor spelled out. Prefetches of descriptors are dropped.
"""

import contextlib
import functools
import re
import warnings
from unittest import mock

from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cutlass_dsl.cutlass import KernelLauncher

from swiglu.course.cute import compiler
from swiglu.course.ptx import kernel
from swiglu.kernels.cute import launch
from swiglu.kernels.cute.gemm import tma


@functools.cache
def programs(variant):
    """Each launch's instructions and settings."""
    first, configs = _fold(variant, 0)
    return [(_fold(variant, i)[0] if i else first, config) for i, config in enumerate(configs)]


def _fold(variant, which):
    configs, count = [], len(variant.numbers)

    def instead(self, **config):
        self._launched = True
        if len(configs) == which:
            _emit("grid", list(map(Int32, config["grid"])))
            self.funcBody(*self.func_args, **self.func_kwargs)
        configs.append(config)

    def parameter(i):
        return cute.arch.inline_ptx(f"// parameter {{$w0}}, {i};", write_only_types=[Int64])

    def enter():
        values = list(map(parameter, range(count + len(variant.operands))))
        with mock.patch.object(KernelLauncher, "launch", instead), _made_up_tma():
            launch.enter(variant, None, values[:count], values[count:])

    @cute.kernel
    def whole():
        enter()

    @cute.jit
    def outer(size):
        """The compiler would fold any size that it knew into the kernel."""
        whole().launch(grid=[size] * 3, block=[size, 1, 1])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dynamic variable in block size")
        return _parse(compiler.build(outer, [Int32(1)], {}, "H100").__ptx__), configs


def _parse(ptx):
    """The loop round an mbarrier's `try_wait` becomes one instruction, `wait`, and a warp's barrier gets a name too."""
    ptx = re.sub(r"LAB_WAIT:\s*mbarrier\.try_wait\.parity\S* P1,([^;]*;)[^}]*DONE:", r"wait \1", ptx)
    ptx = ptx.replace("bar.warp.sync", "syncwarp")
    return kernel._parse_body(re.sub(r"\{ (?=\.reg)|// (?=grid |parameter |tma )", "", ptx))


def _emit(name, *vectors):
    registers = (f"{{$r{i}}}" for i in range(sum(map(len, vectors))))
    operands = ", ".join("{" + ", ".join(next(registers) for _ in vector) + "}" for vector in vectors)
    cute.arch.inline_ptx(f"// {name} {operands};", read_only_args=[each for vector in vectors for each in vector])


@contextlib.contextmanager
def _made_up_tma():
    with (
        mock.patch.multiple(cpasync, make_tiled_tma_atom=_describe, prefetch_descriptor=lambda atom: None),
        mock.patch.object(tma, "load", _load),
    ):
        yield


def _describe(operation, matrix, layout, box):
    """A tensor of the box's shape stands for the descriptor."""
    assert str(layout.inner) == {64: "S<2,4,3>", 128: "S<3,4,3>"}[box[1] * matrix.element_type.width // 8]
    return cute.make_tensor(matrix.iterator, cute.make_layout(box)), matrix


def _load(copy, corner, box, barrier, evict_first=False):
    """The corner, sizes and strides are those of a stack of matrices of bytes: its rows, bytes and experts."""
    described, matrix = copy
    assert described.shape == tuple(map(cute.size, box.shape)) and matrix.stride[1] == 1
    size = matrix.element_type.width // 8

    def three(values, scales, last):
        return [Int64(value) * scale for value, scale in zip((*values, last), scales, strict=False)]

    shared = [
        Int32(box.iterator.toint()),
        Int32(barrier.toint()),
        Int32(described.shape[0]),
        Int32(described.shape[1] * size),
    ]
    where = three(map(Int32, corner), (1, size, 1), 0), three(matrix.shape, (1, size, 1), 1)
    _emit("tma", shared, [matrix.iterator.toint()], *where, three(matrix.stride, (size, 1, size), 0))
