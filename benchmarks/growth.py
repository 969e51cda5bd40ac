"""Ten times the work must cost at most twelve times the CPU and memory, in every direction and for every policy.

Each case runs in a process of its own, and is timed without Python's start-up. A shared machine's speed drifts, so the
small run is repeated on the same core while the large one lasts.
Usage: python benchmarks/growth.py [WORD ...]

It runs the cases whose names have all of the words. The parts are turns, queue, replicas, pool, hitrate, explain and
lag, so `queue smith` runs one policy.
"""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

from measuring import Targets, keep_to_one_core

import kvsim
from policies import all_at_once, one_system_prompt

MAX_GROWTH = 12
MAX_LAG_COST = 2
LEAST_MIB = 10  # below this, the allocator decides
SMALL_NICENESS = 5  # the small run then has a quarter of the core
NAMES = {kind: [policy["name"] for policy in listed] for kind, listed in kvsim.list_policies().summary.items()}
OTHER_ORDERS = ("clpm:group_major=true", "lpm:fallback_above=none", "hrrn:fallback_above=none")
OTHER_FLEETS = {
    "kv-cost on sglang": {"router": "kv-cost", "engine": "sglang"},
    "kv-cost with a stale view": {"router": "kv-cost", "router_lag_s": 0.1},
    "kv-cost under an eviction policy": {"router": "kv-cost", "eviction": "lfu"},
    "scorers:estimated=true": {"router": "scorers:estimated=true"},
}
KNOWN_OVER = {
    "queue: smith": (14, "it ranks the queue anew each time that the mean wait has grown by a fifth, which is n log n"),
    "queue: hrrn:fallback_above=none": (45, "each cycle steps over the deferred siblings, which gather at its head"),
    "replicas: kv-cost under an eviction policy": (45, "a policy's next victims are unknown, so full pools are asked"),
    "turns: under an eviction policy": (60, "each earlier turn is a prefix of its own, which every release changes"),
    "turns: with a host tier": (100, "the tier keeps an entry for each turn, and each request refreshes them all"),
    "turns: with cache-aware routing": (100, "the router ages each turn apart, and each request refreshes them all"),
}
"""What is known to miss the target: the growth in CPU at which it counts as a new miss, and why it is over."""
OTHER_SESSIONS = {
    "under an admission policy": {"admission": "lpm"},
    "under an eviction policy": {"eviction": "lfu"},
    "with a host tier": {"host_tier": "64GiB"},
    "with cache-aware routing": {"router": "cache-aware", "replicas": 2},
    "with kv-cost routing": {"router": "kv-cost", "replicas": 2},
    "of a hybrid model": {"model": "openai/gpt-oss-20b"},
}

run = partial(kvsim.run, expected_error=False)  # near saturation, that would be a second simulation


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


