import csv
import json
import math
import statistics
from pathlib import Path

import pytest

import kvsim
from kvsim.experiments.settings import Settings
from kvsim.sweeps.grid import make_cells
from kvsim.sweeps.intervals import student_t

pytestmark = pytest.mark.usefixtures("workdir")


def sweep(*args, **keywords):
    return kvsim.sweep(*args, jobs=1, **keywords)


def test_each_run_equals_the_same_run_made_alone():
    axes = {"generator.groups": [2, 9], "serve.max-num-seqs": [1, 8]}
    result = sweep("zipf.toml", axes, engine="vllm", seeds=[3, 5])
    assert len(result.table) == 8
    for row in result.table.to_dict("records"):
        alone = kvsim.run(
            "zipf.toml",
            generator=f"groups={row['generator.groups']}",
            serve=f"vllm serve meta-llama/Llama-3.1-8B-Instruct --max-num-seqs {row['serve.max-num-seqs']}",
            seed=row["seed"],
        )
        assert row["ttft_mean_s"] == alone.summary["ttft_s"]["mean"]
    assert result.table.ttft_mean_s.nunique() == 8


def test_every_setting_can_be_an_axis():
    for name in Settings.__struct_fields__:
        (cell,) = make_cells({"workload": "w1-a"}, {name: ["default"]}, {}, 1)
        assert cell.values == {name: None}


def test_a_policy_without_the_parameter_runs_once_and_is_the_baseline_under_equal_conditions():
    result = sweep("trace.jsonl", {"policy.sign": [1, -1]}, policy=["stock", "mine.py:Newest"], time_scale=[1, 2])
    cells = result.summary["cells"]
    assert len(cells) == 2 + 4
    for cell in cells:
        assert cells[cell["baseline"]]["settings"] == {"policy": "stock", "time_scale": cell["values"]["time_scale"]}


def test_a_tiers_settings_are_axes():
    axes = {"host_tier": ["none", "8GiB,eviction=lfu"], "host_tier.write": ["through", "back"]}
    assert [cell.settings["host_tier"] for cell in make_cells({"workload": "w1-a"}, axes, {}, 1)] == [
        "none",
        "size=8GiB,write=through,eviction=lfu",
        "size=8GiB,write=back,eviction=lfu",
    ]


def test_ratios_pair_seeds_and_carry_students_interval():
    result = sweep("zipf.toml", policy=["no-cache", "stock"], seeds=3)
    ttft = result.table.pivot(index="seed", columns="policy", values="ttft_mean_s")
    logs = [math.log(ratio) for ratio in ttft["stock"] / ttft["no-cache"]]
    margin = 4.3027 * statistics.stdev(logs) / math.sqrt(3)
    cell = result.cells.loc[1]
    expected = [math.exp(statistics.mean(logs) + shift) for shift in (-margin, 0, margin)]
    assert [cell.ttft_mean_s_ratio_low, cell.ttft_mean_s_ratio, cell.ttft_mean_s_ratio_high] == pytest.approx(
        expected, rel=1e-4
    )
    assert cell.ttft_mean_s_high - cell.ttft_mean_s == pytest.approx(4.3027 * ttft["stock"].sem(), rel=1e-4)


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(1, 12.706), (2, 4.303), (3, 3.182), (4, 2.776), (9, 2.262), (120, 1.980)]
)
def test_students_t_is_as_tabled(freedom, tabled):
    assert student_t(freedom) == pytest.approx(tabled, abs=6e-4)


def test_seeds_that_change_nothing_are_pointed_out():
    warnings = sweep("trace.jsonl", seeds=2, limit=9).summary["warnings"]  # too short to be resampled
    assert any("seeds changed nothing" in text for text in warnings)


def test_the_top_cells_can_be_run_again_and_leave_out_those_that_turn_requests_away():
    result = sweep("trace.jsonl", kv_tokens=[2000, 1000, 4000, 50_000])
    assert result.cells.ttft_mean_s.idxmin() == 1  # it serves only the shortest prompts
    (best, baseline), (second, _) = result.top(5)
    assert [cell["settings"]["kv_tokens"] for cell in (best, second, baseline)] == [50_000, 4000, 2000]
    again = kvsim.run(best["workload"], **best["settings"]).summary
    assert again["ttft_s"]["mean"] == best["metrics"]["ttft_mean_s"]["mean"]


def test_a_higher_throughput_ranks_first_against_a_chosen_baseline():
    result = sweep("trace.jsonl", time_scale=[10, 100, 1000], objective="requests_per_s", baseline={"time_scale": 1000})
    assert [(cell["cell"], baseline["cell"]) for cell, baseline in result.top(3)] == [(0, 2), (1, 2)]


