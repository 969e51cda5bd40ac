"""`make profiles`: refit the shipped profiles. Usage: python -m accuracy.refit H100_DATA MODERN_DATA"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from accuracy.kernels import with_fitted_kernels
from accuracy.modern import GPUS, features, read_modern
from accuracy.published import PublishedRun, has_command, is_doubtful, read_published
from accuracy.serving_fit import Evidence, Factors, ServingFit, with_factors
from accuracy.steps import PublishedSteps
from kvsim.calibration.run_fit import estimated_log_ratios
from kvsim.calibration.schedule import RecordedSchedule
from kvsim.hardware.profile import SHIPPED, Profile, load_profile
from kvsim_traces.output import staged

SOURCES = [
    "Kernels: fitted to the tables of NVIDIA AIConfigurator 0.12.0 and AISimulate 0.13.0, Apache-2.0",
    "Elementwise operations: fitted to Vidur's H100 timings (Microsoft), MIT",
    "Serving: fitted to runs published by NVIDIA, InferenceX, GPUStack and the SGLang Cookbook, Apache-2.0",
    "Launches on Blackwell: fitted also to the forward passes of NVIDIA AIConfigurator, Apache-2.0",
]

FACTORS_FILE = Path(__file__).with_name("factors.json")
"""What the last fit found, from which `accuracy.unseen_models` starts."""

_ROUNDS = 5
_WEIGHTS = {"tpot": 2, "e2e": 1, "ttft": 1.4}
_WEIGHT_OF_STEPS = 8
# How a closed loop's time splits into TTFT and TPOT depends on settings; without them, only the sum is known.
_WEIGHTS_WITHOUT_COMMAND = {"tpot": 0, "e2e": 1, "ttft": 0}

Profiles = dict[str, Profile]
Recorded = tuple[PublishedRun, RecordedSchedule]


def read_replicas(h100_data: Path, modern_data: Path) -> list[PublishedRun]:
    """The runs of one scheduler, whose steps can be priced again."""
    speculating = read_modern(
        modern_data, "speculation.notna() and dp == 1 and prefill_workers.isna()", deployments=True
    )
    runs = [*read_published(h100_data)[0], *read_modern(modern_data)[0]]
    return runs + [run for run in speculating[0] if features(run.row) == ["speculation"]]


def steers_the_fit(published: PublishedRun) -> bool:
    return published.split == "fitted" and not is_doubtful(published.row)


def record(published: Sequence[PublishedRun], profiles: Profiles) -> list[Recorded]:
    return [(each, RecordedSchedule(each.run, profiles[each.row.gpu])) for each in published]


def evidence(recorded: Sequence[Recorded], modern_data: Path) -> Iterator[Evidence]:
    """One publisher's runs of one model err together, so each counts for less, the more there are."""
    groups = defaultdict(list)
    for (row, _, _), schedule in recorded:
        weights = _WEIGHTS if has_command(row) else _WEIGHTS_WITHOUT_COMMAND
        groups[row.architecture, row.gpu, row.engine, row.source].append((schedule, weights))
    for (model, gpu, engine, _), group in groups.items():
        each = np.array([weights[metric] for schedule, weights in group for metric in schedule.simulated_s])
        log_ratios = partial(estimated_log_ratios, schedules=[schedule for schedule, _ in group])
        yield Evidence(model, gpu, engine, each / len(group) ** 0.25, log_ratios)
    for tp in (1, 2, 4, 8):
        steps = PublishedSteps(modern_data, tp)
        yield Evidence(
            "qwen3-32b",
            "b300",
            "vllm",
            np.full(len(steps.typical), _WEIGHT_OF_STEPS / len(steps.typical)),
            steps.log_ratios,
        )


def with_b300(profiles: Profiles) -> Profiles:
    return profiles | {"b300": replace(profiles["b200"], name="b300")}


def refit(h100_data: Path, modern_data: Path) -> tuple[Profiles, Factors]:
    tables = h100_data / "calibration", modern_data / "calibration"
    profiles = {gpu: replace(with_fitted_kernels(load_profile(gpu), *tables), sources=SOURCES) for gpu in GPUS}
    fitted = list(filter(steers_the_fit, read_replicas(h100_data, modern_data)))
    factors: Factors = {}
    measurements = list(evidence(record(fitted, profiles), modern_data))
    for _ in range(_ROUNDS):
        factors = ServingFit(with_b300(profiles), measurements, factors).solve()
    return {gpu: with_factors(profile, factors) for gpu, profile in profiles.items()}, factors


def write(profiles: Profiles, factors: Factors) -> None:
    for name, profile in profiles.items():
        with staged(SHIPPED / f"{name}.json", overwrite=True) as scratch:
            scratch.write_bytes(profile.checked().to_json())
    with staged(FACTORS_FILE, overwrite=True) as scratch:
        scratch.write_text(json.dumps({"/".join(key): value for key, value in factors.items()}, indent=0) + "\n")


def read_factors() -> Factors:
    stored = ((name.split("/"), value) for name, value in json.loads(FACTORS_FILE.read_bytes()).items())
    return {(name, engine, machine): value for (name, engine, machine), value in stored}


if __name__ == "__main__":
    write(*refit(Path(sys.argv[1]), Path(sys.argv[2])))
