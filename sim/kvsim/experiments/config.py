"""From what the user said to a run's resolved configuration, checked before the trace is read.

    flags or keywords ──▶ Settings ──resolve_config──▶ RunConfig ──load_run──▶ LoadedRun ──simulate──▶ Result

Nothing after `resolve_config` parses a setting or reads a flag again.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from kvsim.engines.acceptance import Acceptance, default_rate, mean_gain
from kvsim.engines.args import EngineArgs, SchedulerConfig
from kvsim.engines.catalog import engine_named
from kvsim.engines.command import Command, parse_command
from kvsim.engines.flags import Flags
from kvsim.engines.roles import Role
from kvsim.experiments.disaggregation import check_roles, prefill_settings, prefill_warnings
from kvsim.experiments.idle_options import idle_option_warnings
from kvsim.experiments.judging import Goal
from kvsim.experiments.logged import log_path, logged_pool, with_log
from kvsim.experiments.policy_choice import PolicyChoice, choose_policies, object_label
from kvsim.experiments.settings import Settings, make_settings
from kvsim.experiments.targets import Targets, read_targets
from kvsim.experiments.tiering import check_reuse, choose_tiers, needs_whole_windows
from kvsim.experiments.user_metrics import UserMetric
from kvsim.hardware.deployment import Deployment
from kvsim.hardware.models import DEFAULT_MODEL
from kvsim.policies._loading import load_policy
from kvsim.policies._objects import is_policy_object
from kvsim.tiers.hierarchy import Tiering
from kvsim_traces.errors import InputError, Problems
from kvsim_traces.trace import Trace
from kvsim_traces.workload import workload_settings

Workload = str | os.PathLike[str] | Trace

_LAYOUT_FLAGS = ("enable-dp-attention", "attn-dp-size", "attn-cp-size", "dcp-size", "decode-context-parallel-size")
_EXAMPLE_DEPLOYMENT = Command("vllm", DEFAULT_MODEL, {"block-size": ("16",)})
"""For a run that describes no server. It names its block size, so that hits do not move with vLLM's default."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    workload: Workload
    settings: Settings
    """The user's, over the workload's own, over the defaults."""
    given: frozenset[str]
    """The names of the settings that the user gave."""
    given_command: Command | None
    """`--serve` as it was written."""
    command: Command
    """With the overrides applied, and the engine's own policies selected. It does not carry `--kv-tokens`."""
    engine: EngineArgs[Any]
    scheduler: SchedulerConfig
    tiering: Tiering | None
    policies: PolicyChoice
    not_modelled: tuple[str, ...]
    """The flags and model features that could change the result, and are left out."""
    warnings: tuple[str, ...]
    targets: Targets | None
    metrics: tuple[UserMetric, ...] = ()
    goal: Goal | None = None
    """For a run of a plan."""
    server_log: str | None = None
    """The log that `settings` were filled in from. They hold what it said, so nothing reads it again."""
    prefill: "RunConfig | None" = None
    """Under disaggregation, the prefill workers. The other fields then describe the decode workers."""

    @property
    def num_ranks(self) -> int:
        """The schedulers, over all replicas."""
        return self.settings.replicas * self.engine.ranks

    @property
    def gpus(self) -> int:
        return self.settings.replicas * self.engine.gpus + (self.prefill.gpus if self.prefill else 0)

    @property
    def features(self) -> list[str]:
        """What it has beyond plain replicas, which only simulation covers."""
        parallel = self.deployment.parallel
        used = {
            "speculation": self.deployment.speculation,
            "data parallelism": self.engine.ranks > 1,
            "pipeline parallelism": parallel.pp > 1,
            "context parallelism": parallel.cp * parallel.dcp > 1,
            "disaggregation": self.prefill,
            "a Dynamo worker": self.command.is_dynamo,
        }
        return [name for name, is_used in used.items() if is_used]

    @property
    def accept_rate(self) -> float:
        speculation, given = self.deployment.speculation, self.settings.accept_rate
        if speculation and given is None:
            return default_rate(speculation, self.deployment.model.name)[0]
        return given or 0.0

    @property
    def acceptance(self) -> Acceptance | None:
        speculation = self.deployment.speculation
        return Acceptance(self.accept_rate, speculation.depth, self.settings.seed) if speculation else None

    @property
    def deployment(self) -> Deployment:
        return self.engine.deployment


