"""Which policies a run uses, and which of them are the engine's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvsim.engines.args import EngineArgs
from kvsim.engines.command import Command
from kvsim.experiments.settings import Settings
from kvsim.policies import PolicyError
from kvsim.policies._files import UserFile
from kvsim.policies._loading import Policy, choices, class_in, load_policy, names_victims
from kvsim.policies._objects import label_of
from kvsim.policies._registry import Pair, classes, pairs
from kvsim_traces.assignments import parse_assignments
from kvsim_traces.errors import InputError
from kvsim_traces.trace import TraceRequest

CACHE_AWARE = "cache-aware-window"
CACHE_AWARE_PARAMETERS = {"window": "64", "threshold": "0.5"}
"""vLLM's `--cache-aware-admission-…` flags. It has no default for a window that is on."""
ENGINES_OWN = ("stock", "no-cache", CACHE_AWARE)


class PolicyChoice(NamedTuple):
    admission: Policy | None
    """None where the engine's own applies."""
    eviction: Policy | None
    router: Policy

    @property
    def plugins(self) -> tuple[Policy, ...]:
        """Those that run inside the engine, in place of its own."""
        return tuple(policy for policy in (self.admission, self.eviction) if policy)

    @property
    def plugin_labels(self) -> tuple[str | None, str | None]:
        """Of the admission policy and the eviction policy."""
        return self.admission.label if self.admission else None, self.eviction.label if self.eviction else None

    @property
    def oracle(self) -> bool:
        return any(policy.oracle for policy in self if policy)

    def warnings(self) -> list[str]:
        oracles = (
            f"Policy {policy.label} is an oracle: it sees output lengths or later requests, as no real engine can."
            for policy in self
            if policy and policy.oracle
        )
        return list(dict.fromkeys((*oracles, *(text for policy in self if policy for text in policy.warnings))))

    def warnings_for(self, requests: Sequence[TraceRequest]) -> list[str]:
        """The policies' own, about what they read and no request has."""
        own = dict.fromkeys(item for policy in self if policy for item in policy.warnings_without.items())
        return [text for name, text in own if not any(getattr(request, name) for request in requests)]


def object_label(given: object) -> str:
    """Of a policy that was given as a class, a partial or an instance."""
    try:
        return label_of(given)
    except PolicyError as error:
        raise InputError(str(error)) from error


def choose_policies(
    settings: Settings,
    given_classes: Mapping[str, object],
    command: Command,
    engine: type[EngineArgs[Any]],
    version: str,
) -> tuple[PolicyChoice, Command]:
    """A bare name that the engine ships selects the engine's own code, by a flag in the command that is returned."""
    if wrong := set(given_classes) - {"policy", "admission", "eviction", "router"}:
        raise InputError(
            f"{wrong.pop()}= cannot be a class. Give a class as policy=, admission=, eviction= or router=."
        )
    if settings.policy == "no-cache":
        command = command.with_flag(engine.no_cache_flag)
    if settings.policy.partition(":")[0] == CACHE_AWARE:
        command = _with_cache_aware_window(command, settings.policy.partition(":")[2])
    own_eviction = engine.own_eviction(version)
    ran: dict[Path, UserFile] = {}
    try:
        named = named_pair(given_classes.get("policy", settings.policy), ran)
        admission = given_classes.get("admission") or settings.admission or named.admission
        eviction = given_classes.get("eviction") or settings.eviction or named.eviction
        if isinstance(admission, str) and admission in engine.own_admission:
            command, admission = command.with_flag(*engine.own_admission[admission]), None
        if isinstance(eviction, str) and eviction in own_eviction:
            command, eviction = command.with_flag(*flag) if (flag := own_eviction[eviction]) else command, None
        return PolicyChoice(
            load_policy("admission", admission, ran) if admission else None,
            load_policy("eviction", eviction, ran) if eviction else None,
            load_policy("routing", given_classes.get("router") or settings.router, ran),
        ), command
    except PolicyError as error:
        raise InputError(str(error)) from error


def _with_cache_aware_window(command: Command, options: str) -> Command:
    if command.engine != "vllm":
        raise InputError(f"Policy {CACHE_AWARE} is vLLM's own. On SGLang, the nearest is lpm.")
    given = parse_assignments(options, f"--policy {CACHE_AWARE}")
    if unknown := given.keys() - CACHE_AWARE_PARAMETERS.keys():
        raise InputError(f"Policy {CACHE_AWARE} has no parameter {min(unknown)!r}. It takes window and threshold.")
    for name, default in CACHE_AWARE_PARAMETERS.items():
        if name in given or f"cache-aware-admission-{name}" not in command.flags:
            command = command.with_flag(f"cache-aware-admission-{name}", given.get(name, default))
    return command.without_flags("scheduling-policy")  # vLLM ignores the window under any but fcfs


def named_pair(spec: Any, ran: dict[Path, UserFile] | None = None) -> Pair:
    """The two policies of a `--policy`. Naming only an admission or an eviction policy leaves the other as stock."""
    if not isinstance(spec, str) or spec.partition(":")[0].endswith(".py"):
        factory = class_in(spec, ran)
        evicts = names_victims(factory)
        return Pair(spec if hasattr(factory, "order") or not evicts else None, spec if evicts else None)
    name, colon, options = spec.partition(":")
    if spec in ENGINES_OWN or name == CACHE_AWARE:
        return Pair(None, None)
    if named := pairs(name).get(name):
        if not colon:
            return named
        if named.admission is None:
            return Pair(None, f"{named.eviction}{',' if ':' in str(named.eviction) else ':'}{options}")
        return Pair(f"{named.admission}{',' if ':' in named.admission else ':'}{options}", named.eviction)
    if name in classes("admission"):
        return Pair(spec, spec if classes("eviction").get(name) is classes("admission")[name] else None)
    if name in classes("eviction"):
        return Pair(None, spec)
    known = {*ENGINES_OWN, *pairs(), *classes("admission"), *classes("eviction")}
    raise PolicyError(f"Unknown policy {spec!r} in --policy. {choices(name, known)}.")
