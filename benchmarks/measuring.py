"""What the benchmarks share: the cost of a whole process, and long traces like Mooncake's."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

KVSIM = Path(sys.executable).with_name("kvsim")
MODEL = "meta-llama/Llama-3.1-8B-Instruct"
_BYTECODE = tempfile.TemporaryDirectory()


class Cost(NamedTuple):
    cpu_s: float
    """User and system time, with that of the process's children."""
    peak_mib: float
    output: bytes

    def __str__(self):
        return f"{self.cpu_s:.2f} CPU-s, {self.peak_mib:,.0f} MiB"


def cost(*command, repeats=1, cwd=None, environment=None):
    """The least of `repeats` runs. Bytecode is kept from one run to the next, as it is in an installed package."""
    environment = {**os.environ, **(environment or {})}
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    if command[0] == KVSIM:
        environment["PYTHONPYCACHEPREFIX"] = _BYTECODE.name
        command += ("--no-expected-error",) * (command[1] == "run")  # near saturation, it would time two runs
    costs = []
    for _ in range(repeats):
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(list(map(str, command)), env=environment, cwd=cwd, stdout=output, stderr=errors)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            errors.seek(0)
            if process.returncode:
                sys.exit(f"{command[0]} failed:\n{errors.read().decode()[-2000:]}")
            peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            costs.append(Cost(usage.ru_utime + usage.ru_stime, peak_mib, output.read()))
    return min(costs)


def keep_to_one_core():
    """All runs then share that core's drift."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def side_by_side(short, long, cwd=None):
    """A shared machine's speed drifts twofold within minutes, so the short run is repeated while the long one lasts."""
    with ThreadPoolExecutor() as pool:
        running, shorts = pool.submit(cost, *long, cwd=cwd), [cost(*short)]
        while not running.done():
            shorts.append(cost(*short))
        return shorts[0]._replace(cpu_s=fmean(spent.cpu_s for spent in shorts)), running.result()


def write_copies(source, out, requests, *, speed=1):
    """Copies of a Mooncake trace, one after another, each with ids of its own."""
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    id_count, span_ms = max(max(row["hash_ids"]) for row in rows) + 1, rows[-1]["timestamp"] + 1
    with out.open("w") as file:
        for index in range(requests):
            copy, place = divmod(index, len(rows))
            row = rows[place]
            ids = [block + copy * id_count for block in row["hash_ids"]]
            timestamp = (row["timestamp"] + copy * span_ms) // speed
            print(json.dumps(row | {"timestamp": timestamp, "hash_ids": ids}), file=file)
    return out


class Targets:
    """Prints each figure against its target, and fails at the end if one was missed."""

    def __init__(self):
        self._missed = 0

    def check(self, text, *, met):
        print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)
        self._missed += not met

    def finish(self):
        sys.exit(f"{self._missed} targets were missed." if self._missed else 0)
