"""Targets, tables and the performance page."""

from pathlib import Path

import pytest

from swiglu.bench import headlines, page, report, routed
from swiglu.bench.envelope import Origin
from swiglu.bench.record import AGAIN, FROZEN, LIMIT, OURS, SHIPPED, Case, Record, Row
from swiglu.bench.suites import SUITES, load
from swiglu.bench.targets import Target
from swiglu.bench.timing import Memory, Quantiles

DOCS = Path(__file__).parents[2] / "docs"


def row(ours, again=None, tokens=8, **others):
    times = {OURS: ours, AGAIN: again or ours} | others
    return Row("forward", Case(tokens, 0, 16), times={name: Quantiles(us, us, us, 1) for name, us in times.items()})


@pytest.mark.parametrize(
    ("ours", "peer", "met"), [(102, 100, True), (102.1, 100, False), (5.5, 5, True), (5.6, 5, False)]
)
def test_a_target_allows_its_factor_or_its_slack_over_the_best_peer(ours, peer, met):
    (comparison,) = Target("", ("slow", "fast"), 1.02, 0.5).compare([row(ours, slow=1000, fast=peer)])
    assert (comparison.met, comparison.peer) == (met, "fast")


def test_a_factor_below_one_is_not_waived():
    assert [c.met for c in Target("", ("a",), 1 / 3).compare([row(9, a=30), row(11, a=30)])] == [False, True]


@pytest.mark.parametrize(("fastest", "verdict"), [(25, "| met: 1.41× over 2 cases"), (40, "**missed**: 1.12× over 2")])
def test_a_target_on_average_holds_the_geometric_mean_and_no_single_row(fastest, verdict):
    rows = [row(fastest, quack=100), row(200, quack=100)]
    assert verdict in report.targets([Record("gate_up", Origin("GPU", {}), rows)])


def test_our_own_failure_misses_a_target_and_an_absent_peer_leaves_it_unmeasured():
    failed = Row("forward", Case(8, 0, 16), times={"eager": Quantiles(1, 1, 1, 1)}, problems={OURS: "wrong"})
    text = report.text(Record("elementwise", Origin("GPU", {}), [row(1, eager=2), failed]))
    assert "**missed** in 1 of 2 | failed at forward, 8 × 16" in text
    assert "Not timed: swiglu at forward, 8 × 16, bfloat16, separate: `wrong`" in text
    assert "not measured" in text


def test_every_contender_has_a_line_in_every_table():
    rows = [row(1, tokens=tokens, eager=tokens + 10) for tokens in range(1, 8)]
    _, *tables = report.measurements(Record("elementwise", Origin("GPU", {}), rows))
    eager = [line.strip("| ").split("|") for table in tables for line in table.splitlines() if "eager" in line]
    assert [[int(cell) for cell in cells[1:]] for cells in eager] == [[11, 12, 13, 14, 15], [16, 17]]


def test_ties_and_losses_are_told_apart_and_ceilings_are_not_peers():
    rows = [row(50, eager=100, copy=10), row(101, eager=100), row(105, 99, eager=100), row(150, tokens=7, eager=100)]
    text = report.standing(Record("elementwise", Origin("GPU", {}), rows))
    assert "1 won, 2 tied, 1 lost" in text
    assert "1.50× eager's time at forward, 7 × 16" in text


def experts_row(op, tokens, times):
    (case,) = routed.cases([routed.QWEN3], tokens)
    return Row(op, case, times={name: Quantiles(us, us, us, 1) for name, us in times.items()})


def brief_cells(suite, row):
    last = report.brief(Record(suite, Origin("GPU", {}), [row])).splitlines()[-1]
    return [cell.strip() for cell in last.strip("|").split("|")]


@pytest.mark.parametrize(
    ("op", "tokens", "times", "allowed", "result"),
    [
        ("in a graph", 1, {OURS: 32, LIMIT: 25, "triton_kernels": 50}, "32", "met"),
        ("in a graph", 1, {OURS: 33, LIMIT: 25, "triton_kernels": 50}, "32", "missed: time"),
        ("in a graph", 8, {OURS: 150, LIMIT: 135, "triton_kernels": 162}, "156", "met"),
        ("in a graph", 8, {OURS: 150, LIMIT: 135, "triton_kernels": 149}, "149", "missed: time"),
        ("in a graph", 8192, {OURS: 1100, LIMIT: 400, "triton_kernels": 1196}, "1087", "missed: time"),
        ("without a graph", 1, {OURS: 52, "batched_mm": 150, "swiglu in a graph": 30}, "50", "missed: time"),
        ("without a graph", 1, {OURS: 70, "batched_mm": 150, "swiglu in a graph": 70}, "71.4", "met"),
    ],
)
def test_the_brief_table_gives_the_tightest_target_of_each_row(op, tokens, times, allowed, result):
    cells = brief_cells("experts", experts_row(op, tokens, times))
    assert cells[1] in ("triton_kernels", "batched_mm") and cells[-2:] == [allowed, result]


