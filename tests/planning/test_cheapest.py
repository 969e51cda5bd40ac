import json
import shlex

import pytest

import kvsim
from kvsim.cli.axes import read_axes
from scenarios import NIXL, SGLANG, VLLM

TRAFFIC = {"kind": "prefix-groups", "requests": 150, "groups": 12, "prefix_tokens": 4000, "output_tokens": 30}
QUESTION = {"ttft_s": 0.3, "tpot_s": 0.03, "rate_per_s": 40, "max_gpus": 8, "jobs": 1}
VARY = {"router": ["round-robin", "cache-aware"], "tp": [1, 2]}
PRICES = {"h100": 3.0, "a100": 1.0}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "my log.jsonl"
    kvsim.generate_trace("w1-a", generator={k: v for k, v in TRAFFIC.items() if k != "kind"}, out=path)
    return path


def holds(log, **settings):
    return kvsim.run(log, **settings).summary["attainment"] >= 0.9


def test_the_winner_is_the_cheapest_of_every_fleet_that_holds(log):
    plan = kvsim.plan(log, vary=VARY, price=PRICES, **QUESTION)
    rows = plan.summary["candidates"]
    best = next(row for row in rows if row["holds"])
    shared = {name: best["settings"][name] for name in ("ttft_s", "tpot_s", "time_scale")}
    costs = [
        price * tp * replicas
        for gpu, price in PRICES.items()
        for tp in VARY["tp"]
        for router in VARY["router"]
        for replicas in range(1, 8 // tp + 1)
        if price * tp * replicas <= best["dollars_per_hour"]
        and holds(log, gpu=gpu, tp=tp, router=router, replicas=replicas, **shared)
    ]
    assert best["dollars_per_hour"] == min(costs)
    assert [row["dollars_per_hour"] for row in rows] == sorted(row["dollars_per_hour"] for row in rows)
    run = kvsim.run(log, **best["settings"])
    tokens = run.requests.prompt_tokens.sum() + run.requests.output_tokens.sum()
    dollars = best["dollars_per_hour"] * (run.requests.arrival_s.max() - run.requests.arrival_s.min()) / 3600
    assert best["dollars_per_million_tokens"] == pytest.approx(dollars / tokens * 1e6)


@pytest.mark.parametrize("serve", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_the_default_set_is_pruned_to_the_same_cost_and_invents_no_price(log, serve):
    pruned, whole = (
        kvsim.plan(log, serve=serve, find="cost", exhaustive=e, **QUESTION | {"rate_per_s": 90}) for e in (False, True)
    )
    assert pruned.summary["answer"] == whole.summary["answer"]
    assert len(whole.candidates) > 12 and len(pruned.probes) < len(whole.probes)
    assert whole.candidates["dollars_per_hour"].isna().all()
    assert "$" not in pruned.summary["conclusion"]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"ttft_s": 0.01, "rate_per_s": 1}, "TTFT: prefill"),
        ({"ttft_s": 0.3, "kv_tokens": 6000}, "TTFT: KV memory"),
        ({"ttft_s": 0.3, "serve": f"{VLLM} --max-num-seqs 1"}, "TTFT: queueing"),
        ({"tpot_s": 0.001, "rate_per_s": 20}, "TPOT: decode"),
    ],
)
def test_a_loser_says_which_target_failed_and_why(log, settings, why):
    plan = kvsim.plan(log, **{"vary": {"tp": [1]}, "max_gpus": 1, "rate_per_s": 40, "jobs": 1} | settings)
    assert why in plan.candidates["why"][0]
    assert (plan.summary["answer"], plan.summary["launch"]) == (None, [])


def test_losing_a_replica_and_a_tenants_stricter_target_cost_more(log, tmp_path):
    def gpus(**more):
        return kvsim.plan(log, vary={"tp": [1]}, **QUESTION | {"max_gpus": 16} | more).summary["answer"]["gpus"]

    rows = [json.loads(line) for line in log.read_text().splitlines()]
    log = tmp_path / "tenants.jsonl"
    log.write_text(
        "\n".join(json.dumps(row if "format" in row else row | {"tenant": "ab"[n % 2]}) for n, row in enumerate(rows))
    )
    assert gpus(lose_replica=True) > gpus() > gpus(ttft_s=60, tpot_s=None)
    assert gpus(ttft_s=60, tpot_s=None, tenant_targets="a:ttft_s=0.2") > gpus(ttft_s=60, tpot_s=None)


def test_a_tokens_price_owes_nothing_to_a_warm_up_or_an_idle_tail(log):
    def price(workload, **settings):
        plan = kvsim.plan(workload, ttft_s=1, price={"h100": 2}, vary={"tp": [1]}, jobs=1, **settings)
        return plan.candidates["dollars_per_million_tokens"][0]

    assert price(log, warmup=0, rate_per_s=5) == price(log, warmup=100, rate_per_s=5)
    short, long = (price("chat", generator=f"requests=2,turns=2,think_s={pause_s}") for pause_s in (60, 6000))
    assert short == pytest.approx(long)


