"""Corrections that make Triton's interpreter compute what a GPU computes.

The interpreter runs kernels with NumPy, which has no bfloat16 or FP8. It keeps their bits in unsigned integers and
then, in places, does arithmetic on those integers or rounds them wrongly, with no error. `correct()` replaces the
faulty steps, which are private to Triton; tests/test_interpreter.py holds the right value for each.
"""

import dataclasses
import functools

import numpy as np
import triton
import triton.language as tl
from torch.torch_version import TorchVersion

OLDEST_TRITON = "3.5"

if TorchVersion(triton.__version__) < OLDEST_TRITON:
    raise ImportError(
        f"swiglu needs Triton {OLDEST_TRITON} or newer, and this is {triton.__version__}. Each release of torch asks "
        f"for one release of Triton, so upgrade them together: pip install --upgrade torch 'triton>={OLDEST_TRITON}'"
    )


@functools.cache
def correct() -> None:
    """Mend the interpreter for the rest of this process. Further calls do nothing."""
    # These imports wait until the version is known to be right, because an older Triton lacks what they name.
    from triton.runtime import interpreter as stock
    from triton.runtime.interpreter import InterpreterBuilder

    from swiglu.kernels.triton.interpreter import launches, libdevice, operations
    from swiglu.kernels.triton.interpreter.formats import encode

    for owner, name, replacement in operations.CORRECTIONS + launches.CORRECTIONS:
        original = getattr(owner, name)
        bind = functools.partialmethod if isinstance(owner, type) else functools.partial
        setattr(owner, name, bind(replacement, original))
    InterpreterBuilder.get_bf16 = lambda self, value: encode(np.array([value]), tl.bfloat16)
    # Unless asked to propagate NaN, a GPU's minimum and maximum return the other operand.
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_extern_elementwise = libdevice.evaluate
    stock.ASTTransformer.visit_For = launches.rewrite_loop
    stock._typed_range = launches.typed_range  # A rewritten kernel sees the interpreter's globals.
    # This option repeats all integer arithmetic in 64 bits, for an assertion that the interpreter never makes.
    builder = stock.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
