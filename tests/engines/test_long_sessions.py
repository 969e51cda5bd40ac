"""Long sessions take short cuts through the forest, the caches and the analyses. None may change a result."""

import random

import pytest

import kvsim
from kvsim.cache import forest
from kvsim.experiments.config import resolve_config
from kvsim.experiments.loading import load_run
from kvsim.experiments.running import simulate
from kvsim.fleet.observer import Observer
from kvsim_traces.trace import Trace
from scenarios import SGLANG, VLLM, request

EAGLE = """--speculative-config '{"method": "eagle3", "model": "some/eagle", "num_speculative_tokens": 2}'"""
COMMANDS = [
    f"{VLLM} --max-num-batched-tokens 256",
    f"{VLLM} {EAGLE}",
    f"{SGLANG} --schedule-policy lpm",
    f"{SGLANG} --page-size 16 --radix-eviction-policy lfu --chunked-prefill-size 64",
    f"{SGLANG} --page-size 4 --radix-eviction-policy priority",
]


def sessions(seed):
    """Sessions that fork, repeat a prompt, edit replies, and overlap with their own earlier turns."""
    rng, requests, now_s = random.Random(seed), [], 0.0
    histories = [[("system", 32)] for _ in range(3)]
    for number in range(120):
        now_s += rng.expovariate(30)
        history = rng.choice(histories)
        if rng.random() < 0.05:
            history[:] = (other := rng.choice(histories))[: rng.randint(len(other) // 2 + 1, len(other))]
        history += [(f"q{number}", rng.choice([1, 7, 16, 25]))] * (rng.random() < 0.9)
        reply = f"a{number}", rng.choice([1, 9, 16])
        fields = {"arrival_s": now_s, "priority": rng.randint(0, 2), "skips_cache_read": rng.random() < 0.03}
        requests.append(request(number, history, reply[1], output_segment=reply[0], **fields))
        history += [reply] * (rng.random() < 0.9)
    return Trace(name="sessions", requests=requests)


class Audit(Observer):
    def launched(self, replica, scheduled, start_ps):
        replica.scheduler.kv_cache_manager.check_integrity()


@pytest.mark.parametrize("admission", [{}, {"admission": "lpm"}])
@pytest.mark.parametrize(("seed", "serve"), list(enumerate(COMMANDS)))
def test_lines_change_no_run_and_no_explanation(monkeypatch, seed, serve, admission):
    trace, settings = sessions(seed), {"serve": serve, "kv_tokens": 1600, **admission}

    def outcome(has_lines):
        run = load_run(resolve_config(trace, settings))
        assert run.forest.has_lines == has_lines
        return list(simulate(run, None, Audit())._rows()), kvsim.explain(trace, suggest=False, **settings).summary

    with_lines = outcome(True)
    assert with_lines[1]["causes"]["evicted"] > 0
    monkeypatch.setattr(forest, "_LONG_PATH", 10**6)
    assert with_lines == outcome(False)


@pytest.mark.parametrize("block_size", [1, 16])
def test_lines_change_no_hit_curve(monkeypatch, block_size):
    with_lines = kvsim.hitrate(sessions(0), block_size=block_size).summary
    monkeypatch.setattr(forest, "_LONG_PATH", 10**6)
    assert with_lines == kvsim.hitrate(sessions(0), block_size=block_size).summary


def test_a_path_through_a_long_session_has_few_stretches():
    run = load_run(resolve_config("agents", {"generator": "requests=600,turns=200,input_tokens=9,output_tokens=9"}))
    paths = [run.forest.path(position) for position in range(600)]
    assert max(map(len, paths)) >= 400
    assert max(len(forest.stretches_to(path[-1])) for path in paths) <= 3
