"""Reading a launch command's values, and saying which of its flags are not modelled."""

import json
import math
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, overload

from kvsim.engines.command import Command
from kvsim.engines.flag_names import near_miss
from kvsim.engines.launchers import variables_as_flags, variables_not_modelled
from kvsim.engines.words import has_variable
from kvsim_traces.errors import InputError, Problems

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_LARGEST = 2**50
_NEUTRAL_VALUES = (("0",), ("0.0",), ("null",), ("none",), ("None",))


class Flags:
    """With `problems`, a bad value is noted there and the default is returned. Without, it raises `InputError`."""

    def __init__(self, command: Command, problems: Problems | None = None) -> None:
        self._engine, self._problems = command.engine, problems
        from_variables = variables_as_flags(command.environment)
        self._flags = from_variables | dict(command.flags) if from_variables else command.flags
        self._known, self.environment = command.known_flags, command.environment
        self.not_modelled: dict[str, str] = {}
        """The flags that could change the result and are left out, each with a warning."""
        self.notes: list[str] = []
        """Warnings about flags that the engine itself passes over."""

    def refuse(self, message: str) -> None:
        if self._problems is None:
            raise InputError(f"--serve: {message}")
        self._problems.add(f"--serve: {message}")

    def switch(self, name: str, default: bool = False) -> bool:
        for spelled, state in ((name, True), (f"no-{name}", False)):
            if spelled in self._flags:
                if values := self._flags[spelled]:
                    self.refuse(f"--{spelled} takes no value, but {values[0]!r} follows it. Remove that.")
                return state
        return default

    def text(self, name: str) -> str | None:
        values = self._flags.get(name)
        if values is not None and len(values) != 1:
            self.refuse(f"--{name} takes one value, not {len(values)}. The model goes before all flags.")
            return None
        return None if values is None else values[0]

    def values(self, name: str) -> tuple[str, ...]:
        """Of a flag that takes several."""
        return self._flags.get(name, ())

    def json_object(self, name: str) -> dict[str, Any]:
        """vLLM's form `--name.key value` may add to it."""
        text = self.text(name) or "{}"
        given = {} if has_variable(text) else _json_or_text(text)  # A variable gets a warning of its own.
        if not isinstance(given, dict):
            self.refuse(f"--{name} cannot be {text!r}. Give a JSON object, in single quotes.")
            return {}
        keys = [flag.removeprefix(f"{name}.") for flag in self._flags if flag.startswith(f"{name}.")]
        return given | {key: _json_or_text(self.text(f"{name}.{key}") or "") for key in keys}

    def choice(self, name: str, modelled: Collection[str], default: str, *, otherwise: str) -> str:
        value = self.text(name) or default
        if value not in modelled:
            self.refuse(f"--{name} {value} is not modelled. Use {', '.join(modelled)}, or {otherwise}.")
            return default
        return value

    @overload
    def integer(self, name: str, default: int, *, lowest: int = 1, highest: int = _LARGEST) -> int: ...
    @overload
    def integer(self, name: str, default: None, *, lowest: int = 1, highest: int = _LARGEST) -> int | None: ...
    def integer(self, name: str, default: int | None, *, lowest: int = 1, highest: int = _LARGEST) -> int | None:
        """With the engines' suffixes: 8k is 8,000 and 8K is 8,192."""
        text = self.text(name)
        if text is None:
            return default
        match = re.fullmatch(r"(-?\d{1,18}(?:\.\d+(?=\D))?)([kmgtKMGT]?)", text)
        value = round(float(match[1]) * _SUFFIXES[match[2]]) if match else None
        if value is None or not lowest <= value <= highest:
            allowed = f"{lowest} or more" if highest == _LARGEST else f"from {lowest} to {highest}"
            self.refuse(f"--{name} cannot be {text!r}. Give a whole number, {allowed}.")
            return default
        return value

    @overload
    def number(self, name: str, default: float, *, highest: float = 1) -> float: ...
    @overload
    def number(self, name: str, default: None, *, highest: float = 1) -> float | None: ...
    def number(self, name: str, default: float | None, *, highest: float = 1) -> float | None:
        text = self.text(name)
        if text is None:
            return default
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value <= highest:
            self.refuse(f"--{name} cannot be {text!r}. Give a number from 0 to {highest:g}.")
            return default
        return value

    def note_unused(self, pattern: str, reason: str) -> None:
        if names := [f"--{name}" for name in self._flags if fnmatchcase(name, pattern)]:
            self.notes.append(f"{', '.join(names)} cannot take effect {reason}.")

    def leave_out(self, name: str, effect: str) -> None:
        """`effect` says what the simulation does instead."""
        self.not_modelled[f"--{name}"] = f"--{name} is not modelled: {effect}."

    def check_names(self, refused: Mapping[str, str], warned: Mapping[str, str]) -> None:
        """Refuse the flags in `refused` and near misses, and leave out those in `warned` and unknown ones.

        Both map a pattern of `name` or `name=value` to a message. A flag whose value turns it off is ignored.
        """
        for name in variables_not_modelled(self.environment):
            self.not_modelled[name] = f"{name} is not modelled: the run is as it would be without it."
        for name, values in self._flags.items():
            plain = name.partition(".")[0]
            is_off = values in _NEUTRAL_VALUES or (
                values == ("1",) and plain.endswith(("-size", "nnodes", "-interval"))
            )
            is_known = not self._known.isdisjoint((plain, plain.removeprefix("no-")))
            if effect := _effect(refused, plain, values):
                if not is_off:
                    self.refuse(f"--{plain} is not modelled, and results would mislead. {effect}")
            elif not is_known:
                self._check_unknown(plain)
            elif not is_off and (effect := _effect(warned, plain, values)):
                self.leave_out(plain, effect)

    def variable_warnings(self) -> list[str]:
        return [
            f"--serve has a variable after --{name}, which is not expanded. Write out any flags in it."
            for name, values in self._flags.items()
            if any(map(has_variable, values))
        ]

    def _check_unknown(self, name: str) -> None:
        negation, engine = "no-" * name.startswith("no-"), self._engine
        if meant := near_miss(name.removeprefix(negation), self._known):
            self.refuse(
                f"--{name} is not a flag of the {engine} versions that kvsim knows. Did you mean --{negation}{meant}?"
            )
        else:
            self.leave_out(
                name, f"no {engine} version that kvsim knows has it, so the run is as it would be without it"
            )


def _effect(patterns: Mapping[str, str], name: str, values: tuple[str, ...]) -> str | None:
    for pattern, effect in patterns.items():
        text = f"{name}={' '.join(values)}" if "=" in pattern else name
        if pattern[0] in ("*", "[", "?", text[:1]) and fnmatchcase(text, pattern):  # each pattern tried is compiled
            return effect
    return None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
