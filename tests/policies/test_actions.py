"""What a policy can do beyond ordering, on both engine models."""

import math
import random
from functools import partial

import pytest

import kvsim
from kvsim.calibration.runs import unshared_trace
from kvsim.policies import RankedEviction
from kvsim.policies._loading import load_policy, names_victims
from kvsim_traces.trace import Trace
from scenarios import SGLANG, VLLM, one_at_a_time, random_settings, random_trace, request

engines = pytest.mark.parametrize("serve", [VLLM, SGLANG], ids=["vllm", "sglang"])
EVICTIONS = list(kvsim.list_policies().frame.query("kind == 'eviction'")["name"])


def trace(*requests):
    return Trace(name="test", requests=list(requests))


class Attached:
    def on_attach(self, engine):
        self.engine = engine

    def order(self, queue):
        return queue


class PinsFirst(Attached, RankedEviction):
    """One object for both halves."""

    def __init__(self, pin_s=math.inf):
        self.pin_s = pin_s

    def on_finish(self, request, now_s):
        if request.id == "0":
            self.engine.pin(request, now_s + self.pin_s)

    def rank(self, prefix, cache):
        return 0


@engines
def test_a_rejected_request_ends_with_its_reason_and_counters_add_up_over_replicas(serve):
    class RejectsHinted(Attached):
        def on_arrive(self, request, now_s):
            self.engine.count("seen")
            if reason := request.hints.get("refuse"):
                self.engine.reject(request, reason)

    requests = [request(n, [(f"p{n}", 64)], hints={"refuse": "no credit"} if n % 2 else None) for n in range(6)]
    result = kvsim.run(trace(*requests), serve=serve, admission=RejectsHinted, replicas=3)
    assert list(result.requests.status) == ["completed", "rejected"] * 3
    assert (result.summary["rejections"], result.summary["policy_counters"]) == ({"no credit": 3}, {"seen": 6})


@engines
@pytest.mark.parametrize(("pin_s", "kept"), [(1000, True), (61, False)])
def test_a_pin_keeps_a_prefix_until_its_time(serve, pin_s, kept):
    prompts = one_at_a_time([[(name, 1024), (f"q{n}", 16)] for n, name in enumerate("abcda")])
    hits = kvsim.run(prompts, serve=serve, policy=PinsFirst(pin_s), kv_tokens=2600).requests.cached_tokens
    assert hits.iloc[-1] == 1024 * kept


@engines
def test_a_pin_breaks_when_an_idle_engine_needs_its_memory(serve):
    result = kvsim.run(one_at_a_time([[("a", 1500)], [("b", 1500)]]), serve=serve, policy=PinsFirst, kv_tokens=2000)
    assert result.requests.ttft_s.max() < 1


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_pins_work_beside_every_eviction_policy_and_leaps_change_nothing(eviction):
    class PinsAll(Attached):
        def on_finish(self, request, now_s):
            self.engine.pin(request, now_s + request.index % 3 * 0.2, rank=request.index % 5)

    plugin = load_policy("eviction", eviction).factory  # a bare name may select the engine's own
    for seed in range(4):
        rng = random.Random(f"{eviction}{seed}")
        workload = random_trace(rng, 60)
        settings = random_settings(rng) | {"policy": "stock", "kv_tokens": 500, "admission": PinsAll}
        runs = [kvsim.run(workload, eviction=plugin, step_by_step=flag, **settings) for flag in (False, True)]
        assert runs[0].requests.equals(runs[1].requests)
        assert runs[0].summary["completed"] + runs[0].summary["rejected"] == 60


@engines
def test_strict_priority_preempts_the_least_important(serve):
    serve += " --schedule-conservativeness 0" * (serve == SGLANG)
    requests = [request(n, [(f"p{n}", 400)], 900, priority=2 - n, arrival_s=0.1 * n) for n in range(3)]
    run = partial(kvsim.run, trace(*requests), serve=serve, kv_tokens=3400)
    assert list(run(policy="strict-priority").requests.preemptions > 0) == [True, False, False]
    assert run(admission="priority:high_first=false").requests.preemptions[0] == 0


@engines
def test_doorkeeper_caches_a_prefix_from_its_second_use(serve):
    prompts = one_at_a_time([[("p", 512), (f"q{n}", 16)] for n in range(4)])
    assert list(kvsim.run(prompts, serve=serve, eviction="doorkeeper").requests.cached_tokens) == [0, 0, 512, 512]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_under_overload_deadline_meets_more_targets_than_stock(engine):
    settings = {"engine": engine, "ttft_s": 3, "generator": "requests=400", "warmup": 100}
    stock, deadline = (kvsim.run("w1-c", policy=p, **settings).summary for p in ("stock", "deadline:default_s=3"))
    assert deadline["rejected"] > 0
    assert deadline["attainment"] > max(1.5 * stock["attainment"], 0.2)


