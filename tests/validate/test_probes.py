"""Fitting a profile to the probes. Here their times come from a simulation of a known device, not from a server."""

from dataclasses import replace

import msgspec
import pytest

import kvsim
from kvsim.calibration.runs import MeasuredRun
from kvsim.hardware.profile import load_profile
from kvsim_validate.engines.tiny_model import write_tiny_model
from kvsim_validate.probes import _series
from validate import mock_vllm


@pytest.mark.parametrize("slowdown", [40_000, 3])
def test_the_probes_recover_a_device_that_the_hosts_launches_would_hide(tmp_path, slowdown):
    h100, truth = load_profile("h100"), tmp_path / "truth.json"
    peaks = {"bf16_flops": h100.device.bf16_flops / slowdown, "memory_bytes_per_s": 3e12 / slowdown**0.6}
    truth.write_bytes(msgspec.structs.replace(h100, device=msgspec.structs.replace(h100.device, **peaks)).to_json())
    serve = "vllm serve meta-llama/Llama-3.1-8B-Instruct --enforce-eager --no-async-scheduling"

    def means(trace, gpu, **settings):
        summary = kvsim.run(trace, serve=serve, gpu=gpu, **settings).summary
        return {name: summary[f"{name}_s"]["mean"] for name in ("ttft", "tpot") if summary[f"{name}_s"]["mean"]}

    runs = [
        replace(
            MeasuredRun(serve=serve, trace=trace, concurrency=concurrency, warmup=warmup),
            measured_s=means(trace, truth, concurrency=concurrency, warmup=warmup),
        )
        for probes in _series().values()
        for trace, concurrency, warmup in (probes[0], probes[2], probes[-1])
    ]
    kvsim.calibrate(runs=runs, out=tmp_path / "fit.json")
    unseen = {"generator": "requests=20,rate_per_s=0", "warmup": 0}
    assert means("w1-a", tmp_path / "fit.json", **unseen) == pytest.approx(means("w1-a", truth, **unseen), rel=0.1)


def test_probes_stay_within_the_servers_pool_and_leave_its_cache_alone(tmp_path):
    with mock_vllm.running(model=str(write_tiny_model(tmp_path))) as server:
        runs = kvsim.probe_server(url=server.url, probe_s=600)
    assert server.resets == 0
    assert max(len(body["prompt"]) for body in server.bodies) == 2048  # the next size is over its context of 4,000
    assert {(run.kv_tokens, run.engine_version) for run in runs} == {(8000, "0.36.0")}
