"""Published single-replica runs (`truth/e2e.csv`) as measured runs, and which of them the shipped profiles saw."""

import random
import re
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from kvsim.calibration.runs import MeasuredRun, uniform_lengths, unshared_trace

FITTED_WORKLOADS = {
    "inferencex": {(1024, 1024)},
    "gpustack": {(128, 4), (2000, 100), (32000, 100), (230, 220)},
    "sglang-cookbook": {(1000, 1000)},
    "nvidia": {
        (1024, 128),
        (2048, 512),
        (4096, 256),
        (4096, 1024),
        (1000, 500),
        (2000, 100),
        (4000, 1000),
        (8000, 100),
    },
}
"""(prompt, output) lengths by source. Every other workload is unseen, with all its models, GPUs and loads."""

ROUNDS = 10  # requests per client where the source gives no count, as in the sources that do
_SHAREGPT_GAMMA_SHAPE = 0.8
_SHAREGPT_MAX_TOKENS = 1024


class PublishedRun(NamedTuple):
    row: Any
    run: MeasuredRun
    split: str
    """Its workload is `fitted` or `unseen`, or its engine is too old to belong with either."""


def read_published(data: Path) -> tuple[list[PublishedRun], dict[str, str]]:
    """The vLLM and SGLang runs that can be replayed, and why each of the others cannot, by id."""
    table = pd.read_csv(data / "truth" / "e2e.csv", dtype={"engine_version": str})
    table = table[table.engine.isin(["vllm", "sglang"]) & (table.source != "llm-d")]
    text = ["engine_version", "engine_settings", "weight_dtype", "flags"]
    table[text] = table[text].fillna("")
    runs, left_out = [], {}
    for row in table.itertuples():
        if "suspect" in str(row.flags):
            left_out[str(row.id)] = "marked implausible in the data"
        else:
            runs.append(PublishedRun(row, _measured_run(row), split_of(row)))
    return runs, left_out


def split_of(row: Any) -> str:
    if row.source == "argonne":
        return "vLLM of 2024"
    shapes = FITTED_WORKLOADS.get(row.source, set())
    if row.source == "gpustack":  # it gives mean lengths, which differ a little from run to run
        fitted = any(abs(row.input_tokens / prompt - 1) < 0.02 for prompt, _ in shapes)
    elif row.source == "sglang-cookbook":  # it gives the means of lengths that were drawn up to those of its command
        fitted = (
            row.workload == "random_0" and (_drawn_up_to(row.input_tokens), _drawn_up_to(row.output_tokens)) in shapes
        )
    else:
        fitted = (row.input_tokens, row.output_tokens) in shapes
    return "fitted" if fitted else "unseen"


def _drawn_up_to(mean_tokens: float) -> float:
    return round(2 * mean_tokens, -3)


def has_command(row: Any) -> bool:
    return hasattr(row, "serve") or bool(row.engine_settings)


def is_doubtful(row: Any) -> bool:
    """Runs that seem not to be what their row says. They steer no fit, but they count in the reported error."""
    # These read the weights at about half of an H100 SXM's bandwidth, as a PCIe card would.
    if row.source == "gpustack" and row.architecture == "qwen3-32b" and row.gpu == "h100":
        return True
    # These decode half as slowly again as the timed kernels do, and as the other engine does on the same GPUs.
    if (row.source, row.engine) == ("gpustack", "vllm") and "DeepSeek-R1" in row.model:
        return True
    # These wait up to 20 times as long for a first token as the same settings do on the later releases.
    if row.source == "inferencex" and "v0.5.3rc1" in row.engine_settings:
        return True
    # These slow down with the context several times faster than any timed attention kernel does.
    if row.source == "sglang-cookbook" and ("-backend triton" in row.serve or row.architecture == "kimi-k2"):
        return True
    # With as few as four requests, a step of these takes longer than reading every expert's weights would.
    if (row.source, row.engine, row.architecture) == ("nvidia", "vllm", "qwen3-235b-a22b"):
        return True
    # These finish prompts faster than NVIDIA's own kernel timings allow, as prefix hits would.
    return (row.source, row.engine, row.weight_dtype) == ("nvidia", "vllm", "fp8") and pd.isna(row.ep)


def _measured_run(row: Any) -> MeasuredRun:
    concurrency = int(row.concurrency) if row.load == "closed" else None
    requests = int(row.requests) if pd.notna(row.requests) else ROUNDS * int(row.concurrency)
    if row.workload == "sharegpt":
        lengths = sharegpt_lengths(requests, row.input_tokens, row.output_tokens)
    else:
        range_ratio = 0.8 if row.workload == "random_0.8" else 1
        lengths = uniform_lengths(requests, row.input_tokens, row.output_tokens, range_ratio)
    if row.load == "batch":
        measured_s = {"duration": row.duration_s}
    else:
        ttft_s, tpot_s = row.ttft_mean_ms / 1e3, row.tpot_mean_ms / 1e3
        measured_s = {"ttft": ttft_s, "tpot": tpot_s}
        if row.workload == "sharegpt" and row.load == "burst":
            # Short outputs have the longest TPOTs here, so the mean E2E follows from the mean gap between tokens.
            tpot_s = row.itl_mean_ms / 1e3
        measured_s["e2e"] = ttft_s + tpot_s * (sum(output for _, output in lengths) / requests - 1)
    return MeasuredRun(
        serve=_command(row),
        trace=unshared_trace(row.id, lengths),
        measured_s=measured_s,
        concurrency=concurrency,
        engine_version=_version(row),
    )


def sharegpt_lengths(requests: int, input_tokens: float, output_tokens: float) -> list[list[int]]:
    """ShareGPT's lengths are not published with the runs: these are long-tailed, with the published means."""

    def skewed(mean_tokens: float, seed: int) -> list[int]:
        draw = random.Random(seed).gammavariate
        drawn = [min(draw(_SHAREGPT_GAMMA_SHAPE, mean_tokens), _SHAREGPT_MAX_TOKENS) for _ in range(requests)]
        return scaled_to(drawn, mean_tokens)

    return [list(pair) for pair in zip(skewed(input_tokens, seed=0), skewed(output_tokens, seed=1), strict=True)]


def scaled_to(drawn: list[float], mean_tokens: float) -> list[int]:
    scale = mean_tokens * len(drawn) / sum(drawn)
    return [max(round(tokens * scale), 4) for tokens in drawn]


def _version(row: Any) -> str:
    """InferenceX's unlabelled runs date from vLLM 0.10.2, and Argonne's from 2024."""
    return str(row.engine_version or {"inferencex": "0.10.2", "argonne": "0.5.0"}[row.source])


def _command(row: Any) -> str:
    """The published command, or the engine's defaults with what the row states."""
    command = str(row.engine_settings)
    if row.source != "gpustack":
        launcher = "vllm serve" if row.engine == "vllm" else "python -m sglang.launch_server --model-path"
        flags = re.sub(r"^\w+=\S+ ", "", command)
        command = f"{launcher} {row.model} --tensor-parallel-size {row.tp} {flags}"
        if row.weight_dtype.startswith("fp8"):
            command += " --quantization fp8"
        if row.ep > 1:
            command += " --enable-expert-parallel"
    release = tuple(map(int, _version(row).split(".")[:2]))
    if row.engine == "vllm" and release < (0, 14) and "--async-scheduling" not in command:
        command += " --no-async-scheduling"  # it became the default in 0.14
    return command