def groups_and_conversations(rng, number):
    """Half are in groups of ten that share nothing else, and half are behind one system prompt."""
    return [(f"group-{number // 20}", 512)] if number % 2 else one_system_prompt(rng, number // 2)


def queue(scale, **settings):
    return partial(run, all_at_once(groups_and_conversations, 2000 * scale), kv_tokens=16_384, **settings)


def fleet(scale, **settings):
    """Most replicas are busy, and the pools are so small that they soon evict."""
    generator = f"requests={1200 * scale},rate_per_s={30 * scale},think_s=2"
    return partial(run, "chat", generator=generator, replicas=80 * scale, kv_tokens=9000, **settings)


def pool(command, workload, scale, **settings):
    size = {"capacity_tokens" if command is kvsim.hitrate else "kv_tokens": 40_000 * scale}
    return partial(command, workload, generator=f"requests={1000 * scale}", **size, **settings)


def cases():
    for command in (kvsim.run, kvsim.explain, kvsim.hitrate):
        yield f"turns: {command.__name__}", partial(long_sessions, command)
    for command in (kvsim.run, kvsim.explain):
        yield f"turns: {command.__name__} on sglang", partial(long_sessions, command, engine="sglang")
    for name, settings in OTHER_SESSIONS.items():
        yield f"turns: {name}", partial(long_sessions, run, **settings)
    yield "turns: reading ShareGPT", partial(sharegpt, kvsim.trace_stats)
    for name in (*NAMES["admission"], *OTHER_ORDERS):
        for engine in ("vllm", "sglang"):
            yield f"queue: {name} on {engine}", partial(queue, policy=name, engine=engine)
    for name, settings in ({name: {"router": name} for name in NAMES["routing"]} | OTHER_FLEETS).items():
        yield f"replicas: {name}", partial(fleet, **settings)
    for name in NAMES["eviction"]:
        yield f"pool: {name}", partial(pool, run, "chat", eviction=name)
    for name in ("s3-fifo", "tail-lru"):
        yield f"hitrate: {name}", partial(pool, kvsim.hitrate, "chat", eviction=name)
    yield "explain: rag", partial(pool, kvsim.explain, "rag")


def lagging(engine, lag_s):
    return partial(run, "agents", engine=engine, replicas=4, router="kv-cost", router_lag_s=lag_s)


def _measure(prepare, is_small, ready, done, results):
    """It sends the mean CPU seconds, and the MiB by which the peak rose."""
    try:
        work, times_s = prepare(), []
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        os.nice(SMALL_NICENESS * is_small)
        ready.wait()
        while not times_s or (is_small and not done.is_set()):
            start_s = time.process_time()
            work()
            times_s.append(time.process_time() - start_s)
            if len(times_s) == 1:
                risen = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        results.put((is_small, fmean(times_s), risen / (2**20 if sys.platform == "darwin" else 2**10)))
    except BaseException:
        ready.abort()
        raise
    finally:
        done.set()


def compare(small, large):
    """The large work's CPU seconds and MiB, and each of those over the small work's."""
    context = multiprocessing.get_context("fork")
    shared = context.Barrier(2), context.Event(), (results := context.SimpleQueue())
    processes = [context.Process(target=_measure, args=(one, one is small, *shared)) for one in (small, large)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("A case failed.")
    (_, large_s, large_mib), (_, small_s, small_mib) = sorted(results.get() for _ in processes)
    return large_s, large_mib, large_s / small_s, large_mib / max(small_mib, LEAST_MIB)


def main(words):
    chosen = [(name, prepare) for name, prepare in cases() if all(word in name for word in words)]
    lags = [engine for engine in ("vllm", "sglang") if all(word in f"lag: {engine}" for word in words)]
    if not chosen and not lags:
        sys.exit(f"No case has all of those words.\n\n{__doc__}")
    targets = Targets()
    keep_to_one_core()
    for engine in ("vllm", "sglang"):  # the imports
        run("chat", limit=5, engine=engine, policy="peek")
    kvsim.explain("chat", limit=5), kvsim.hitrate("chat", limit=5)
    for name, prepare in chosen:
        cpu_s, mib, cpu, memory = compare(partial(prepare, 1), partial(prepare, 10))
        text = f"{name}: {cpu:.1f}x the CPU ({cpu_s:.1f} s), {memory:.1f}x the memory ({mib:,.0f} MiB)"
        allowed, reason = KNOWN_OVER.get(name.partition(" on ")[0], (MAX_GROWTH, ""))
        if MAX_GROWTH < cpu <= allowed and memory <= MAX_GROWTH:
            print(f"OVER   {text}, as known: {reason}", flush=True)
        else:
            targets.check(text, met=cpu <= MAX_GROWTH and memory <= MAX_GROWTH)
    for engine in lags:
        ratio = compare(partial(lagging, engine, 0), partial(lagging, engine, 0.1))[2]
        targets.check(f"lag: 0.1 s on {engine} takes {ratio:.2f}x the CPU", met=ratio <= MAX_LAG_COST)
    targets.finish()


if __name__ == "__main__":
    main(sys.argv[1:])
