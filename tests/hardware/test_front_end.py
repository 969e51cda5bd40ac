import pytest
from msgspec.structs import replace

import kvsim
from kvsim.calibration.runs import unshared_trace
from kvsim.hardware.profile import load_profile
from kvsim_traces.trace import Trace

SERVE = "vllm serve Qwen/Qwen3-0.6B"
SERVING = load_profile("h100").engines["vllm"].serving


def ttfts_s(count, *, gap_s=0.0, serve=SERVE, **settings):
    requests = unshared_trace("tiny", [(1, 1)] * count).requests
    trace = Trace(name="tiny", requests=[replace(r, arrival_s=i * gap_s) for i, r in enumerate(requests)])
    return kvsim.run(trace, serve=serve, expected_error=False, **settings).requests.ttft_s


def test_every_request_of_a_burst_waits_for_the_intake_of_all():
    assert ttfts_s(400).min() == pytest.approx(400 * SERVING.intake_s, rel=0.15)


def test_arrivals_beyond_its_capacity_queue_although_the_engine_keeps_up():
    below, beyond = (ttfts_s(2000, gap_s=SERVING.intake_s * factor) for factor in (2, 0.5))
    assert below.max() < 0.05
    assert beyond.iloc[-1] > 1000 * SERVING.intake_s


@pytest.mark.parametrize("more", [{"serve": f"{SERVE} --api-server-count 4"}, {"replicas": 4}])
def test_more_processes_share_the_intake(more):
    assert ttfts_s(400, **more).min() < ttfts_s(400).min() / 3


def test_a_huge_batch_starts_before_all_of_it_is_taken_in():
    waits_s = ttfts_s(8000)
    assert waits_s.min() < 2200 * SERVING.intake_s
    assert waits_s.max() == pytest.approx(8000 * SERVING.intake_s, rel=0.1)
