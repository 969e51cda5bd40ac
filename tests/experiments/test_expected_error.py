import math

import pytest

import kvsim
from kvsim.experiments import running
from kvsim.experiments.expected_error import LATENCIES, evidence
from kvsim.experiments.ranking import survives_error
from kvsim.hardware.profile import SHIPPED
from scenarios import DEPLOYMENTS, VLLM, one_at_a_time

DENSE = evidence().kinds["dense"]


def at_rate(rate_per_s, **settings):
    return kvsim.run("w1-a", generator=f"requests=400,rate_per_s={rate_per_s}", warmup=0, **settings).summary


def width(summary, latency="ttft_s"):
    low, high = summary["expected_error"][latency]
    return math.log(high / low)


@pytest.mark.parametrize("settings", [{}, {"engine": "sglang"}, DEPLOYMENTS["vllm-speculation"]])
def test_a_slowdown_stretches_a_closed_loop_in_proportion(settings):
    usual, slow = (kvsim.run("rag", limit=20, time_scale=0, slowdown=k, **settings).summary for k in (1, 3))
    assert slow["e2e_s"]["mean"] == pytest.approx(3 * usual["e2e_s"]["mean"], rel=1e-3)


def test_an_idle_engine_gets_the_measured_errors_and_extrapolation_widens_them():
    short, long = (kvsim.run(one_at_a_time([[("a", n)], [("b", n)]])).summary for n in (1000, 100_000))
    for latency in LATENCIES:
        ends = [math.log(end / short[latency]["mean"]) for end in short["expected_error"][latency]]
        assert ends == pytest.approx(DENSE[latency], abs=0.01)
    assert width(long) > width(short) + 0.05


def test_near_saturation_the_range_widens_and_holds_a_slower_engine():
    light, near = at_rate(2), at_rate(11)
    assert width(near) > 1.5 * width(light)
    assert near["expected_error"]["ttft_s"][1] > at_rate(11, slowdown=math.exp(DENSE["step"][1]))["ttft_s"]["mean"]


@pytest.mark.parametrize(
    ("rate_per_s", "settings", "runs"),
    [
        (1, {}, 1),
        (11, {}, 2),
        (11, {"expected_error": False}, 1),
        (11, {"admission": type("Mine", (), {"order": lambda self, queue: queue})}, 1),
    ],
)
def test_it_takes_one_more_run_at_most_and_none_of_a_users_policy(monkeypatch, rate_per_s, settings, runs):
    made, simulation = [], running.Simulation
    monkeypatch.setattr(running, "Simulation", lambda *args: made.append(1) or simulation(*args))
    at_rate(rate_per_s, **settings)
    assert len(made) == runs


@pytest.mark.parametrize(
    "settings", [{"gpu": str(SHIPPED / "h100.json")}, {"serve": f"{VLLM} -pp 2"}, {"reuse": "segment"}]
)
def test_without_evidence_there_is_no_range(settings):
    assert kvsim.run("rag", limit=9, **settings).summary["expected_error"] == dict.fromkeys(LATENCIES)


def test_a_ranking_survives_on_one_deployment_more_easily_than_across_two():
    stock, peek, other_gpu = at_rate(14), at_rate(14, policy="peek"), at_rate(1, gpu="h200")
    assert survives_error(peek, stock)
    assert survives_error(other_gpu, at_rate(1)) is False
    assert "survives the expected error" in repr(kvsim.compare("w1-a", policy="peek"))


def test_a_plan_says_what_holds_at_the_bad_end():
    question = {"generator": "requests=400", "warmup": 0, "ttft_s": 0.5}
    summary = kvsim.plan("w1-a", **question).summary
    bad_end, load = summary["bad_end"], {"time_scale": summary["answer"]["time_scale"]}
    assert bad_end["replicas"] > 1
    for replicas, holds in ((bad_end["replicas"], True), (bad_end["replicas"] - 1, False)):
        run = kvsim.run("w1-a", replicas=replicas, slowdown=bad_end["slowdown"], **question, **load).summary
        assert (run["attainment"] >= 0.9) == holds


def test_e2e_may_be_as_late_as_the_first_token_may():
    ranges = kvsim.run("w1-a", generator="requests=100,rate_per_s=0", warmup=0).summary["expected_error"]
    assert ranges["e2e_s"][1] >= ranges["ttft_s"][1]
