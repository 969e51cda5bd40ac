import csv
import json
import shutil
from pathlib import Path

import pytest

import kvsim
from kvsim.reporting.frontier import Point, undominated
from kvsim.reporting.style import render, styles

HIT_RATIO = "73.8%"  # 9 of the 12 prompts find 1,024 of their 1,040 tokens


def lines(figure, panel=0):
    return {line.get_label(): line for line in figure.axes[panel].lines}


def test_the_command_writes_a_page_and_its_figures(cli, stored_run, tmp_path):
    done = cli("report", stored_run, "--out", "page.html", "--figures", "figures", "--json")
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert HIT_RATIO in printed["conclusion"][0]
    assert printed["conclusion"][0] in (tmp_path / "page.html").read_text()
    assert printed["figures"] == ["ttft", "timeline", "tenants"]
    assert (tmp_path / "figures" / "ttft.png").read_bytes().startswith(b"\x89PNG")
    assert "&lt;script&gt;" in (tmp_path / "figures" / "tenants.svg").read_text()


def test_a_page_is_replaced_only_when_asked(trace, tmp_path):
    page, curve = tmp_path / "page.html", kvsim.hitrate(trace, capacity_tokens=[1024, "inf"])
    page.write_text("mine")
    with pytest.raises(kvsim.InputError, match=r"already exists\. Add --overwrite"):
        kvsim.report(curve, out=page)
    assert page.read_text() == "mine"
    kvsim.report(curve, out=page, overwrite=True)
    assert f"An unbounded cache serves {HIT_RATIO}" in page.read_text()


def test_a_formula_stays_text_in_a_spreadsheet(stored_run):
    with (stored_run / "requests.csv").open() as file:
        assert "'=1+1" in {row["tenant"] for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kind": "other"}, "kind 'other'"), ({"format_version": 99}, "newer kvsim"), ({"ttft_s": 1}, "seems damaged")],
)
def test_a_folder_that_cannot_be_reported_is_bad_input(stored_run, tmp_path, change, message):
    summary = shutil.copytree(stored_run, tmp_path / "run") / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | change))
    with pytest.raises(kvsim.InputError, match=message):
        kvsim.report(summary.parent)


def test_a_comparison_names_the_winner_and_gives_each_policy_its_colour(trace):
    report = kvsim.report(kvsim.compare(trace, policy=["no-cache", "stock"]))
    assert report.conclusion[0].startswith("stock has the lowest mean TTFT")
    reversed_arms = kvsim.plot_ttft(kvsim.compare(trace, policy=["peek", "stock", "no-cache"]))
    for label, line in lines(report.figures["ttft"]).items():
        assert line.get_color() == lines(reversed_arms)[label].get_color()


def test_a_gain_from_segment_reuse_never_passes_as_free():
    comparison = kvsim.compare("rag", generator="documents=8", limit=20, host_tier="8GiB", reuse=["prefix", "segment"])
    report = kvsim.report(comparison)
    assert report.conclusion[0].startswith("reuse=segment has the lowest")
    assert report.conclusion[0].endswith("It changes answers.")
    assert all("changes answers" in figure.get_suptitle() for figure in report.figures.values())