def test_failing_cells_are_recorded_and_the_rest_go_on():
    axes = {"admission.fault": ["default", "raise"], "model": ["Llama-3.1-70B-Instruct", "Llama-3.1-8B-Instruct"]}
    table = sweep("trace.jsonl", axes, admission="mine.py:Newest", out="out").table
    assert list(table.status) == ["failed", "completed", "failed", "failed"]
    assert "ZeroDivisionError" in table.error[3]
    assert list(kvsim.load_sweep("out").table.error.dropna()) == list(table.error.dropna())


@pytest.mark.parametrize(
    ("axes", "keywords", "message"),
    [
        ({"kv_token": [1, 2]}, {}, "Did you mean 'kv_tokens'"),
        ({"policy.sing": [1, 2]}, {"policy": "mine.py:Newest"}, "Did you mean 'sign'"),
        ({"generator.grups": [1, 2]}, {}, "Did you mean 'groups'"),
        ({"serve.max-num-sequs": [1, 2]}, {}, "Did you mean --max-num-seqs"),
        ({"max_num_seqs": [1, 2]}, {}, "Did you mean 'serve.max-num-seqs'"),
        ({"router": ["random", "cache-awar"]}, {}, "Did you mean 'cache-aware'"),
        ({"replicas": [1, 0]}, {}, "--replicas cannot be 0"),
        ({"replicas": [2, "2"]}, {}, "twice"),
        ({"replicas": []}, {}, "no values"),
        ({"replicas": [1, 2]}, {"baseline": {"replicas": 3}}, "1, 2"),
        ({"replicas": [1, 2]}, {"replicas": 3}, "two ways"),
        ({"kv_tokens": range(1, 10**6 + 1), "replicas": range(1, 1001)}, {"seeds": 5}, "5,000,000,000 runs"),
        ({}, {"seeds": 0}, "at least one seed"),
        ({}, {"objective": "ttft_mean"}, "Did you mean 'ttft_mean_s'"),
    ],
)
def test_mistakes_are_named_before_anything_runs(axes, keywords, message):
    with pytest.raises(kvsim.InputError, match=message):
        sweep("zipf.toml", axes, out="out", **keywords)
    assert not Path("out").exists()


EXPERIMENT = """format = 1
workload = "zipf.toml"
seeds = 2
[settings]
limit = 10
[axes]
policy = ["stock", "mine.py:Newest"]
"policy.sign" = [1, -1]
generator.groups = [2, 3]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_experiment_file_finds_its_files_from_anywhere(workdir, monkeypatch, encoding):
    (workdir / "experiment.toml").write_text(EXPERIMENT, encoding=encoding, newline="\r\n")
    monkeypatch.chdir(workdir.parent)
    result = sweep(workdir / "experiment.toml", limit=5)
    assert result.summary["completed"] == 2 * 3 * 2
    assert {run["requests"] for run in result.runs.values()} == {5}


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("seeds", "seds", "Did you mean 'seeds'"),
        ("[axes]", "[axis]", "Did you mean 'axes'"),
        ("limit", "limt", "experiment.toml: .* Did you mean 'limit'"),
        ("seeds = 2", "tp = 2", r"under \[settings\]"),
        ("limit = 10", "seeds = 3", "seeds is inside a table"),
        ("format = 1", "format = 2", "Upgrade"),
    ],
)
def test_a_mistyped_key_is_named_with_the_nearest(right, wrong, message):
    Path("experiment.toml").write_text(EXPERIMENT.replace(right, wrong))
    with pytest.raises(kvsim.InputError, match=message):
        sweep("experiment.toml")


def test_users_text_stays_text_and_secrets_are_not_stored():
    for name in ("=1+1.jsonl", "<script>.jsonl"):
        Path(name).write_bytes(Path("trace.jsonl").read_bytes())
    result = sweep(["=1+1.jsonl", "<script>.jsonl"], serve="vllm serve Llama-3.1-8B --api-key hunter2", out="out")
    assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
    assert next(csv.DictReader(Path("out/table.csv").read_text().splitlines()))["workload"] == "'=1+1.jsonl"
    assert not any("hunter2" in file.read_text() for file in Path("out").rglob("*.*"))


def test_the_command_prints_what_it_stores(cli):
    done = cli(
        "sweep",
        "zipf.toml",
        "--replicas",
        1,
        "--replicas",
        2,
        "--vary",
        "generator.skew=0,1.5",
        "--out",
        "o",
        "--json",
        "--jobs",
        1,
    )
    summary = json.loads(done.stdout)
    assert summary["experiment"]["axes"] == {"replicas": [1, 2], "generator.skew": [0, 1.5]}
    assert summary == json.loads(Path("o/summary.json").read_text()) == kvsim.load_sweep("o").summary
