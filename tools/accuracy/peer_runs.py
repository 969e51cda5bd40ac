"""Running aisimulate on published runs, and keeping what it predicts."""

import json
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from accuracy.peer_config import UnsupportedError, attempts, peer_config
from accuracy.peer_worker import MOST_CPU_S
from accuracy.published import PublishedRun
from kvsim.cli.console import progress_bar
from kvsim_traces.output import staged

FIGURES = {"ttft": "mean_ttft_ms", "tpot": "mean_tpot_ms", "e2e": "mean_e2e_latency_ms"}
_COLUMNS = ["id", *(f"{metric}_s" for metric in FIGURES), "fallback", "refusal"]
_REASONS = {
    "does not support FP8 tensor-core": "it does not model FP8 weights on the A100",
    "EmpiricalNotImplementedError": "it has no table for one of the kernels",
    "no KV budget": "it finds no room for KV",
}
"""Short forms of the peer's messages, by words in them."""
_Ask = Callable[[dict[str, Any]], dict[str, Any]]


def read_predictions(path: Path) -> pd.DataFrame:
    return pd.read_csv(path) if path.exists() else pd.DataFrame(columns=_COLUMNS)


def predict_missing(runs: Sequence[PublishedRun], python: Path, path: Path) -> None:
    """Adds a row to `path` for each run that has none. `python` is that of the peer's environment."""

    def tables(published: PublishedRun) -> tuple[str, str]:
        return published.row.gpu, published.row.engine

    rows = read_predictions(path).to_dict("records")
    done = {row["id"] for row in rows}
    missing = sorted((run for run in runs if run.row.id not in done), key=lambda run: (tables(run), run.row.model))
    with tempfile.TemporaryDirectory() as folder, progress_bar("Running the peer") as progress:
        for _, group in groupby(missing, tables):  # a process for each, since it keeps every table that it has read
            for row in _predict_all(deque(group), python, Path(folder)):
                rows.append(row)
                with staged(path, overwrite=True) as scratch:
                    table = pd.DataFrame(rows, columns=_COLUMNS).sort_values("id")
                    table.to_csv(scratch, index=False, float_format="%.4g")
                if progress:
                    progress(len(rows) - len(done), len(missing))


def _predict_all(runs: deque[PublishedRun], python: Path, folder: Path) -> Iterator[dict[Any, Any]]:
    while runs:
        try:
            with _worker(python, folder) as ask:
                while runs:
                    published = runs.popleft()
                    yield {"id": published.row.id, **_predict(published, ask, folder / "trace.jsonl")}
        except TimeoutError:
            yield {"id": published.row.id, "refusal": f"we stopped it after {MOST_CPU_S} CPU-seconds"}


@contextmanager
def _worker(python: Path, folder: Path) -> Iterator[_Ask]:
    command = [str(python.absolute()), "-I", str(Path(__file__).with_name("peer_worker.py"))]
    pipe, log_path = subprocess.PIPE, folder / "log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, cwd=folder) as process,
    ):

        def ask(config: dict[str, Any]) -> dict[str, Any]:
            assert process.stdin and process.stdout
            print(json.dumps(config), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                if process.wait() == -signal.SIGXCPU:
                    raise TimeoutError
                raise SystemExit(f"The peer stopped. Run this again to resume.\n{log_path.read_text()[-2000:]}")
            return dict(json.loads(line))

        yield ask


def _predict(published: PublishedRun, ask: _Ask, trace_file: Path) -> dict[Any, Any]:
    try:
        config = peer_config(published, trace_file)
    except UnsupportedError as error:
        return {"refusal": str(error)}
    for fallback, attempt in attempts(config):
        outcome = ask(attempt)
        if outcome.get("completed_requests") == len(published.run.trace.requests):
            return {f"{metric}_s": outcome[key] / 1e3 for metric, key in FIGURES.items()} | {"fallback": fallback}
    message = outcome.get("refusal", "it did not complete every request")
    return {"refusal": next((reason for words, reason in _REASONS.items() if words in message), message)}
