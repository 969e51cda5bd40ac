"""What policies cost: each W1 cell under PEEK, and how a run grows with the length of the queue.

Usage: python benchmarks/policies.py [ADMISSION_POLICY ...]
"""

import random
import sys
import time

import kvsim
from kvsim_traces.trace import Trace, TraceRequest

MAX_CELL_CPU_S = 3.0
SHORT, LONG = 2_500, 10_000
MAX_GROWTH = 8  # four times the requests: 4 is linear, 16 quadratic
UNBOUNDED = ("lpm:fallback_above=none", "hrrn:fallback_above=none")
POLICIES = ("peek", "clpm", *UNBOUNDED, "dfs-weight", "k-lpm", "shortest-prefill", "vtc", "dlpm", "priority")


def zipf_groups(rng, number):
    return [(f"group-{int(100 ** rng.random())}", 1024)]


def nothing_shared(rng, number):
    return []


def one_system_prompt(rng, number):
    """Like Mooncake: all share the first 512 tokens, and half of them go on as conversations of four."""
    return [("system", 512), *([(f"talk-{number // 8}", 512 + number // 8 % 500)] * (number % 2))]


def all_at_once(shape, requests):
    rng, rows = random.Random(0), []
    for number in rng.sample(range(requests), requests):
        keys, tokens = zip(*shape(rng, number), (f"own-{number}", rng.randint(64, 512)), strict=True)
        facts = {"prompt_tokens": sum(tokens), "output_tokens": rng.randint(4, 16), "tenant": f"tenant-{number % 3}"}
        rows.append(TraceRequest(id=str(number), segment_keys=keys, segment_tokens=tokens, **facts))
    return Trace(name=shape.__name__, requests=rows)


def cpu_s(workload, **settings):
    start_s = time.process_time()
    kvsim.run(workload, expected_error=False, **settings)
    return time.process_time() - start_s


def main(policies):
    misses = []
    for cell in ("w1-a", "w1-b", "w1-c", "w1-d") if not policies else ():
        for engine in ("sglang", "vllm"):
            spent_s = cpu_s(cell, engine=engine, policy="peek")
            print(f"{cell} on {engine} under peek: {spent_s:.1f} CPU-s", flush=True)
            misses += [f"{cell} on {engine}"] * (spent_s > MAX_CELL_CPU_S)
    for shape in (zipf_groups, nothing_shared, one_system_prompt):
        traces = [all_at_once(shape, requests) for requests in (SHORT, LONG)]
        for policy in policies or POLICIES:
            short_s, long_s = (cpu_s(trace, policy=policy, kv_tokens=16_384) for trace in traces)
            print(
                f"{shape.__name__}, {policy}: {long_s:.1f} CPU-s for {LONG:,}, {long_s / short_s:.1f}x {SHORT:,}",
                flush=True,
            )
            misses += [f"{policy} on {shape.__name__}"] * (long_s > MAX_GROWTH * short_s)
    if misses:
        sys.exit(f"Over the target: {', '.join(misses)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
