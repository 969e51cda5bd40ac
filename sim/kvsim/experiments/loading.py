"""From a run's configuration to the run itself, with its trace."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvsim.cache.forest import Forest
from kvsim.cache.future import TraceFuture
from kvsim.cache.segments import check_segmented
from kvsim.clock import to_s
from kvsim.engines.scheduler import AnyScheduler, Plugins
from kvsim.engines.vllm.config import VllmConfig
from kvsim.experiments.config import RunConfig
from kvsim.experiments.disaggregation import prefill_warnings
from kvsim.experiments.traces import TraceCache
from kvsim.hardware.costs import StepCosts
from kvsim.hardware.pipeline_costs import PipelineCosts
from kvsim.hardware.prefill_curve import prefill_curve
from kvsim.hardware.slowdown import slower
from kvsim.tiers.connector import KVConnector
from kvsim_traces.errors import InputError, suggest
from kvsim_traces.pacing import share_after_last_start
from kvsim_traces.trace import Trace

_LATE_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class LoadedRun(RunConfig):
    """A configuration with its trace, ready to simulate or to replay."""

    trace: Trace
    forest: Forest
    warmup: int

    @property
    def prefill_run(self) -> "LoadedRun":
        """The workers that compute prompts, and so have the hits. Without disaggregation that is this run."""
        if self.prefill is None:
            return self
        return LoadedRun(**vars(self.prefill), trace=self.trace, forest=self.forest, warmup=self.warmup)

    def step_costs(self) -> StepCosts:
        config, acceptance = self.scheduler, self.acceptance
        options: dict[str, Any] = {"overlap": config.overlap, "prefix_caching": config.prefix_caching}
        options["tokens_per_step"] = acceptance.tokens_per_step if acceptance else 1
        deployment, slowdown = self.deployment, self.settings.slowdown
        if slowdown != 1:
            deployment = replace(deployment, gpu=slower(deployment.gpu, slowdown))
        if deployment.parallel.pp > 1:
            return PipelineCosts(deployment, batch_tokens=config.batch_tokens, **options)
        return StepCosts(deployment, **options)

    def idle_tpot_s(self, context_tokens: int) -> float:
        """Of a request that has the engine to itself."""
        acceptance = self.acceptance
        return to_s(self.step_costs().step_ps((), [context_tokens])) / (acceptance.tokens_per_step if acceptance else 1)

    def create_scheduler(self, future: TraceFuture | None = None, connector: KVConnector | None = None) -> AnyScheduler:
        admission, eviction, _ = self.policies
        curve = partial(prefill_curve, self.deployment)
        plugins = Plugins(
            admission, eviction, self.settings.seed, future, connector, self.acceptance, curve, self.forest.has_lines
        )
        return self.engine.create_scheduler(self.scheduler, plugins, ignore_eos=self.settings.ignore_eos)


def load_run(config: RunConfig, traces: TraceCache | None = None) -> LoadedRun:
    trace, forest = (traces or TraceCache()).load(config)
    requests, settings = trace.requests, config.settings
    warnings = [*trace.warnings, *config.warnings, *_pool_warnings(config)]
    if config.prefill:
        warnings += prefill_warnings(warnings, list(_pool_warnings(config.prefill)))
    if not config.deployment.options.max_loras and any(request.adapter for request in requests):
        warnings.append(
            "Requests name LoRA adapters, but the launch command lacks --enable-lora. No cap on them applies."
        )
    if settings.reuse == "segment":
        warnings += check_segmented(trace)
    warnings += config.policies.warnings_for(requests)
    warnings += _load_warnings(config, trace)
    _check_tenants(config, trace)
    warmup = settings.warmup
    if warmup >= len(requests):
        if "warmup" in config.given:
            raise InputError(f"--warmup {warmup} leaves none of the {len(requests):,} requests to measure. Lower it.")
        warnings.append(f"The workload's warm-up of {warmup} would leave nothing to measure, so there is none.")
        warmup = 0
    fields: dict[str, Any] = vars(config) | {"warnings": tuple(warnings)}
    return LoadedRun(**fields, trace=trace, forest=forest, warmup=warmup)


def _check_tenants(config: RunConfig, trace: Trace) -> None:
    if config.targets and config.targets.by_tenant:
        tenants = {request.tenant for request in trace.requests if request.tenant}
        for tenant in sorted(map(str, config.targets.by_tenant.keys() - tenants)):
            fix = suggest(tenant, tenants) if tenants else "The workload has no tenants, so give --ttft-s or --tpot-s."
            raise InputError(f"--tenant-targets names {tenant!r}, which sends no request. {fix}")


def _load_warnings(config: RunConfig, trace: Trace) -> Iterator[str]:
    settings = config.settings
    if settings.concurrency and settings.users not in (None, 1):
        yield f"--users does not change the client's cap of {settings.concurrency:,} requests in flight."
    if settings.time_scale < 1 and any(request.session is not None for request in trace.requests):
        late = share_after_last_start(trace.requests, settings.time_scale)
        if late - share_after_last_start(trace.requests, 1) > _LATE_SHARE:
            yield (
                f"Sessions keep their pauses, so at a time scale of {settings.time_scale:.3g}, {late:.0%} of the "
                "requests come after the last session has started. That load is lighter than a steady one: use --users."
            )


def _pool_warnings(config: RunConfig) -> Iterator[str]:
    scheduler = config.scheduler
    kv_tokens, affordable = scheduler.kv_tokens, config.engine.affordable_kv_tokens()
    # A workload or a log states the pool that its own server had, which is no mistake of the user's.
    from_workload = config.settings.kv_tokens and "kv_tokens" not in config.given
    if kv_tokens > affordable and not from_workload:
        yield f"The KV pool of {kv_tokens:,} tokens is more than the {affordable:,} that would fit."
    if isinstance(scheduler, VllmConfig) and scheduler.longest_context < scheduler.max_model_len:
        yield (
            f"vLLM would not start: the KV pool ({kv_tokens:,} tokens) is smaller than the context "
            f"({scheduler.max_model_len:,}). Lower --max-model-len. Here, only requests that do not fit are rejected."
        )
