"""Published runs of newer models and GPUs (`truth/e2e_modern.csv`) as measured runs."""

import random
import re
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from accuracy.published import ROUNDS, PublishedRun, scaled_to, sharegpt_lengths, split_of
from kvsim.calibration.runs import MeasuredRun, uniform_lengths, unshared_trace
from kvsim.engines.acceptance import rate_for
from kvsim.engines.command import parse_command
from kvsim.hardware.checkpoints import known_model
from kvsim_traces.trace import Trace

GPUS = ("h100", "h200", "b200", "a100")

_UNLABELLED_VERSIONS = {"sglang": "0.5.9", "vllm": "0.11.0"}
"""The releases of the time at which the runs that name none were made."""


def read_modern(
    data: Path, where: str | None = None, *, deployments: bool = False
) -> tuple[list[PublishedRun], dict[str, str]]:
    """The runs on GPUs that have a profile, and why each of the others on those GPUs cannot be replayed, by id.

    They are the plain replicas, or with `deployments` all the others. Of those, only InferenceX's speculation on one
    replica is fitted. `where` is a pandas query that keeps only some rows.
    """
    table = pd.read_csv(data / "truth" / "e2e_modern.csv", dtype={"engine_version": str})
    table = table[table.gpu.isin(GPUS)].fillna({"engine_version": "", "flags": ""})
    runs, left_out = [], {}
    for row in (table.query(where) if where else table).itertuples():
        if bool(features(row)) != deployments:
            continue
        if pd.isna(row.serve):
            left_out[str(row.id)] = "its command is not published"
        elif not known_model(str(parse_command(_command(row)).model)):  # a hub would make results depend on the network
            left_out[str(row.id)] = "the model is not in the catalogue"
        else:
            may_be_fitted = not deployments or (row.source == "inferencex" and features(row) == ["speculation"])
            runs.append(PublishedRun(row, _measured_run(row), split_of(row) if may_be_fitted else "unseen"))
    return runs, left_out


def features(row: Any) -> list[str]:
    used = {
        "disaggregation": pd.notna(row.prefill_workers),
        "speculation": pd.notna(row.speculation),
        "DP attention": row.dp > 1 or "--enable-dp-attention" in str(row.serve),
        "pipeline parallelism": row.pp > 1,
        "context parallelism": "--decode-context-parallel-size" in str(row.serve),
    }
    return [name for name, is_used in used.items() if is_used]


def _measured_run(row: Any) -> MeasuredRun:
    trace = unshared_trace(row.id, _lengths(row))
    if pd.notna(row.request_rate) and pd.isna(row.concurrency):
        trace = _at_rate(trace, row.request_rate)
    return MeasuredRun(
        serve=_command(row),
        trace=trace,
        measured_s=_measured_s(row, sum(request.output_tokens for request in trace.requests) / len(trace.requests)),
        concurrency=int(row.concurrency) if pd.notna(row.concurrency) else None,
        engine_version=_version(row),
        other_settings=_other_settings(row),
    )


def _other_settings(row: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if pd.notna(row.prefill_workers):
        settings = {"replicas": int(row.decode_workers), "prefill_replicas": int(row.prefill_workers)}
        settings["prefill_serve"] = _with_model(row, row.serve_prefill)
    if stated := re.search(r"draft_tokens=(\d+).*acceptance_length=([\d.]+)", str(row.speculation)):
        settings["accept_rate"] = rate_for(float(stated[2]), int(stated[1]))
    return settings


def _with_model(row: Any, command: str) -> str:
    """Disaggregated commands are published without one."""
    model = "nvidia/DeepSeek-R1-0528-NVFP4" if row.model == "deepseek-r1-fp4" else row.model
    return command if parse_command(command).model else f"{command} --model-path {model}"


def _lengths(row: Any) -> list[list[int]]:
    requests = int(row.requests) if pd.notna(row.requests) else ROUNDS * int(row.concurrency)
    if row.workload == "sharegpt":
        return sharegpt_lengths(requests, row.input_tokens, row.output_tokens)
    if row.workload == "random_0":
        draw = random.Random(0).random
        prompts, outputs = (
            scaled_to([draw() for _ in range(requests)], mean) for mean in (row.input_tokens, row.output_tokens)
        )
        return [list(pair) for pair in zip(prompts, outputs, strict=True)]
    return uniform_lengths(requests, row.input_tokens, row.output_tokens, 0.8 if row.workload == "random_0.8" else 1)


def _at_rate(trace: Trace, rate_per_s: float) -> Trace:
    requests = [replace(request, arrival_s=number / rate_per_s) for number, request in enumerate(trace.requests)]
    return Trace(name=trace.name, requests=requests)


def _measured_s(row: Any, output_tokens: float) -> dict[str, float]:
    if "guidellm" in row.flags:  # its times per token are known to be wrong
        return {"e2e": row.e2e_mean_s}
    ttft_s, tpot_s = row.ttft_mean_ms / 1e3, row.tpot_mean_ms / 1e3
    # In a burst, short outputs have the longest TPOTs, so the mean E2E follows from the mean gap between tokens.
    gap_s = row.itl_mean_ms / 1e3 if row.workload == "sharegpt" and row.load == "burst" else tpot_s
    e2e_s = row.e2e_mean_s if pd.notna(row.e2e_mean_s) else ttft_s + gap_s * (output_tokens - 1)
    return {"ttft": ttft_s, "tpot": tpot_s, "e2e": e2e_s}


def _version(row: Any) -> str:
    return str(row.engine_version or _UNLABELLED_VERSIONS[row.engine])


def _command(row: Any) -> str:
    command = _with_model(row, row.serve)
    release = tuple(map(int, _version(row).split(".")[:2]))
    if row.engine == "vllm" and release < (0, 14) and "--async-scheduling" not in command:
        command += " --no-async-scheduling"  # it became the default in 0.14
    return command
