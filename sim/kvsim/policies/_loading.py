"""From `name`, `name:key=value,…` or `file.py:Class:key=value,…` to a policy object."""

import inspect
import math
import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from kvsim.policies._errors import FAULTS, PolicyError, blame
from kvsim.policies._files import UserFile, run_file
from kvsim.policies._objects import class_of, label_of, parameters_of, settings_of
from kvsim.policies._registry import Kind, classes

_FILE_SPEC = re.compile(r"(?P<path>.+?\.py)(?::(?P<name>[^:]*)(?::(?P<settings>.*))?)?")
_HOOKS: tuple[str, ...] = ("on_arrive", "on_admit", "on_prefilled", "on_preempt", "on_finish", "on_evict")
_CACHE_HOOKS = ("on_insert", "on_touch", "on_remove")
_OPTIONAL_FIELDS = ("deadline_s", "hints", "max_tokens", "priority", "session", "tenant")
_BOOLEANS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


@dataclass(frozen=True)
class Policy:
    """A policy's class with its settings. Each replica of each run makes an object of its own from it."""

    label: str
    factory: type
    settings: dict[str, object]
    files: tuple[Path, ...] = ()
    """For a `file.py:Class`, that file and then those that it imported from beside it."""
    prototype: object = None
    """The instance that the user gave, of which each replica gets a copy."""
    is_object: bool = False
    """Python code gave it, so no other process can load it by its label."""
    warnings: tuple[str, ...] = ()
    warnings_without: dict[str, str] = field(default_factory=dict)
    """By a field of a request, what to say if no request of the trace has it."""

    @property
    def oracle(self) -> bool:
        return bool(getattr(self.factory, "oracle", False))

    @property
    def needs_engine(self) -> bool:
        """It acts on an engine, which `kvsim hitrate` and a tier are not."""
        return hasattr(self.factory, "on_attach") or (names_victims(self.factory) and hasattr(self.factory, "declines"))

    def create(self, seed: int = 0) -> Any:
        """A constructor that takes `seed` gets the run's, unless the settings give one."""
        seeded = {"seed": seed} if "seed" in parameters_of(self.factory) else {}
        try:
            return self.factory(**{**seeded, **self.settings}) if self.prototype is None else deepcopy(self.prototype)
        except FAULTS as error:
            raise blame(self.label, error) from error

    def is_half_of(self, admission: "Policy") -> bool:
        """Whether this eviction policy is one object with that admission policy."""
        own, other = (f"{policy.factory.__module__} {policy.factory.__qualname__}" for policy in (self, admission))
        same_settings = self.prototype is admission.prototype and self.settings in ({}, admission.settings)
        return own == other and names_victims(self.factory) and same_settings


def names_victims(factory: type) -> bool:
    """It evicts by events. One that has `order` too must say so, and that method is then for admission."""
    return hasattr(factory, "victims") and (getattr(factory, "by_events", False) or not hasattr(factory, "order"))


def load_policy(kind: Kind, spec: object, ran: dict[Path, UserFile] | None = None) -> Policy:
    """`spec` is text, or one of the objects of `_objects.py`. Calls that share `ran` run each file once."""
    files: tuple[Path, ...] = ()
    if not isinstance(spec, str):
        label, factory = label_of(spec), class_of(spec)
        prototype = None if isinstance(spec, type | partial) else spec
        policy = Policy(label, factory, settings_of(spec), (), prototype, True, _check_methods(kind, label, factory))
    else:
        if match := _FILE_SPEC.fullmatch(spec):
            factory, files = _class_in_file(Path(match["path"]).expanduser(), match["name"], ran)
            settings = match["settings"] or ""
        else:
            name, _, settings = spec.partition(":")
            known = classes(kind, name)
            if name not in known:
                raise PolicyError(f"Unknown {kind} policy {name!r}. {choices(name, known)}, or give file.py:Class.")
            factory = known[name]
        warnings = _check_methods(kind, spec, factory)
        policy = Policy(spec, factory, _parse_settings(spec, factory, settings), files, warnings=warnings)
    made = policy.create()  # a bad setting should stop the run before it starts
    warnings_without = made.warnings_without if "warnings_without" in dir(made) else {}  # not by a __getattr__
    if not isinstance(warnings_without, Mapping) or not set(warnings_without) <= set(_OPTIONAL_FIELDS):
        fields = ", ".join(_OPTIONAL_FIELDS)
        raise PolicyError(f"Policy {policy.label}: warnings_without must be a dict whose keys are among {fields}.")
    return replace(policy, warnings_without={name: str(text) for name, text in warnings_without.items()})


