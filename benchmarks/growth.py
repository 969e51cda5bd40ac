"""Ten times the work must cost at most twelve times the CPU and memory, in every direction and for every policy.

Each case runs in a process of its own, and is timed without Python's start-up.
Usage: python benchmarks/growth.py [WORD ...]     (only the cases whose names have one of the words)
"""

import json
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from measuring import Targets

import kvsim
from policies import all_at_once, one_system_prompt

MAX_GROWTH = 12
LEAST_MIB = 10  # below this, the allocator decides
POLICIES = kvsim.list_policies().summary


def long_sessions(command, scale, **settings):
    generator = (
        f"requests={800 * scale},turns={100 * scale},rate_per_s=1,think_s=1,input_tokens=20,output_tokens=8,"
        "system_tokens=500,task_tokens=100"
    )
    return partial(command, "agents", generator=generator, **settings)


def sharegpt(command, scale):
    rng, path = random.Random(0), Path(tempfile.mkdtemp(), "talk.json")
    texts = (" ".join(f"w{rng.randrange(5000)}" for _ in range(20)) for _ in range(200 * scale))
    turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]
    path.write_text(json.dumps([{"id": "talk", "conversations": turns}]))
    return partial(command, path)


def groups_in_proportion(policy, scale):
    trace = all_at_once(lambda rng, number: [(f"group-{number // 10}", 512)], 1000 * scale)
    return partial(kvsim.run, trace, policy=policy, kv_tokens=16_384)


def conversations(policy, scale):
    return partial(kvsim.run, all_at_once(one_system_prompt, 1000 * scale), policy=policy, kv_tokens=16_384)


def fleet(router, scale):
    generator = f"requests={800 * scale},rate_per_s={16 * scale}"
    return partial(kvsim.run, "chat", generator=generator, replicas=80 * scale, router=router)


def pool(command, workload, scale, **settings):
    size = {"capacity_tokens" if command is kvsim.hitrate else "kv_tokens": 40_000 * scale}
    return partial(command, workload, generator=f"requests={1000 * scale}", **size, **settings)


def cases():
    for command in (kvsim.run, kvsim.explain, kvsim.hitrate):
        yield f"turns: {command.__name__}", partial(long_sessions, command)
    for command in (kvsim.run, kvsim.explain):
        yield f"turns: {command.__name__} on SGLang", partial(long_sessions, command, engine="sglang")
    yield "turns: reading ShareGPT", partial(sharegpt, kvsim.trace_stats)
    for name in (policy["name"] for policy in POLICIES["admission"]):
        yield f"queue of groups: {name}", partial(groups_in_proportion, name)
        yield f"queue of conversations: {name}", partial(conversations, name)
    for name in (policy["name"] for policy in POLICIES["routing"]):
        yield f"replicas: {name}", partial(fleet, name)
    for name in (policy["name"] for policy in POLICIES["eviction"]):
        yield f"pool: {name}", partial(pool, kvsim.run, "chat", eviction=name)
    for name in ("s3-fifo", "tail-lru"):
        yield f"hitrate: {name}", partial(pool, kvsim.hitrate, "chat", eviction=name)
    yield "explain: rag", partial(pool, kvsim.explain, "rag")


def lagging(lag_s, scale):
    return partial(kvsim.run, "agents", replicas=4, router="kv-cost", router_lag_s=lag_s)


def _measure(prepare, scale):
    """CPU seconds, and the MiB by which the peak rose."""
    kvsim.explain("chat", limit=5), kvsim.hitrate("chat", limit=5)  # the imports
    work, before = prepare(scale), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times_s = []
    while sum(times_s) < 0.3:
        start_s = time.process_time()
        work()
        times_s.append(time.process_time() - start_s)
    return min(times_s), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def measure(prepare, scale):
    with ProcessPoolExecutor(1) as process:
        return process.submit(_measure, prepare, scale).result()


def main(words):
    targets = Targets()
    for name, prepare in cases():
        if not words or any(word in name for word in words):
            (small_s, small_mib), (large_s, large_mib) = measure(prepare, 1), measure(prepare, 10)
            cpu, memory = large_s / small_s, large_mib / max(small_mib, LEAST_MIB)
            text = f"{name}: {cpu:.1f}x the CPU ({large_s:.1f} s), {memory:.1f}x the memory ({large_mib:,.0f} MiB)"
            targets.check(text, met=max(cpu, memory) <= MAX_GROWTH)
    if not words or "lag" in words:
        ratio = measure(partial(lagging, 0.1), 1)[0] / measure(partial(lagging, 0), 1)[0]
        targets.check(f"a router's lag of 0.1 s: {ratio:.1f}x the CPU", met=ratio <= MAX_GROWTH)
    targets.finish()


if __name__ == "__main__":
    main(sys.argv[1:])