def resolve_config(workload: Workload, given: Mapping[str, object], *, kv_bytes: int | None = None) -> RunConfig:
    """In `given`, None stands for a setting that was left out.

    `kv_bytes` sets each GPU's pool, whatever would fit, and leaves the tiers out.
    """
    given = {name: value for name, value in given.items() if value is not None}
    path = log_path(given)
    return _resolve(workload, given, kv_bytes) if path is None else _resolve_with_log(workload, given, path, kv_bytes)


def _resolve_with_log(workload: Workload, given: Mapping[str, object], path: str, kv_bytes: int | None) -> RunConfig:
    from kvsim.engines.server_log import read_server_log  # most runs have no log, and start sooner without this

    log = read_server_log(path)
    settings, warnings = with_log(log, given)
    try:
        config = _resolve(workload, settings, kv_bytes)
    except InputError as error:
        text = log.command.public_text()
        if settings["serve"] != text or not ("--serve" in str(error) or str(log.command.model) in str(error)):
            raise
        raise InputError(f"{error} {path} stands for `{text}`. Override it with --model or --serve.") from error
    if "kv_tokens" not in given and kv_bytes is None:
        kv_tokens, notes = logged_pool(log, config.settings, config.command, config.engine, gpu_given="gpu" in given)
        warnings += notes
        if kv_tokens:
            config = _resolve(workload, settings | {"kv_tokens": kv_tokens})
    # What the log said is no mistake of the user's, so `given` does not name it.
    config = replace(config, given=frozenset(given), warnings=(*warnings, *config.warnings), server_log=path)
    return replace(config, not_modelled=(*config.not_modelled, *log.unknown_flags))


def _resolve(workload: Workload, given: Mapping[str, object], kv_bytes: int | None = None) -> RunConfig:
    classes = {name: value for name, value in given.items() if is_policy_object(value)}
    given = {**given, **{name: object_label(value) for name, value in classes.items()}}
    settings, given_command, notes = _with_workload_defaults(workload, given)
    check_roles(settings, given_command, given)
    resolve = partial(_resolve_workers, workload, given=frozenset(given), kv_bytes=kv_bytes)
    if settings.prefill_serve is None:
        config = resolve(settings, given_command, classes, None)
        return replace(config, warnings=(*notes, *config.warnings))
    problems, prefill_command = Problems(), parse_command(settings.prefill_serve)
    with problems.collecting():
        own_classes = {} if settings.prefill_policy else classes
        try:
            prefill = resolve(prefill_settings(settings), prefill_command, own_classes, "prefill")
        except InputError as error:
            raise InputError(str(error).replace("--serve", "--prefill-serve")) from error
    with problems.collecting():
        decode = resolve(settings, given_command, classes, "decode")
    problems.raise_any()
    return replace(
        decode,
        prefill=prefill,
        not_modelled=tuple(dict.fromkeys((*decode.not_modelled, *prefill.not_modelled))),
        warnings=(
            *notes,
            *decode.warnings,
            *prefill_warnings(decode.warnings, prefill.warnings),
            *_mismatches(decode, prefill),
        ),
    )


def _mismatches(decode: RunConfig, prefill: RunConfig) -> list[str]:
    facts = {"KV type": [str(side.deployment.kv_dtype) for side in (prefill, decode)]}
    if decode.engine.name == "sglang":
        facts["page size"] = [str(side.scheduler.block_tokens) for side in (prefill, decode)]
    return [
        f"The prefill workers' {name} is {first}, and the decode workers' {second}. Real workers could not exchange KV."
        for name, (first, second) in facts.items()
        if first != second
    ]