def test_the_brief_table_names_a_missed_target_of_memory():
    step = experts_row("step", 8192, {OURS: 3000, "SonicMoE": 5200})
    step.memory = {OURS: Memory(0, 500 << 20, 0), "SonicMoE": Memory(0, 449 << 20, 0)}
    assert brief_cells("experts_step", step)[-2:] == ["4000", "missed: working 500 > 449 MiB"]


def test_the_headlines_come_from_whichever_records_exist(tmp_path):
    timed = experts_row("step", 8192, {OURS: 3000, "grouped_mm": 9000, "SonicMoE": 5200})
    failed = experts_row("step", 2048, {"grouped_mm": 4000})
    Record("experts_step", Origin("GPU", {}), [timed, failed]).save(tmp_path / "experts_step.json")
    _, _, line = headlines.markdown(tmp_path).splitlines()
    assert line.replace(" ", "").endswith("|3000|3.00×|1.73×|`SonicMoE`|")


def test_a_lora_step_is_held_to_the_frozen_floor_which_is_no_peer():
    times = {OURS: 4600, FROZEN: 4000, "PEFT": 6800, "torch.compile": 5300}
    step = Row("step", SUITES["lora_mlp"].cases[0], times={n: Quantiles(us, us, us, 1) for n, us in times.items()})
    assert brief_cells("lora_mlp", step)[1:] == ["torch.compile", "5300", "4600", "", "4000", "4400", "missed: time"]


def test_in_mxfp4_the_default_is_triton_kernels_and_our_other_formats_are_no_peers(tmp_path):
    times = {OURS: 25, "swiglu fp8": 20, "triton_kernels": 60, "Humming": 40}
    token = Row("in a graph", routed.GPT_OSS, times={name: Quantiles(us, us, us, 1) for name, us in times.items()})
    Record("mxfp4_experts", Origin("GPU", {}), [token]).save(tmp_path / "mxfp4_experts.json")
    assert headlines.markdown(tmp_path).replace(" ", "").endswith("|25|2.40×|1.60×|`Humming`|")


def test_the_brief_table_names_another_format_that_misses_its_target():
    generate = experts_row("generate", 1, {OURS: 90, "swiglu fp8": 110, "swiglu mxfp4": 95, "stock": 100})
    assert brief_cells("experts_model", generate)[3:] == ["90", "110", "95", "", "100", "missed: swiglu fp8"]


def test_the_page_is_written_with_its_charts(tmp_path):
    step = row(10, eager=20)
    step.memory = dict.fromkeys((OURS, "eager"), Memory(448 << 20, 2, 3))
    Record("mlp", Origin("Some GPU", {}), [step]).save(tmp_path / "mlp.json")
    Record("elementwise", Origin("Some GPU", {}), [row(10, eager=20)]).save(tmp_path / "elementwise.json")
    page.write(page.load(tmp_path), tmp_path)
    text = (tmp_path / "performance.md").read_text(encoding="utf-8")
    assert "448 |" in text
    for name in ("mlp", "elementwise"):
        assert f"(charts/{name}.png)" in text
        assert 0 < (tmp_path / "charts" / f"{name}.png").stat().st_size < 60_000


def test_the_committed_page_matches_the_shipped_records():
    records = page.load(SHIPPED)
    assert (DOCS / "performance.md").read_text(encoding="utf-8") == page.markdown(records), "regenerate the page"
    assert all((DOCS / "charts" / f"{r.suite}.png").exists() for r in records if SUITES[r.suite].chart)


@pytest.mark.parametrize("name", SUITES)
def test_every_suite_ships_a_record_of_all_its_cases(name):
    record = load(SHIPPED / f"{name}.json")
    assert (record.suite, {row.case for row in record.rows}) == (name, set(SUITES[name].cases))


@pytest.mark.parametrize(("fingerprint", "warning"), [(None, "has no fingerprint"), ("0" * 16, "**Stale:**")])
def test_a_record_of_other_kernels_carries_a_warning(fingerprint, warning):
    def texts(fingerprint):
        record = Record("call", Origin("GPU", {}, fingerprint), [row(1, eager=2)])
        return report.text(record), page.markdown([record])

    assert all(warning in text for text in texts(fingerprint))
    assert not any(warning in text for text in texts(SUITES["call"].kernels.fingerprint()))


@pytest.mark.parametrize("name", SUITES)
def test_no_shipped_record_is_stale(name):
    is_current = not report.staleness(load(SHIPPED / f"{name}.json"))
    assert is_current, f"on a GPU: python -m swiglu bench {name} --out swiglu/bench/records --overwrite"
