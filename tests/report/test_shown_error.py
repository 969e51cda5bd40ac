"""The expected error in sweeps, figures and pages."""

import json
from functools import cache
from statistics import fmean

import pytest

import kvsim
from kvsim.experiments import running
from kvsim.experiments.display import METRICS, expected_range

SMALL = {"generator": "requests=120", "warmup": 0}
RATES = {"generator.rate_per_s": [2, 14]}


@cache
def sweep():
    return kvsim.sweep("w1-a", RATES, policy=["no-cache", "stock"], seeds=3, jobs=1, **SMALL)


def bars(figure):
    segments = (segment for drawn in figure.axes[0].collections for segment in getattr(drawn, "get_segments", list)())
    return sorted([start[0], end[0]] for start, end in segments)


def test_a_cells_range_is_the_mean_of_its_runs_ranges():
    table, cells = sweep().table, sweep().cells
    for cell in sweep().summary["cells"]:
        ranges = [sweep().runs[run["key"]]["expected_error"]["e2e_s"] for run in cell["runs"]]
        ends = [fmean(end) for end in zip(*ranges, strict=True)]
        assert cell["expected_error"]["e2e_s"] == ends
        assert list(cells.loc[cell["cell"], ["e2e_mean_s_expected_low", "e2e_mean_s_expected_high"]]) == ends
        assert list(table[table.cell == cell["cell"]].e2e_mean_s_expected_high) == [high for _, high in ranges]
        assert expected_range(cell, METRICS["ttft_mean_s"]) in repr(sweep())


def test_a_sweeps_page_has_each_range_and_a_verdict():
    report, cells = kvsim.report(sweep()), sweep().summary["cells"]
    texts = [expected_range(cell, METRICS["tpot_mean_s"]) for cell in cells]
    assert list(report.tables["Cells"]["TPOT mean, expected"]) == texts
    assert "The gain survives the expected error." in report.conclusion[0]
    band = report.figures["against-generator.rate_per_s"].axes[0].collections[0].get_paths()[0].vertices
    assert {y for _, y in band} == {end for cell in cells[:2] for end in cell["expected_error"]["ttft_s"]}


def test_a_small_gain_on_another_gpu_does_not_survive():
    across = kvsim.sweep("chat", {"gpu": ["h100", "h200"]}, limit=30, warmup=0, jobs=1)
    assert "Within the expected error, its baseline may match it." in repr(across)
    assert bars(kvsim.plot_frontier(across)) == sorted(c["expected_error"]["ttft_s"] for c in across.summary["cells"])


def test_a_distribution_marks_the_range_of_its_mean():
    run = kvsim.run("w1-a", **SMALL)
    assert bars(kvsim.plot_ttft(run, metric="e2e_s")) == [run.summary["expected_error"]["e2e_s"]]
    assert bars(kvsim.plot_ttft(run, metric="max_token_gap_s")) == []


def test_many_arms_have_a_column_of_ranges():
    arms = kvsim.compare("chat", replicas=[1, 2, 3, 4, 5, 6], limit=20, warmup=0)
    texts = [expected_range(run.summary, METRICS["e2e_mean_s"]) for run in arms.results.values()]
    assert list(kvsim.report(arms).tables["Figures"]["E2E mean, expected"]) == texts


@pytest.mark.parametrize(("is_on", "simulations"), [(True, 3), (False, 2)])
def test_a_sweep_simulates_a_run_twice_at_most_and_can_leave_the_range_out(monkeypatch, is_on, simulations):
    made, simulation = [], running.Simulation
    monkeypatch.setattr(running, "Simulation", lambda *args: made.append(1) or simulation(*args))
    settings = {"generator": "requests=300", "warmup": 0, "expected_error": is_on}
    result = kvsim.sweep("w1-a", {"generator.rate_per_s": [1, 11]}, jobs=1, **settings)
    assert len(made) == simulations
    assert ("expected" in repr(result)) == is_on
    assert result.cells.ttft_mean_s_expected_low.notna().all() == is_on
    assert bool(kvsim.plot_sweep(result).axes[0].collections) == is_on


def test_a_sweep_stored_without_ranges_opens(tmp_path):
    kvsim.sweep("chat", {"replicas": [1, 2]}, limit=9, warmup=0, jobs=1, out=tmp_path / "out")
    for path in (tmp_path / "out" / "runs").iterdir():
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "expected_error"}))
    assert "expected" not in " ".join(kvsim.report(tmp_path / "out").conclusion)
