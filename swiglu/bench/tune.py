"""`python -m swiglu.bench.tune`: time every tile of every GEMM, and fit the costs by which one is chosen.

It writes sweep.json, the measurements, and costs.json, which `swiglu/kernels/costs.py` reads. To add a GEMM, give it a
function like `gate_up` below and a place in `GEMMS`.
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tqdm import tqdm

from swiglu.activation import Activation
from swiglu.bench import envelope, peers, schema, timing
from swiglu.bench.fingerprint import KERNELS
from swiglu.bench.record import SHIPPED as RECORDS
from swiglu.formats import E4M3, quantize_weight
from swiglu.kernels import backends, costs
from swiglu.kernels.costs import ONE_GEMM, TWO_GEMMS, Candidate, Cost, Fit, Problem
from swiglu.kernels.cute.gemm import tiles as cute_tiles
from swiglu.kernels.interface import DownBackward, GateUp, Quantization
from swiglu.kernels.launcher import is_hopper
from swiglu.kernels.triton.gemm import tiles as triton_tiles
from swiglu.operands import unpacked
from swiglu.ops.down import plan_down_backward
from swiglu.ops.elementwise import Options
from swiglu.ops.gate_up_gemm import plan_gate_up

SHIPPED = RECORDS / "tiles" / "sweep.json"

# The benchmark's untuned widths must stay out of this list. Most token counts are where waves and edges decide.
WIDTHS = (
    (896, 4864),
    (1024, 3072),
    (1536, 8960),
    (2048, 8192),
    (3584, 18944),
    (4096, 14336),
    (5120, 13824),
    (8192, 8192),
)
TOKENS = 72, 128, 200, 256, 333, 384, 512, 600, 777, 1024, 1500, 2048, 4096
SHAPES = [(tokens, *widths) for widths, tokens in itertools.product(WIDTHS, TOKENS)]

Planner = Callable[[Candidate, str | None], Callable[[], object]]  # It gives the call of a candidate on a backend.


def _random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def gate_up(tokens: int, hidden: int, width: int, device: str, fp8: str | None = None) -> tuple[Problem, Planner]:
    """`fp8` says which scales there are: "per_row" or "per_tensor"."""
    x, w, y = _random(device, tokens, hidden), _random(device, 2 * width, hidden), _random(device, tokens, width)
    packed = GateUp(x, w / hidden**0.5, None, None, None, y)
    if fp8:
        (x, x_scale), (w, w_scale), one = quantize_weight(x), quantize_weight(packed.w_gate), y.new_ones(()).float()
        packed = GateUp(x, w, None, None, None, y.to(E4M3), x_scale=x_scale, w_gate_scale=w_scale)
        packed = packed._replace(y_scale=one / 20, actual_scale=one)
    if fp8 == "per_tensor":
        packed = packed._replace(x_scale=x_scale.max(), w_scale=w_scale.max(), w_gate_scale=None)

    def planner(candidate: Candidate, backend: str | None) -> Callable[[], object]:
        separate = candidate == TWO_GEMMS
        operands = unpacked(packed, "gate_up") if separate else packed
        options = Options(Activation(), None if separate else "gate_up", backend)
        return partial(plan_gate_up(operands, options, Quantization(E4M3) if fp8 else None), operands)

    return costs.gate_up_problem(packed), planner


def down_backward(tokens: int, hidden: int, width: int, device: str) -> tuple[Problem, Planner]:
    d_out, w_down = _random(device, tokens, hidden), _random(device, hidden, width) / hidden**0.5
    gate, up, d_gate, d_up, y = (_random(device, tokens, width) for _ in range(5))
    operands = DownBackward(d_out, w_down, gate, up, d_gate, d_up, y)

    def planner(candidate: Candidate, backend: str | None) -> Callable[[], object]:
        return partial(plan_down_backward(operands, Options(Activation(), None, backend)), operands)

    return costs.down_backward_problem(operands), planner


class Gemm(NamedTuple):
    make: Callable[[int, int, int, str], tuple[Problem, Planner]]
    candidates: dict[str | None, Sequence[Candidate]]  # By the backend that has to be named to get them.

    def by_name(self) -> dict[str, Candidate]:
        return {candidate.name: candidate for group in self.candidates.values() for candidate in group}


_FP8_TILES: dict[str | None, Sequence[Candidate]] = {"cute": cute_tiles.GATE_UP_FP8, "triton": triton_tiles.GATE_UP_FP8}
GEMMS = {
    "gate_up": Gemm(gate_up, {"cute": cute_tiles.GATE_UP, "triton": triton_tiles.GATE_UP, None: (ONE_GEMM, TWO_GEMMS)}),
    "gate_up_fp8": Gemm(partial(gate_up, fp8="per_row"), _FP8_TILES | {None: (ONE_GEMM, TWO_GEMMS)}),
    "gate_up_fp8_per_tensor": Gemm(partial(gate_up, fp8="per_tensor"), _FP8_TILES | {None: (ONE_GEMM,)}),
    "down_backward": Gemm(
        down_backward, {"cute": cute_tiles.DOWN_BACKWARD, "triton": triton_tiles.DOWN_BACKWARD, None: (ONE_GEMM,)}
    ),
}


@dataclass
class Measurement:
    gemm: str
    m: int
    n: int
    k_bytes: int
    sm_count: int
    times: dict[str, float]  # Each candidate's median, in microseconds.

    @property
    def problem(self) -> Problem:
        return Problem(self.gemm, self.m, self.n, self.k_bytes, self.sm_count)


@dataclass
class Sweep:
    bytes_per_us: float  # The bandwidth of a large copy.
    measurements: list[Measurement]

    @classmethod
    def load(cls, path: Path) -> "Sweep":
        return envelope.read(path, lambda origin, body: schema.decode(cls, body))


def calls(gemm: Gemm, shape: tuple[int, int, int], device: str) -> tuple[Problem, dict[str, Callable[[], object]]]:
    """A call of each candidate that can run here."""
    (problem, planner), found = gemm.make(*shape, device), {}
    for backend, candidates in gemm.candidates.items():
        if backend is None or not backends.BACKENDS[backend].refusal(torch.device(device), torch.bfloat16):
            for candidate in candidates:
                with costs.forced(candidate):
                    found[candidate.name] = planner(candidate, backend)
    return problem, found


def measure(names: Sequence[str], shapes: Sequence[tuple[int, int, int]], device: str = "cuda") -> Sweep:
    copy = timing.device_times({"copy": peers.copy(2**30, device)})["copy"].median
    sweep = Sweep(round(2**30 / copy), [])
    for name, shape in tqdm(list(itertools.product(names, shapes)), "sweeping", leave=False, disable=None):
        problem, contenders = calls(GEMMS[name], shape, device)
        times = timing.device_times(contenders, seconds=0.003, rounds=6)
        sweep.measurements.append(Measurement(*problem, {name: round(t.median, 2) for name, t in times.items()}))
    return sweep


def fit(sweep: Sweep) -> costs.Table:
    table = costs.Table(sweep.bytes_per_us, {})
    for gemm in dict.fromkeys(row.gemm for row in sweep.measurements):
        table.fits[gemm] = {}
        for name, candidate in GEMMS[gemm].by_name().items():
            if rows := [row for row in sweep.measurements if row.gemm == gemm and name in row.times]:
                cost = _fit_cost(candidate, rows, sweep.bytes_per_us)
                fitted = table.fits[gemm][name] = Fit(cost, {})
                for row in rows:
                    modelled = costs.predict(cost, costs.work(candidate, row.problem), sweep.bytes_per_us)
                    fitted.errors.setdefault(row.problem.widths, {})[row.m] = round(row.times[name] / modelled, 3)
    return table


def _fit_cost(candidate: Candidate, rows: Sequence[Measurement], bytes_per_us: float) -> Cost:
    """Minimises the error in the logarithm of the time, robustly, since cuBLAS has the odd very slow shape."""
    work = costs.Work(*torch.tensor([costs.work(candidate, row.problem) for row in rows], dtype=torch.float64).T)
    measured = torch.tensor([row.times[candidate.name] for row in rows], dtype=torch.float64)
    roots = torch.tensor([0.6, 1.0, 0.3, 2.5], dtype=torch.float64, requires_grad=True)  # A square is never negative.
    optimiser = torch.optim.LBFGS([roots], max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe")

    def loss() -> Any:
        optimiser.zero_grad()
        predicted: Any = costs.predict(Cost(*roots.square()), work, bytes_per_us)
        error = F.smooth_l1_loss(predicted.log(), measured.log(), beta=0.05, reduction="sum")
        error.backward()
        return error

    optimiser.step(loss)
    return Cost(*(round(cost, 4) for cost in roots.square().tolist()))


def uncorrected(table: costs.Table) -> costs.Table:
    """The model alone, which is all that a width outside the sweep gets."""
    fits = {gemm: {name: Fit(fit.cost, {}) for name, fit in each.items()} for gemm, each in table.fits.items()}
    return table._replace(fits=fits)


def save(table: costs.Table, path: Path) -> None:
    fits = {
        gemm: {name: {"cost": fit.cost._asdict(), "errors": fit.errors} for name, fit in each.items()}
        for gemm, each in table.fits.items()
    }
    path.write_text(json.dumps({"bytes_per_us": table.bytes_per_us, "fits": fits}) + "\n")


def regrets(sweep: Sweep, table: costs.Table, gemm: str, backend: str) -> Iterator[tuple[float, float]]:
    """For each shape, the time of what this backend would choose over the best one's, and over cuBLAS's."""
    candidates = [*GEMMS[gemm].candidates[backend], ONE_GEMM]
    for row in sweep.measurements:
        if row.gemm == gemm and all(candidate.name in row.times for candidate in candidates):
            chosen = row.times[table.choose(candidates, row.problem).name]
            yield chosen / min(row.times[candidate.name] for candidate in candidates), chosen / row.times[ONE_GEMM.name]


def summary(sweep: Sweep, table: costs.Table) -> str:
    lines = ["| GEMM | Backend | Shapes | Over the best, mean | at worst | Over cuBLAS, mean | at worst |"]
    lines.append("|---|---|--:|--:|--:|--:|--:|")
    for gemm, backend in itertools.product(table.fits, ("cute", "triton")):
        if found := list(regrets(sweep, table, gemm, backend)):
            ratios = [f(each) for each in zip(*found, strict=True) for f in (statistics.geometric_mean, max)]
            lines.append(f"| {gemm} | {backend} | {len(found)} | {' | '.join(f'{ratio:.3f}' for ratio in ratios)} |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m swiglu.bench.tune", description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR", help="where to write. A sweep.json that is there is refitted")
    parser.add_argument("--gemm", choices=GEMMS, action="append", help="may be repeated (default: all)")
    args = parser.parse_args(argv)
    sweep_path, costs_path = args.out / "sweep.json", args.out / "costs.json"
    if not sweep_path.exists():
        if not (torch.cuda.is_available() and is_hopper(torch.device("cuda"))):
            raise SystemExit("Sweeping needs a Hopper GPU: no other has a choice of tiles.")
        sweep = measure(args.gemm or list(GEMMS), SHAPES)
        envelope.write(sweep_path, envelope.Origin.here(KERNELS.fingerprint()), asdict(sweep))
    try:
        sweep = Sweep.load(sweep_path)
    except envelope.RecordError as error:
        raise SystemExit(str(error)) from error
    table = fit(sweep)
    # A GEMM that was not swept keeps the costs that it has now.
    save(table._replace(fits=costs.table().fits | table.fits), costs_path)
    print(f"The choices of the model alone:\n\n{summary(sweep, uncorrected(table))}\n")
    print(f"To use these costs, set SWIGLU_COSTS={costs_path}")


if __name__ == "__main__":
    main()
