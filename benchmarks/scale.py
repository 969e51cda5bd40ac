"""How the whole process grows with the trace: ten Mooncake hours against one, and millions of requests.

Usage: python benchmarks/scale.py PATH/conversation_trace.jsonl [CASE ...]

The case `ten-million` runs only if it is named. It writes 3 GB to the temporary folder, and takes about 20 minutes.
"""

import sys
import tempfile
from pathlib import Path

from measuring import KVSIM, Targets, cost, keep_to_one_core, side_by_side, write_copies

HOUR_REQUESTS = 12_031
CASES = {
    "stock": ("--replicas", 8),
    "peek": ("--replicas", 8, "--policy", "peek"),
    "overload": ("--replicas", 1),  # about 2.4 times what one replica can serve, so the queue grows throughout
    "peek-overload": ("--replicas", 1, "--policy", "peek"),
}
MILLIONS = {"million": (1_000_000, 1), "ten-million": (10_000_000, 8)}  # the requests, and the most GiB


def main(source, cases):
    targets = Targets()
    keep_to_one_core()
    with tempfile.TemporaryDirectory() as folder:
        ten_hours = write_copies(source, Path(folder) / "ten-hours.jsonl", 10 * HOUR_REQUESTS)
        cost(KVSIM, "run", source, "--limit", 10, "--policy", "peek")  # so that no timed run compiles
        for name in (name for name in CASES if name in cases):
            one, ten = side_by_side(*((KVSIM, "run", trace, *CASES[name]) for trace in (source, ten_hours)))
            text = f"{name}: one hour {one}; ten {ten}, {ten.cpu_s / one.cpu_s:.1f} times (at most 12, and 1 GiB)"
            targets.check(text, met=ten.cpu_s <= 12 * one.cpu_s and ten.peak_mib <= 1024)
        for requests, most_gib in (MILLIONS[name] for name in MILLIONS if name in cases):
            spent = cost(
                KVSIM, "run", write_copies(source, Path(folder) / "big.jsonl", requests, speed=8), "--replicas", 64
            )
            text = f"{requests:,} requests on 64 replicas: {spent} (at most {most_gib} GiB)"
            targets.check(text, met=spent.peak_mib <= 1024 * most_gib)
    targets.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else sys.exit(__doc__)), sys.argv[2:] or [*CASES, "million"])
