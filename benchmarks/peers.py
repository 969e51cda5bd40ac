"""kvsim beside other simulators, on Mooncake's conversation trace: ratios of whole-process CPU time and peak memory.

Usage: python benchmarks/peers.py PATH/conversation_trace.jsonl PEERS_VENV [TASK ...]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import KVSIM, MODEL, Targets, cost, keep_to_one_core, side_by_side

LEAST_SPEEDUP = 40
HYBRID = "Qwen/Qwen3.5-35B-A3B"
VLLM = f"vllm serve {MODEL} --max-num-seqs 256 --gpu-memory-utilization 0.90"
VLLM_HYBRID = f"vllm serve {HYBRID} --max-num-seqs 256 --gpu-memory-utilization 0.90 -tp 2 --enable-prefix-caching"
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"""
NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""


def workers(**layout):
    return {"parallelism": {"replicas": 8, **layout}, "scheduler": {"max_sequences": 256}}


class Task(NamedTuple):
    """One deployment, in the words of each simulator."""

    ours: tuple
    theirs: dict


DENSE = {"model": "meta-llama/Meta-Llama-3.1-8B", "backend": "vllm", "workers": {"aggregated": workers()}}
STATES = {"model": HYBRID, "backend": "vllm", "workers": {"aggregated": workers(tensor=2, moe_tensor=2)}}
TASKS = {
    "vllm": Task(("--serve", VLLM), DENSE),
    "sglang": Task(
        ("--serve", f"python -m sglang.launch_server --model-path {MODEL} --max-running-requests 256"),
        DENSE | {"backend": "sglang"},
    ),
    "hybrid": Task(("--serve", VLLM_HYBRID), STATES),
    "speculation": Task(
        ("--serve", f"{VLLM_HYBRID} {MTP}", "--accept-rate", 0.8),
        STATES | {"nextn": 2, "nextn_accepted": 0.8 + 0.8**2},
    ),
    "disaggregation": Task(
        ("--serve", f"{VLLM} {NIXL}", "--prefill-serve", f"{VLLM} {NIXL}", "--prefill-replicas", 8),
        DENSE | {"mode": "disaggregated", "workers": {"prefill": workers(), "decode": workers()}},
    ),
}
# libCacheSim knows nothing of prefixes: it is given each prompt's blocks, last first, as separate objects. Its own
# reader replays them, so that no request passes through Python.
LIBCACHESIM = """
import json, sys
import libcachesim as sim
with open("blocks.txt", "w") as file:
    file.writelines(f"{block + 1}\\n" for line in open(sys.argv[1]) for block in reversed(json.loads(line)["hash_ids"]))
reader = sim.TraceReader("blocks.txt", sim.TraceType.PLAIN_TXT_TRACE, sim.ReaderInitParam(ignore_obj_size=True))
for power in range(13):
    print(sim.LRU(32 << power, hashpower=power + 7).process_trace(reader))
"""


def beside_aisimulate(name, trace, peers, folder, targets):
    ours, theirs = TASKS[name]
    source = {"type": "trace", "paths": [str(trace)], "format": "mooncake", "block_size": 512}
    traffic = {"source": source, "load": {"type": "trace_timestamps"}}
    (folder / "config.yaml").write_text(json.dumps({"traffic": traffic, "engine": theirs | {"hardware": "h100_sxm"}}))
    run = (KVSIM, "run", trace, "--replicas", 8, *ours)
    compiled, plain = (cost(*run, "--json", environment={"KVSIM_COMPILED": form}) for form in "10")
    targets.check(f"{name}: as plain Python, {plain}, with the same results", met=compiled.output == plain.output)

    predict = (peers / "aisimulate", "predict", "--config", "config.yaml", "--output-dir", name)
    own, peer = side_by_side(run, predict, cwd=folder)
    speedup, memory = peer.cpu_s / own.cpu_s, own.peak_mib / peer.peak_mib
    ratios = f"{speedup:.1f} times as fast (at least {LEAST_SPEEDUP}), in {memory:.2f} of the memory"
    targets.check(f"{name}: kvsim {own}; aisimulate {peer}: {ratios}", met=speedup >= LEAST_SPEEDUP and memory < 1)

    summary, report = json.loads(compiled.output), json.loads((folder / name / "prediction.json").read_text())
    completed = summary["completed"], report["completed_requests"]
    e2e = f"mean E2E {summary['e2e_s']['mean']:.2f} and {report['mean_e2e_latency_ms'] / 1e3:.2f} s (simulated)"
    targets.check(f"{name}: they complete {completed[0]:,} and {completed[1]:,}; {e2e}", met=len(set(completed)) == 1)


def beside_cache_simulators(trace, peers, folder, targets):
    options = ("--model", "llama-3.1-8b", "--block-size", 512, "--policies", "lru", "--no-progress")
    rivals = {
        "kvcache-simulator": (peers / "kvcache-simulator", "run", "--trace", trace, *options),
        "libCacheSim": (peers / "python", "-c", LIBCACHESIM, trace),
    }
    for name, rival in rivals.items():
        rounds = [(cost(KVSIM, "hitrate", trace), cost(*rival, cwd=folder)) for _ in range(5)]
        own, peer = map(min, zip(*rounds, strict=True))
        speedup = peer.cpu_s / own.cpu_s
        targets.check(f"LRU curve: kvsim {own}; {name}, 13 sizes, {peer}: {speedup:.1f} times as fast", met=speedup > 1)


def main(trace, peers, tasks):
    targets = Targets()
    keep_to_one_core()
    print(cost(KVSIM, "--version").output.decode(), end="")
    with tempfile.TemporaryDirectory() as folder:
        for name in tasks:
            if name == "hitrate":
                beside_cache_simulators(trace, peers, Path(folder), targets)
            else:
                beside_aisimulate(name, trace, peers, Path(folder), targets)
    targets.finish()


if __name__ == "__main__":
    known = [*TASKS, "hitrate"]
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(known):
        sys.exit(f"{__doc__}\nTasks: {', '.join(known)}")
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute() / "bin", sys.argv[3:] or known)
