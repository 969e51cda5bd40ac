import pytest
from msgspec.structs import replace

import kvsim
from kvsim.calibration.runs import unshared_trace
from kvsim.hardware.profile import load_profile
from kvsim_traces.trace import Trace

SERVE = "vllm serve Qwen/Qwen3-0.6B"
SERVING = load_profile("h100").engines["vllm"].serving


def tiny(count, gap_s=0.0):
    requests = unshared_trace("tiny", [(1, 1)] * count).requests
    return Trace(name="tiny", requests=[replace(r, arrival_s=i * gap_s) for i, r in enumerate(requests)])


def run(count, *, gap_s=0.0, serve=SERVE, **settings):
    return kvsim.run(tiny(count, gap_s), serve=serve, expected_error=False, **settings)


def ttfts_s(count, **settings):
    return run(count, **settings).requests.ttft_s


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


def test_a_run_says_when_most_of_its_ttft_is_the_front_ends():
    burst, paced = (" ".join(run(400, gap_s=gap_s).summary["warnings"]) for gap_s in (0, 0.1))
    assert "--api-server-count" in burst
    assert "front end" not in paced


def test_a_plan_blames_the_front_end_and_not_the_prefill():
    plan = kvsim.plan(tiny(600, SERVING.intake_s / 4), serve=SERVE, ttft_s=0.1, find="load", jobs=1)
    assert "TTFT: front end" in str(plan.summary)
    assert "TTFT: prefill" not in str(plan.summary)


def test_answers_that_are_still_in_a_failed_replicas_front_end_are_lost():
    requests = run(1000, replicas=2, lose_replica_at_s=250 * SERVING.intake_s).requests
    assert (requests.status == "completed").all()
    assert set(requests.replica) == {0}


def test_a_client_that_times_out_in_the_front_end_frees_its_slot_then():
    timeout_s = 400 * SERVING.intake_s
    requests = run(1000, concurrency=800, timeout_s=timeout_s).requests
    assert requests.sent_s[800] == pytest.approx(timeout_s)
    assert requests.first_token_s[:800].isna().all()
