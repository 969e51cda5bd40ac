"""Whole steps of a running vLLM on B300s (`calibration/b300`), priced with the B200's kernels.

The two GPUs have the same bandwidth and 16-bit FLOP/s. The files sum lengths over a step, so only steps with at most
one prefill are used. The mixtures of experts are left out: many of their prefills report less time than a decode.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from kvsim.calibration.solver import Floats
from kvsim.clock import to_s
from kvsim.hardware.costs import StepCosts
from kvsim.hardware.deployment import deploy
from kvsim.hardware.profile import Profile

_WARMING_UP_US = 1e6


class PublishedSteps:
    def __init__(self, data: Path, tp: int) -> None:
        steps = pd.read_csv(data / "calibration/b300/vllm/forward_passes" / f"qwen3-32b_tp{tp}_dp1_ep1.csv")
        steps = steps[(steps.prefills <= 1) & (steps.latency_us < _WARMING_UP_US)]
        sizes = [steps.new_tokens, steps.cached_tokens // 2048, steps.decodes]
        # The middle one of each size, so that the many like decodes do not outvote the rest.
        alike = steps.sort_values("latency_us").groupby([np.frexp(size)[1] for size in sizes])
        self.steps, self.typical = steps, pd.concat([group.iloc[[len(group) // 2]] for _, group in alike])
        self._deployment = deploy(engine="vllm", model="Qwen/Qwen3-32B", gpu="b200", tp=tp, engine_version="0.20.1")

    def log_ratios(self, profile: Profile, *, typical: bool = True) -> Floats:
        costs = StepCosts(replace(self._deployment, gpu=profile), overlap=True, prefix_caching=True)
        steps = self.typical if typical else self.steps
        columns = steps[["prefills", "new_tokens", "cached_tokens", "decodes", "decode_context_tokens"]]
        prices_s = [
            to_s(costs.step_ps([(new, cached)] * prefills, _contexts(decodes, context)))
            for prefills, new, cached, decodes, context in columns.to_numpy().tolist()
        ]
        ratios: Floats = np.log(np.array(prices_s) * 1e6 / steps.latency_us.to_numpy())
        return ratios


def _contexts(decodes: int, tokens: int) -> Sequence[int]:
    return [tokens // max(decodes, 1) + 1] * decodes
