"""The sweep of every feature, on tiny CPU tensors."""

from dataclasses import replace

import pytest

from swiglu.bench import peers, routed
from swiglu.bench.record import AGAIN, FP8, MXFP4, OURS, Case
from swiglu.bench.suites import sweep

pytestmark = pytest.mark.usefixtures("pretend_gpu")
pytest.importorskip("peft")

DENSE = Case(9, 64, 32)
EXPERTS = replace(DENSE, layout=routed.PLAIN, experts=4, top_k=2)


@pytest.mark.parametrize("case", [DENSE, EXPERTS], ids=str)
def test_every_feature_passes_its_check_and_is_timed(case, monkeypatch):
    compiled = []
    monkeypatch.setattr(sweep, "BATCH", case.tokens)
    monkeypatch.setattr(peers, "compiled", lambda function, fullgraph: compiled.append(function) or function)
    (rows,) = sweep.SUITE.measure([case], (), "cpu")

    formats = {sweep.INFERENCE: {FP8, MXFP4}, sweep.STEP: set(), sweep.CHECKPOINTED: set(), sweep.LORA: {MXFP4}}
    wanted = [(op + mode, {}, names) for op, names in formats.items() for mode in ("", ", compiled")]
    wanted = wanted[:-1] if case.experts else wanted
    assert [(row.op, row.problems, row.times.keys() - {OURS, AGAIN, sweep.STOCK}) for row in rows] == wanted
    assert len(compiled) == sum(2 + len(names) for op, _, names in wanted if "compiled" in op)


def test_decoding_has_no_training_rows():
    trials = sweep.trials(replace(DENSE, tokens=sweep.DECODING), "cpu")
    assert [trial.op for trial in trials] == ["inference", "inference, compiled"]
