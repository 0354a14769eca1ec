"""Writes the stored files of the release that is imported as `swiglu`, on the CPU.

    cd tests && PYTHONPATH=/path/to/that/release python -m stored.write stored/0.2.0

0.2.0's were written by commit c62cc94 with torch 2.14. A release's files are never written again.
"""

import sys
from pathlib import Path

import torch

from swiglu import flex

from .cases import MODULES, Exported, output, tokens


def write(folder):
    folder.mkdir()
    expected = {}
    for name, make in MODULES.items():
        torch.manual_seed(0)
        module = make()
        if isinstance(module, flex.DelayedScale):
            for scale in (0.25, 0.5, 0.125):
                module.update(torch.tensor(scale))
        else:
            output(module)  # This gives a delayed scale its history.
        torch.save(module, folder / f"{name}.module.pt")
        torch.save(module.state_dict(), folder / f"{name}.state.pt")
        expected[name] = output(module)
    stale = torch.load(folder / "patched_phi_fp8.module.pt", weights_only=False)
    stale.down_proj.weight.data.neg_()  # 0.2.0's FP8 copy does not follow this.
    torch.save(stale, folder / "stale.module.pt")
    tensor = flex.quantize(tokens(2), per_row=True)
    result = flex.swiglu(tokens(2), layout="gate_up", checksum=True)
    torch.save({"tensor": tensor, "result": result}, folder / "flex_tuples.pt")
    expected |= {"tensor": tensor.dequantize(), "result": result.output.dequantize()}
    expected |= {"actual_scale": result.actual_scale, "checksum": result.checksum}
    torch.save(expected, folder / "expected.pt")
    write_program(folder)


def write_program(folder):
    torch.manual_seed(0)
    program = torch.export.export(Exported(), (torch.ones(3, 16),), strict=True)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names the paths of the machine that wrote it.
    torch.export.save(program, folder / "exported.pt2")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
