"""The CPU time of one decision of `smith` with 1,000 requests waiting, inside a run.

Usage: python benchmarks/smith.py
"""

import statistics
import sys
import time

import kvsim
from kvsim.policies._admission.smith import Smith
from policies import all_at_once, nothing_shared, one_system_prompt, zipf_groups

MAX_DECISION_S = 2e-3
WAITING = 1000
IN_FLIGHT = WAITING + 300  # the others are running, or in the front end


def decisions_s(shape):
    """The client's cap keeps the queue full. A decision is timed up to its first request, which ranks them all."""
    spent_s = []

    class Timed(Smith):
        def order(self, queue):
            start_s = time.process_time()
            answer = iter(super().order(queue))
            first = [request for _, request in zip(range(1), answer, strict=False)]
            if len(queue) >= WAITING:
                spent_s.append(time.process_time() - start_s)
            yield from first
            yield from answer

    serve = "vllm serve meta-llama/Llama-3.1-8B-Instruct --max-num-seqs 8"
    trace = all_at_once(shape, 2 * WAITING)
    kvsim.run(trace, serve=serve, admission=Timed, eviction="smith", concurrency=IN_FLIGHT, kv_tokens=16_384)
    return spent_s


def main():
    means_s = []
    for shape in (zipf_groups, nothing_shared, one_system_prompt):
        spent_s = decisions_s(shape)
        means_s.append(statistics.mean(spent_s))
        p99_s = statistics.quantiles(spent_s, n=100)[-1]
        print(
            f"{shape.__name__}: mean {means_s[-1] * 1e3:.2f} ms, p99 {p99_s * 1e3:.2f} ms, of {len(spent_s)} decisions"
        )
    if max(means_s) > MAX_DECISION_S:
        sys.exit(f"Over the target of {MAX_DECISION_S * 1e3:g} ms.")


if __name__ == "__main__":
    main()