@engines
def test_a_policy_sees_the_pool_its_deadline_and_the_time_of_a_prefill(serve):
    seen = []

    class Looks(Attached):
        def order(self, queue):
            pool = queue.kv_used_tokens, queue.kv_cached_tokens, queue.kv_tokens - queue.kv_free_tokens
            seen.append((*pool, queue[0].deadline_s, self.engine.prefill_s(queue[0].prompt_tokens)))
            return queue

    second = request(1, [("b", 8000)], 1, arrival_s=60, deadline_s=2)
    result = kvsim.run(trace(request(0, [("a", 1024)], 1), second), serve=serve, admission=Looks)
    assert seen[-1][:4] == (0, 1024, pytest.approx(1024, abs=16), pytest.approx(62))
    assert seen[-1][4] == pytest.approx(result.requests.ttft_s[1], rel=0.25)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("policy", ["continuum", "active-sessions", "smith"])
def test_policies_for_agents_beat_stock_where_sessions_outgrow_the_pool(engine, policy):
    agents = {"generator": "requests=500,rate_per_s=0.3,system_tokens=1000,think_s=1", "kv_tokens": 120_000}
    assert kvsim.compare("agents", engine=engine, policy=["stock", policy], **agents).ratios["e2e_mean_s"][policy] < 0.9


def test_continuum_pins_for_as_long_as_its_tools_take_and_never_after_a_last_turn():
    def pins(think_s, last):
        hints = {"tool": "grep", "last": last}
        turns = [request(n, [("p", 30_000), (f"q{n}", 8)], session="s", think_s=think_s, hints=hints) for n in range(9)]
        return kvsim.run(trace(*turns), policy="continuum:records=2").summary.get("policy_counters", {})

    assert pins(0.2, last=False)["pins used"] >= 5
    assert pins(60, last=False)["pins used"] == 0
    assert pins(0.2, last=True) == {}


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda engine, request: engine.pin(request, 1), "needs an eviction policy"),
        (lambda engine, request: engine.reject(request), "only a waiting request"),
        (lambda engine, request: engine.count("n", math.nan), "cannot grow"),
    ],
)
def test_an_action_that_cannot_be_taken_is_explained(act, message):
    class Acts(Attached):
        def on_admit(self, request, cached_tokens, now_s):
            act(self.engine, request)

    with pytest.raises(kvsim.InputError, match=message):
        kvsim.run(one_at_a_time([[("a", 64)]]), admission=Acts)


def test_only_a_class_that_says_so_has_its_order_taken_for_admission():
    members = {"order": list, "victims": list, "on_insert": list}
    assert not names_victims(type("Old", (), members))
    assert names_victims(type("Both", (), members | {"by_events": True}))
    assert load_policy("eviction", PinsFirst).is_half_of(load_policy("admission", PinsFirst))


@pytest.mark.parametrize(
    "serve",
    [
        "python -m sglang.launch_server --model-path Qwen/Qwen3-8B --disable-radix-cache",
        """vllm serve mistralai/Mistral-7B-v0.1 --max-model-len 16000 --hf-overrides '{"sliding_window": 2048}'""",
    ],
)
def test_a_pin_sets_no_timer_where_policies_see_no_cache(serve):
    """The real engines have no store for it there, and a timer would ask the policy once more than they do."""

    class Pinner(RankedEviction):
        def __init__(self, pins=0):
            self._pins = pins

        def on_attach(self, engine):
            self._engine = engine

        def on_finish(self, request, now_s):
            if self._pins:
                self._engine.pin(request, now_s + 0.3)

        def rank(self, prefix, cache):
            return 0

        def order(self, queue):
            self._engine.count("cycles")
            return [] if queue.running else [queue[0]]

    burst = unshared_trace("burst", [(4000, 20 + 37 * (number % 7)) for number in range(30)])
    settings = {"serve": serve, "kv_tokens": 20_000, "expected_error": False}
    plain, pinning = (kvsim.run(burst, policy=Pinner(pins), **settings).summary for pins in (0, 1))
    assert plain["queue_wait_s"]["mean"] > 0.2
    assert pinning["policy_counters"] == plain["policy_counters"]