def _resolve_workers(
    workload: Workload,
    settings: Settings,
    given_command: Command | None,
    classes: Mapping[str, object],
    role: Role | None,
    *,
    given: frozenset[str],
    kv_bytes: int | None,
) -> RunConfig:
    command, warnings = _with_overrides(given_command, settings)
    engine_type = engine_named(command.engine)
    settings = msgspec.structs.replace(settings, engine_version=settings.engine_version or command.release)
    release = settings.engine_version or engine_type.versions[0]
    version = engine_type.nearest_version(release)
    if not f"{version}.".startswith(f"{release.removeprefix('v')}."):
        warnings.append(f"{engine_type.title} {release} is not modelled. The rules and defaults of {version} apply.")
    policies, command = choose_policies(settings, classes, command, engine_type, version)
    engine, flags = _read_command(command, settings, release, role)
    if needs_whole_windows(settings, engine, command):
        command = command.with_flag(engine.no_windows_flag)
        warnings.append(f"A segment needs every token's KV in every layer, so --{engine.no_windows_flag} is added.")
        engine, flags = _read_command(command, settings, release, role)
    if engine.ranks > 1 and settings.router == Settings().router and not given & {"router", f"{role}_router"}:
        balancer = f"data-parallel:ranks={engine.ranks},by={engine.balancer}"
        policies = policies._replace(router=load_policy("routing", balancer))
        if role is None:  # so that the stored settings repeat the run
            settings = msgspec.structs.replace(settings, router=balancer)
    if role == "decode" and engine.name == "sglang":  # it takes its requests in order, and has no tree to evict from
        policies = policies._replace(admission=None, eviction=None)
    if role == "decode" and engine.tiers:
        flags.not_modelled["a decode worker's offloading"] = "A decode worker's offloading is not modelled."
    warnings += [*flags.variable_warnings(), *flags.notes, *flags.not_modelled.values(), *engine.deployment.assumptions]
    warnings += [f"Not modelled for {command.model}: {feature}." for feature in engine.deployment.not_modelled]
    warnings += _acceptance_warnings(settings, engine.deployment, role)
    scheduler = engine.scheduler_config() if kv_bytes is None else engine.config_for_kv_bytes(kv_bytes)
    check_reuse(settings, engine.deployment, scheduler)
    has_tiers = kv_bytes is None and role != "decode"
    tiering, tier_warnings = choose_tiers(settings, engine, scheduler) if has_tiers else (None, [])
    if role != "prefill":
        tier_warnings += idle_option_warnings(settings, given, ranks=engine.ranks, has_tiers=tiering is not None)
        _check_faults(settings)
    if role == "decode" and settings.timeout_s:
        warnings.append("Under disaggregation, a request that times out counts as missed, but its work goes on.")
    return RunConfig(
        workload=workload,
        settings=settings,
        given=given,
        given_command=given_command,
        command=command,
        engine=engine,
        scheduler=scheduler,
        tiering=tiering,
        policies=policies,
        targets=read_targets(settings),
        not_modelled=(*flags.not_modelled, *engine.deployment.not_modelled),
        warnings=(*warnings, *policies.warnings(), *tier_warnings),
    )


def _check_faults(settings: Settings) -> None:
    if settings.lose_replica_at_s is not None and settings.replicas < 2:
        raise InputError("--lose-replica-at-s would leave no replica. Give --replicas 2 or more.")


def _acceptance_warnings(settings: Settings, deployment: Deployment, role: Role | None) -> list[str]:
    speculation = deployment.speculation
    if role == "prefill" or (speculation is None) == (settings.accept_rate is None):
        return []
    if speculation is None:
        return ["--accept-rate has no effect, since the command in --serve has no speculation."]
    rate, source = default_rate(speculation, deployment.model.name)
    return [
        f"Each draft token is accepted with a chance of {rate:g}, which gives {mean_gain(rate, speculation.depth):.2f} "
        f"tokens a step. That is {source}; give --accept-rate for your traffic."
    ]


