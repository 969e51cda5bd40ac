"""The comparison with aisimulate, without running it."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest

from accuracy.peer import side_by_side, summarise
from accuracy.peer_config import UnsupportedError, peer_config
from accuracy.published import PublishedRun
from kvsim.calibration.runs import MeasuredRun, unshared_trace

R1 = "python -m sglang.launch_server --model-path deepseek-ai/DeepSeek-R1-0528 --tp 8"


def published(serve, name="a"):
    row = SimpleNamespace(id=name, gpu="h200", serve=serve, weight_dtype="fp8", source="s", engine="e", origin="")
    trace, measured_s = unshared_trace(name, [(600, 5), (20, 7)]), {"ttft": 1, "tpot": 1, "e2e": 1}
    return PublishedRun(row, MeasuredRun(serve=serve, trace=trace, concurrency=2, measured_s=measured_s), "unseen")


def test_the_peer_gets_the_commands_settings_and_the_same_requests(tmp_path):
    flags = "--dp 8 --enable-dp-attention --ep 8 --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.85"
    config = peer_config(published(f"{R1} {flags} --max-running-requests 64"), tmp_path / "trace")
    worker = config["engine"]["workers"]["aggregated"]
    assert worker["parallelism"] == {"replicas": 1, "tensor": 1, "pipeline": 1, "attention_data": 8, "moe_expert": 8}
    assert (worker["scheduler"]["max_sequences"], worker["kv_cache"]["capacity"]) == (8, {"memory_fraction": 0.85})
    assert (config["engine"]["model"], config["engine"]["kvcache_quant_mode"]) == ("deepseek-ai/DeepSeek-R1", "fp8")
    assert config["traffic"]["load"] == {"type": "concurrency", "concurrency": 2}
    rows = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    assert [(r["input_length"], r["output_length"], r["hash_ids"]) for r in rows] == [(600, 5, [0, 1]), (20, 7, [2])]


def test_a_model_that_the_peer_lacks_is_not_put_to_it(tmp_path):
    with pytest.raises(UnsupportedError, match="architecture"):
        peer_config(published("vllm serve zai-org/GLM-4.5-Air -tp 4"), tmp_path / "trace")


def test_only_the_runs_that_both_can_do_are_counted(tmp_path):
    for folder in ("peer", "accuracy", "accuracy-models"):
        (tmp_path / folder).mkdir()
    ours = [(name, metric, seconds) for name, seconds in (("a", 1.1), ("b", 9)) for metric in ("ttft", "tpot", "e2e")]
    pd.DataFrame(ours, columns=["id", "metric", "predicted_s"]).to_csv(tmp_path / "accuracy" / "runs.csv")
    theirs = "id,ttft_s,tpot_s,e2e_s,fallback,refusal\na,0.5,0.95,1,,\nb,,,,,no table\nc,7,7,7,,\n"
    (tmp_path / "peer" / "predictions.csv").write_text(theirs)
    (tmp_path / "accuracy-models" / "runs.csv").write_text("id,metric,error\na,ttft,-0.3\nb,ttft,9\n")
    summary = summarise(side_by_side({"accuracy": [published(R1, name) for name in "abcd"]}, tmp_path))
    whole, blind = summary.iloc[0], summary.iloc[2]
    assert (blind.runs, blind.ttft_kvsim_median) == (1, 0.3)
    assert (whole.runs, whole.ttft_kvsim_nearer, whole.tpot_kvsim_nearer) == (1, 1, 0)
    assert (whole.ttft_kvsim_median, whole.ttft_aisimulate_signed_median) == pytest.approx((0.1, -0.5))
