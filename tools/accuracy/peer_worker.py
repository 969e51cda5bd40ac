"""Runs in aisimulate's own environment: each line of input is a configuration, and each of output its outcome.

It calls what `aisimulate predict` calls, in one process, so that the peer's tables are loaded once.
"""

import json
import resource
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

MOST_CPU_S = 30
"""Of one run. The system then ends this process, since the peer's native code cannot be interrupted."""


def predict(config: dict[str, Any]) -> dict[str, Any]:
    if config["engine"]["model"] not in import_module("aisimulate_core.sdk.common").DefaultHFModels:
        return {"refusal": "the model's config is not bundled"}  # it would go to the network for it
    checked = import_module("aisimulate.config.cli").CorePredictionConfig.model_validate(config)
    factory = import_module("aisimulate.stack").resolve_runner_factory("engine")
    result = import_module("aisimulate.predict").run_prediction(checked, stack="engine", runner_factory=factory)
    return dict(result.summary)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard_limit_s = resource.getrlimit(resource.RLIMIT_CPU)
    for line in sys.stdin:
        resource.setrlimit(resource.RLIMIT_CPU, (round(time.process_time()) + MOST_CPU_S, hard_limit_s))
        try:
            with redirect_stdout(sys.stderr):
                outcome = predict(json.loads(line))
        except Exception as error:  # whatever it was, it is the peer's answer for this run
            outcome = {"refusal": str(error)}
        print(json.dumps(outcome, default=str), flush=True)