def class_in(spec: object, ran: dict[Path, UserFile] | None) -> type:
    """Of an object or a `file.py:Class`."""
    if isinstance(spec, str) and (match := _FILE_SPEC.fullmatch(spec)):
        return _class_in_file(Path(match["path"]).expanduser(), match["name"], ran)[0]
    return class_of(spec)


def _check_methods(kind: Kind, label: str, factory: type) -> tuple[str, ...]:
    """Returns warnings."""
    by_events = names_victims(factory)
    method = "route" if kind == "routing" else "victims" if kind == "eviction" and by_events else "order"
    if not callable(getattr(factory, method, None)):
        otherwise = ", or victims(), or the base RankedEviction" * (kind == "eviction" and method == "order")
        raise PolicyError(f"Policy {label} has no method {method}(). Every {kind} policy needs one{otherwise}.")
    hooks = (*_HOOKS, "on_attach", *_CACHE_HOOKS * by_events)
    unknown = [name for name in dir(factory) if name.startswith("on_") and callable(getattr(factory, name))]
    for name in unknown:
        if name not in hooks and (nearest := get_close_matches(name, set(hooks) - {"on_attach"}, 1, 0.75)):
            raise PolicyError(f"Policy {label} has {name}(), which is no hook. Rename it, perhaps to {nearest[0]}().")
    called = () if kind == "routing" else hooks
    fix = f"The hooks are {', '.join(called)}." if called else "A router has no hooks."
    never = dict.fromkeys((name for name in unknown if name not in called), fix)
    if hasattr(factory, "declines") and not by_events:
        never["declines"] = "Derive the class from RankedEviction."
    return tuple(f"Policy {label} has {name}(), which kvsim never calls. {fix}" for name, fix in never.items())


def choices(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = "".join(f"Did you mean {near!r}? " for near in get_close_matches(name, names, n=1))
    return f"{nearest}Choose from: {', '.join(names) or 'none'}"


def _class_in_file(file: Path, name: str | None, ran: dict[Path, UserFile] | None) -> tuple[type, tuple[Path, ...]]:
    ran = {} if ran is None else ran
    if file not in ran:
        ran[file] = run_file(file)
    module, paths = ran[file]
    found = getattr(module, name or "", None)
    if not isinstance(found, type):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        problem = f"has no class {name!r}" if name else "needs a class name, as in file.py:Class"
        raise PolicyError(f"The policy file {file} {problem}. {choices(name or '', own)}.")
    return found, paths


def _parse_settings(label: str, factory: type, text: str) -> dict[str, object]:
    parameters = parameters_of(factory)
    settings = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, equals, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise PolicyError(f"Policy {label}: write the setting {item!r} as key=value.")
        if key not in parameters:
            raise PolicyError(f"Policy {label} has no setting {key!r}. {choices(key, parameters)}.")
        settings[key] = _convert(label, parameters[key], value)
    return settings


def _convert(label: str, parameter: inspect.Parameter, text: str) -> object:
    """Read a value as the type that the constructor's annotation, or else its default, asks for."""
    described = parameter.annotation
    if described is parameter.empty:
        untyped = parameter.default is parameter.empty or parameter.default is None
        described = "int float bool str None" if untyped else type(parameter.default)
        described = "int float" if described is int else described  # an unannotated `tau=10` may be given 2.5
    allowed = set(re.findall(r"\w+", str(described))) & {"int", "float", "bool", "str", "None"}
    word = text.lower()
    if "None" in allowed and word == "none":
        return None
    if "int" in allowed and re.fullmatch(r"[+-]?\d{1,18}", text):
        return int(text)
    if "float" in allowed and not math.isnan(number := _number(text)):
        return number
    if "bool" in allowed and (word in _BOOLEANS or word in ("0", "1")):
        return _BOOLEANS.get(word, word == "1")
    if "str" in allowed or allowed <= {"None"}:
        return text
    raise PolicyError(f"Policy {label}: {parameter.name}={text} must be of type {' or '.join(sorted(allowed))}.")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
