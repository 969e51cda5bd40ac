"""Routers that read few replicas decide as if they had read them all."""

import random
from functools import partial

import pytest

import kvsim
from routing import plain_routers as plain
from scenarios import DEPLOYMENTS, one_at_a_time, random_settings, random_tiers, random_trace

RULES = [
    ("least-loaded", plain.LeastLoaded, {}),
    ("cache-aware", plain.CacheAware, {"balance_abs_threshold": 2, "record_tokens": 300}),
    ("kv-cost", plain.KvCost, {}),
    ("kv-cost", plain.KvCost, {"weight": 0.3, "offloaded": 0.5}),
    ("lmetric", plain.Lmetric, {}),
    ("scorers", plain.Scorers, {}),
    ("scorers", plain.Scorers, {"kv": 0, "cold": 1}),
    ("scorers", plain.Scorers, {"estimated": True, "record_tokens": 300, "host": 1}),
]


class Audit:
    """It holds the fleet to its word. It asks the fleet first, since reading a replica brings that up to date."""

    def __init__(self, first=0):
        self.first, self.seen, self.random = first, {}, random.Random(0)

    def route(self, request, replicas):
        changed = replicas.changed(kv=True)
        groups = replicas.by_hit(request) if request.index >= self.first else None
        for replica in replicas:
            now = replica.in_flight, replica.waiting, replica.kv_used_tokens
            if replica not in changed:
                before = self.seen[replica]
                assert now == before or (replica.in_flight and now[:2] == before[:2] and now[2] > before[2])
            self.seen[replica] = now
        if groups is not None:
            found = sorted((replica.index, hit) for hit, bits in groups.items() for replica in replicas.members(bits))
            assert found == [(replica.index, replica.cached_tokens(request)) for replica in replicas]
            assert all(groups.values())
        return self.random.choice(replicas)


def draw(seed):
    rng = random.Random(seed)
    settings = {"workload": random_trace(rng, 70), **random_settings(rng), "replicas": rng.choice([2, 5, 20])}
    settings |= {"eviction": rng.choice([None, None, "s3-fifo"]), "router_lag_s": rng.choice([0, 0, 0.05])}
    settings |= rng.choice([{}, {}, {}, random_tiers(rng), {"lose_replica_at_s": 0.3, "timeout_s": 1}])
    return settings | {"expected_error": False}


@pytest.mark.parametrize("seed", range(40))
def test_the_fleet_names_each_change_and_each_hit(seed):
    kvsim.run(**draw(seed), router=partial(Audit, first=10 * (seed % 8 == 0)))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_fleet_hears_of_what_a_leap_evicts(engine):
    settings = {"generator": "requests=300,rate_per_s=3,output_tokens=900", "replicas": 6, "kv_tokens": 30_000}
    kvsim.run("w1-a", engine=engine, router=Audit, warmup=0, expected_error=False, **settings)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_fleet_follows_long_sessions(engine):
    generator = "requests=400,turns=50,rate_per_s=1,think_s=0.3,input_tokens=20,output_tokens=60,task_tokens=50"
    settings = {"generator": f"{generator},system_tokens=100", "replicas": 3, "kv_tokens": 12_000}
    kvsim.run("agents", engine=engine, router=Audit, expected_error=False, **settings)


@pytest.mark.parametrize("lag_s", [0, 0.3])
@pytest.mark.parametrize(
    "settings", [*DEPLOYMENTS.values(), {"model": "openai/gpt-oss-20b"}], ids=[*DEPLOYMENTS, "windows"]
)
def test_the_fleet_keeps_its_word_in_every_deployment(settings, lag_s):
    routers = {"router": Audit} | ({"prefill_router": f"{__file__}:Audit"} if "prefill_serve" in settings else {})
    generator = "requests=80,think_s=0.5,rate_per_s=4"
    kvsim.run("chat", generator=generator, replicas=2, router_lag_s=lag_s, expected_error=False, **routers, **settings)


@pytest.mark.parametrize("seed", range(48))
def test_a_router_decides_as_its_rule_says(seed):
    name, rule, settings = RULES[seed % len(RULES)]
    spec = ":".join(filter(None, (name, ",".join(f"{key}={value}".lower() for key, value in settings.items()))))
    built_in, stated = (kvsim.run(**draw(seed), router=router).requests for router in (spec, partial(rule, **settings)))
    assert list(built_in["replica"]) == list(stated["replica"])


def test_a_lagging_view_skips_only_the_refreshes_that_no_request_would_see():
    # Under a cap on requests in flight the client cannot say when it will next send, so every refresh is made.
    settings = {"generator": "requests=200,think_s=0.4,rate_per_s=1", "replicas": 3, "router_lag_s": 0.3}
    free, capped = (kvsim.run("chat", router="kv-cost", concurrency=cap, **settings).requests for cap in (None, 999))
    assert list(free["replica"]) == list(capped["replica"])


def test_a_lagging_view_hears_of_kv_that_is_freed_after_its_request_has_ended(tmp_path):
    (file := tmp_path / "idle.py").write_text(
        "class Idle:\n    def route(self, request, replicas):\n"
        "        assert replicas[0].kv_used_tokens == 0\n        return replicas[0]\n"
    )
    trace, settings = one_at_a_time([[(name, 4000)] for name in "abc"]), DEPLOYMENTS["vllm-disaggregation"]
    result = kvsim.run(trace, prefill_router=f"{file}:Idle", router_lag_s=0.001, **settings)
    assert result.summary["requests"] == 3
