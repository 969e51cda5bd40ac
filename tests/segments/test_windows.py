import pytest

import kvsim

SMALL = {"generator": "requests=20,documents=3,document_tokens=2000,header_share=0", "nvme_tier": "30GB"}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_preset_runs_under_both_kinds_of_reuse(engine):
    table = kvsim.compare("kv-repurpose", reuse=["prefix", "segment"], engine=engine, **SMALL).table
    assert table.hit_ratio.iloc[0] == 0
    assert table.hit_ratio.iloc[1] > 0.7


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", "--disable-hybrid-kv-cache-manager"), ("sglang", "--disable-hybrid-swa-memory")]
)
def test_window_layers_keep_every_token_for_segments(engine, flag):
    settings = {"model": "openai/gpt-oss-20b", "engine": engine, "limit": 60, "warmup": 0}
    prefix, segment = (kvsim.run("rag", reuse=reuse, **settings).summary for reuse in ("prefix", "segment"))
    assert [flag in summary["config"]["command"] for summary in (prefix, segment)] == [False, True]
    assert any(flag in warning for warning in segment["warnings"])
    assert segment["hit_ratio"] > prefix["hit_ratio"]
    assert kvsim.hitrate("rag", reuse="segment", model=settings["model"], engine=engine, limit=60).summary["points"]