def _read_command(
    command: Command, settings: Settings, release: str, role: Role | None
) -> tuple[EngineArgs[Any], Flags]:
    """Raises one error with all of the command's problems."""
    engine_type, problems = engine_named(command.engine), Problems()
    flags = Flags(command, problems)
    flags.check_names(engine_type.refused, engine_type.warned)
    read = partial(engine_type, release=release, kv_tokens=settings.kv_tokens, role=role)
    engine = None
    with problems.collecting():
        engine = read(flags, model=str(command.model), gpu=settings.gpu)
    if engine is None:  # With a deployment that works in its place, the flags that were not reached are read too.
        plain = command.without_flags(engine_type.tp_flag, "dtype", "quantization", "kv-cache-dtype", *_LAYOUT_FLAGS)
        with suppress(InputError):
            read(Flags(plain, problems), model=DEFAULT_MODEL, gpu=Settings().gpu)
    problems.raise_any()
    assert engine is not None
    return engine, flags


def _with_workload_defaults(
    workload: Workload, given: Mapping[str, object]
) -> tuple[Settings, Command | None, list[str]]:
    """The settings, their `--serve` parsed, and any warning."""
    own = make_settings(given)
    command = None if own.serve is None else parse_command(own.serve)
    if isinstance(workload, Trace):
        return own, command, []
    engine = own.engine or (command.engine if command else None)
    defaults = workload_settings(workload, engine=None if engine is None else engine_named(engine).name)
    try:
        make_settings(defaults)
        if log_path(defaults):
            raise InputError("A workload cannot name a server's log. Give it with --server-log.")
    except InputError as error:
        raise InputError(f"{os.fspath(workload)}, [run]: {error}") from error
    # A default that describes another deployment or policy than the user's does not apply.
    replaced = {"engine", "model", "tp", "kv_tokens"} if "serve" in given else set()
    replaced |= {"kv_tokens"} if given.keys() & {"model", "tp", "gpu"} else set()
    replaced |= {"admission", "eviction"} if "policy" in given else set()
    settings = make_settings({**{name: value for name, value in defaults.items() if name not in replaced}, **given})
    notes = []
    if "kv_tokens" in replaced & defaults.keys() and "kv_tokens" not in given:
        cause, pool = next(name for name in ("serve", "model", "tp", "gpu") if name in given), defaults["kv_tokens"]
        notes.append(
            f"--{cause} replaces the workload's KV pool of {pool:,} tokens. To keep it, add --kv-tokens {pool}."
        )
    return settings, command or (None if settings.serve is None else parse_command(settings.serve)), notes


def _with_overrides(given: Command | None, settings: Settings) -> tuple[Command, list[str]]:
    """The launch command after `--engine`, `--model` and `--tp`, and any warning."""
    command = given or Command(settings.engine or "vllm")
    if command.engine == "vllm" and not (given or settings.model or settings.engine_version):
        command = _EXAMPLE_DEPLOYMENT
    tp, warnings = settings.tp, []
    if settings.engine not in (None, command.engine):
        old = engine_named(command.engine)
        tp = tp or Flags(command).integer(old.tp_flag, None)
        if dropped := [f"--{name}" for name in command.flags if name != old.tp_flag]:
            warnings.append(f"--engine {settings.engine} leaves out {old.title}'s flags: {', '.join(dropped)}.")
        command = Command(str(settings.engine), command.model)
    if given and not (settings.model or command.model):
        raise InputError("--serve names no model. Put it right after `vllm serve`, or after --model-path.")
    command = replace(command, model=settings.model or command.model or DEFAULT_MODEL)
    return (command if tp is None else command.with_flag(engine_named(command.engine).tp_flag, tp)), warnings