def test_an_overloaded_run_is_no_way_to_serve_a_load(log):
    plan = kvsim.plan(log, ttft_s=60, rate_per_s=100, kv_tokens=9000, vary={"tp": [1]}, max_gpus=1, jobs=1)
    assert (plan.summary["answer"], plan.candidates["why"][0]) == (None, "overloaded")


def test_the_bad_end_is_not_overloaded_either(log):
    question = {"ttft_s": 60, "kv_tokens": 9000, "time_scale": 0.2}
    summary = kvsim.plan(log, vary={"tp": [1]}, jobs=1, **question).summary
    replicas, slowdown = (summary["bad_end"][name] for name in ("replicas", "slowdown"))
    enough, fewer = (
        kvsim.run(log, replicas=n, slowdown=slowdown, **question).summary for n in (replicas, replicas - 1)
    )
    assert replicas > summary["answer"]["replicas"]
    assert (enough["overloaded"], fewer["overloaded"], fewer["attainment"]) == (False, True, 1)


def test_a_batch_holds_however_long_its_queue_is(log):
    plan = kvsim.plan(log, ttft_s=600, time_scale=0, kv_tokens=9000, vary={"tp": [1]}, jobs=1)
    assert (plan.summary["answer"]["replicas"], plan.summary["bad_end"]["replicas"]) == (1, 1)


def test_what_the_commands_leave_out_is_named(log):
    serve = f"CUDA_VISIBLE_DEVICES=0 {VLLM} -tp 1 --api-key hunter2"
    summary = kvsim.plan(log, serve=serve, replicas=2, vary={"router": ["lmetric"]}, warmup=0, ttft_s=9, jobs=1).summary
    said, launch = " ".join(summary["warnings"]), " ".join(summary["launch"])
    assert "leaves out --api-key, CUDA_VISIBLE_DEVICES" in said and "as --replicas gives it" in said
    assert "works as lmetric" in launch and "--warmup 0" in launch and "hunter2" not in json.dumps(summary)


def test_both_kinds_of_worker_are_sized(log):
    workers = {"serve": f"{VLLM} {NIXL} -tp 1", "prefill_serve": f"{VLLM} {NIXL} -tp 1"}
    (row,) = kvsim.plan(log, vary={"gpu": ["h100"]}, **workers, **QUESTION | {"max_gpus": 16}).summary["candidates"]
    settings = row["settings"]
    assert holds(log, **settings)
    assert not holds(log, **settings | {"prefill_replicas": settings["prefill_replicas"] - 1})


def test_the_command_searches_repeated_options_resumes_and_prints_what_can_be_pasted(cli, log, tmp_path):
    words = ["plan", log, "--ttft-s", 0.3, "--rate-per-s", 40, "--serve", f"{VLLM} -tp 1", "--price", "h100=2.5"]
    words += ["--router", "round-robin", "--router", "lmetric", "--out", "plan", "--json"]
    first, again = (json.loads(cli(*words).stdout) for _ in range(2))
    assert len(first["candidates"]) == 2
    assert (first["reused"], again["candidates"]) == (0, first["candidates"]) and again["reused"] > 0
    assert any("The TP stays 1, since the launch command gives it" in text for text in first["warnings"])
    _, command, *options = shlex.split(first["launch"][-1])
    assert command == "validate"
    assert json.loads(cli("run", *options, "--json").stdout)["ttft_s"] == first["run"]["ttft_s"]
    assert "--update" in cli(*words, "--max-gpus", 7).stderr
    assert "cheapest way" in cli("report", "plan").stdout


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"price": {"h100": -1}}, "--price"),
        ({"price": "h100=2"}, "must be a dict"),
        ({"vary": ["tp=1,2"]}, "must be a dict"),
        ({"vary": {"kv-cache-dtyp": ["fp8"]}}, "kv-cache-dtype"),
        ({"vary": read_axes(["kv-cache-dtyp=fp8"])}, "Did you mean 'serve.kv-cache-dtype'"),
        ({"vary": {"tp": [1]}, "replicas": 9}, "--max-gpus"),
        ({"price": {"h10": 2}, "gpu": "h100"}, "no candidate has"),
        ({"vary": {"time_scale": [1, 2]}}, "all candidates share|sets the load"),
        ({"vary": {"tp": [1]}, "tp": 2}, "two ways"),
        ({"vary": {"tp": [1]}, "find": "kv"}, "--find cost"),
    ],
)
def test_mistakes_are_named(log, keywords, message):
    with pytest.raises(kvsim.InputError, match=message):
        kvsim.plan(log, **QUESTION | keywords)