def test_an_arm_that_rejects_requests_does_not_win(tmp_path):
    rows = [{"segments": [[str(size), size]], "output_tokens": 2} for size in (16, 8000)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    comparison = kvsim.compare(tmp_path / "t.jsonl", kv_tokens=[16000, 1024])
    assert comparison.ratios["ttft_mean_s"].iloc[1] < 0.5
    assert kvsim.report(comparison).conclusion[0] == "No arm serves as many requests as kv_tokens=16000."


def test_a_run_that_rejects_everything_still_has_a_page(trace):
    report = kvsim.report(kvsim.run(trace, kv_tokens=64))
    assert report.conclusion == ["No request was measured: 12 of 12 were rejected."]
    assert "<img" not in report._repr_html_()  # in a notebook, the page is quoted inside a frame


def test_the_ttft_curve_is_the_cumulative_distribution(stored_run):
    (line,) = lines(kvsim.plot_ttft(stored_run)).values()
    assert list(line.get_xdata()[1:]) == sorted(kvsim.load_result(stored_run).requests["ttft_s"])
    assert list(line.get_ydata()) == [n / 12 for n in range(13)]


def test_a_sweep_draws_a_line_per_policy_and_admits_when_nothing_wins(trace):
    sweep = kvsim.sweep(trace, policy=["stock", "no-cache"], kv_tokens=[8000, 4000], jobs=1)
    report = kvsim.report(sweep)
    assert report.conclusion[0] == "No cell beats its baseline in TTFT mean by 1% or more."
    hits = lines(report.figures["against-kv_tokens"], panel=2)
    assert list(hits["stock"].get_xdata()) == [4000, 8000]
    assert hits["stock"].get_ydata()[1] == pytest.approx(9 * 1024 / (12 * 1040))
    assert list(hits["no-cache"].get_ydata()) == [0, 0]
    with pytest.raises(kvsim.InputError, match="Did you mean 'kv_tokens'"):
        kvsim.plot_sweep(sweep, "kv_token")


@pytest.mark.parametrize(
    ("ratio", "low", "high", "words"),
    [
        (0.5, 0.4, 0.6, "gains most"),
        (0.5, 0.2, 1.1, "cannot tell it from"),
        (1.2, 1.1, 1.3, "No cell beats"),
        (0.999, 0.998, 0.9995, "No cell beats"),
    ],
)
def test_a_sweep_claims_a_gain_only_if_its_interval_shows_one(trace, ratio, low, high, words):
    sweep = kvsim.sweep(trace, policy=["no-cache", "stock"], jobs=1)
    sweep.summary["cells"][1]["metrics"]["ttft_mean_s"] |= {"ratio": ratio, "ratio_low": low, "ratio_high": high}
    assert words in kvsim.report(sweep).conclusion[0]
    assert words in repr(sweep)


def test_a_sweeps_headline_does_not_hide_a_worse_tail(trace):
    sweep = kvsim.sweep(trace, policy=["no-cache", "stock"], jobs=1)
    sweep.summary["cells"][1]["metrics"]["ttft_p99_s"]["ratio"] = 1.5
    assert kvsim.report(sweep).conclusion[0].endswith("Its p99 TTFT is worse (1.50x).")
    assert repr(sweep).endswith("Its p99 TTFT is worse (1.50x).")


def test_a_users_policy_has_one_colour_in_all_of_a_sweeps_figures(trace, tmp_path):
    (tmp_path / "mine.py").write_text("class Mine:\n    def order(self, queue):\n        return list(queue)\n")
    sweep = kvsim.sweep(trace, policy=["stock", f"{tmp_path}/mine.py:Mine"], kv_tokens=[8000, 4000], jobs=1)
    figures = kvsim.report(sweep).figures
    drawn = [*figures["gains"].axes[0].lines[-2:], *figures["frontier"].axes[0].lines[-2:]]
    drawn.append(figures["against-kv_tokens"].axes[0].lines[-1])
    assert len({line.get_color() for line in drawn}) == 1


def test_a_stored_plan_leads_with_its_answer_and_command(trace, tmp_path):
    plan = kvsim.plan(trace, ttft_s=1, find="gpus", out=tmp_path / "plan")
    report = kvsim.report(tmp_path / "plan")
    assert report.conclusion[0].startswith("The fewest GPUs for 1 requests/s are 1 x h100")
    assert report.conclusion[1].endswith(plan.summary["command"])
    assert list(report.tables["Runs of the search"]["holds"]) == ["yes"]


def test_a_stored_validation_leads_with_its_verdict():
    folder = Path(__file__).parents[2] / "notebooks" / "example-validation"
    summary, report = json.loads((folder / "summary.json").read_text()), kvsim.report(folder)
    assert report.conclusion[0] == summary["conclusion"]
    assert report.conclusion[1].startswith("concurrency=6, TTFT gain: inconclusive")
    assert all("measured on CPU" in figure.get_suptitle() for figure in report.figures.values())
    for arm in summary["arms"]:
        point = lines(report.figures["agreement"], panel=1)[arm["label"]].get_xydata().tolist()
        assert point == [[arm["measured"]["ttft_mean_s"]["mean"], arm["simulated"]["ttft_mean_s"]]]


def test_miss_causes_fill_each_bar(trace):
    report = kvsim.report(kvsim.explain(trace, suggest=False))
    assert "“first seen”, with 100%" in report.conclusion[0]
    missed, hit = report.figures["miss-causes-by-tenant"].axes[0].containers
    assert list(missed.datavalues) == pytest.approx([(1024 + 4 * 16) / (4 * 1040)] * 4)
    assert list(missed.datavalues + hit.datavalues) == pytest.approx([1] * 4)


def test_the_frontier_keeps_the_points_that_none_beats_in_both():
    points = [Point(1, 9, "a"), Point(2, 9, "b"), Point(3, 4, "c"), Point(4, 5, "d"), Point(3, 6, "e")]
    assert [point.label for point in undominated(points)] == ["a", "c"]


def test_lines_can_be_told_apart_even_when_they_share_a_policy():
    chosen = styles(["smith tau=1", "smith tau=2", *(f"mine-{n}" for n in range(20))])
    assert chosen["smith tau=1"]["color"] == chosen["smith tau=2"]["color"]
    assert len({(style["color"], style["linestyle"]) for style in chosen.values()}) == 22


def test_a_figure_always_gives_the_same_bytes(stored_run):
    assert render(kvsim.plot_ttft(stored_run), "svg") == render(kvsim.plot_ttft(stored_run), "svg")
