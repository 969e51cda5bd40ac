"""Options and workloads as Python and the command line take them."""

import inspect
import json

import pandas as pd
import pytest

import kvsim
from kvsim.experiments.keywords import OneEach
from kvsim.experiments.settings import Settings
from kvsim_traces.options import TraceOptions
from kvsim_traces.tools import _Options
from kvsim_validate.options import LiveOptions, VerdictOptions


def test_type_checkers_know_exactly_the_settings():
    assert OneEach.__origin__.__optional_keys__ == set(Settings.__struct_fields__)


def test_type_checkers_know_exactly_the_trace_options():
    assert _Options.__optional_keys__ == set(TraceOptions.__struct_fields__)


@pytest.mark.parametrize(
    "name", ["run", "compare", "sweep", "plan", "explain", "hitrate", "check", "validate", "serve"]
)
def test_help_and_completion_show_the_settings(name):
    function = getattr(kvsim, name)
    assert "server_log" in inspect.signature(function).parameters
    assert "server_log: The engine's start-up log" in function.__doc__


def test_the_harness_shows_its_own_options():
    assert {*LiveOptions.__struct_fields__} <= set(inspect.signature(kvsim.serve).parameters)
    own = {*LiveOptions.__struct_fields__, *VerdictOptions.__struct_fields__}
    assert own <= set(inspect.signature(kvsim.validate).parameters)


def test_a_frame_runs_as_the_same_table_in_a_file_does(tmp_path):
    times = pd.to_datetime("2026-01-01") + pd.to_timedelta([0, 0.01, 4], "s")
    frame = pd.DataFrame(
        {"timestamp": times, "prompt_tokens": [900, 50, 70], "output_tokens": 5, "tenant": list("aba")}
    )
    frame.to_csv(tmp_path / "log.csv", index=False)
    assert kvsim.run(frame).requests.equals(kvsim.run(tmp_path / "log.csv").requests)
    with pytest.raises(kvsim.InputError, match="DataFrame"):
        kvsim.run(frame.assign(prompt_tokens=-1))


def test_a_dict_is_a_generator():
    spelled = kvsim.run("chat", generator="requests=30,tenants=2").requests
    assert kvsim.run("chat", generator={"requests": 30, "tenants": 2}).requests.equals(spelled)
    assert kvsim.run({"kind": "sessions", "requests": 12}).summary["requests"] == 12
    with pytest.raises(kvsim.InputError, match="requests"):
        kvsim.run({"kind": "sessions", "reqests": 12})


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (["--seed", 1, "--seed", 2], "--seed is given 2 times"),
        (["--router", "lmetric"], "--router has no effect"),
        (["--serve", "vllm serve Qwen/Qwen3-8B"], "pool"),
    ],
)
def test_no_option_is_dropped_in_silence(cli, options, warning):
    done = cli("run", "w1-a", "--limit", 5, "--warmup", 0, "--json", *options)
    assert warning in done.stderr
    assert json.loads(done.stdout)["requests"] == 5


def test_help_is_grouped_and_many_arms_fit_a_terminal(cli):
    assert all(f"\n{group}:" in cli("run", "--help").stdout for group in ("Deployment", "Reading a trace"))
    arms = [word for policy in ("stock", "peek", "smith", "vtc", "lpm") for word in ("--policy", policy)]
    lines = cli("compare", "chat", "--limit", 30, *arms).stdout.splitlines()
    assert sum(line.startswith(("peek ", "lpm ")) for line in lines) >= 2
    assert max(len(line) for line in lines if line.startswith("---")) <= 100
