"""The cost of loading Mooncake's conversation trace, and a million rows like it.

Usage: python benchmarks/read_traces.py PATH/conversation_trace.jsonl
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from measuring import write_copies

from kvsim_traces.workload import load_workload

ROWS = 1_000_000
MAX_RATIO_TO_JSON = 1.2
MAX_GIB = 0.6


def cpu_s(work):
    start_s = time.process_time()
    work()
    return time.process_time() - start_s


def main(source):
    lines = source.read_text().splitlines()
    pairs = [(cpu_s(lambda: load_workload(source)), cpu_s(lambda: list(map(json.loads, lines)))) for _ in range(7)]
    load_s, json_s = map(min, zip(*pairs, strict=True))
    print(f"{len(lines):,} rows: {load_s:.2f} CPU-s, {load_s / json_s:.1f} times json.loads alone")
    with tempfile.TemporaryDirectory() as folder:
        big = write_copies(source, Path(folder) / "million.jsonl", ROWS)
        big_s = cpu_s(lambda: load_workload(big))
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"{ROWS:,} rows: {big_s:.0f} CPU-s, {peak_gib:.2f} GiB at the peak")
    if load_s / json_s > MAX_RATIO_TO_JSON or peak_gib > MAX_GIB:
        sys.exit(f"Over the targets of {MAX_RATIO_TO_JSON} times json.loads and {MAX_GIB} GiB.")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
