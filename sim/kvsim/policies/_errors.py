"""How a policy's faults are reported."""

import sys
import traceback
from pathlib import Path

FAULTS = (Exception, SystemExit)
"""A policy that calls sys.exit() must not end a run as if it had succeeded."""
_MOST_FRAMES = 12
_NO_USERS = ("<frozen", "<string>", "kvsim/", "kvsim\\")  # generated code, and compiled code, whose paths are relative


class PolicyError(ValueError):
    """A policy could not be loaded, raised, or gave an answer that cannot be carried out. The message names it."""


class SettingError(ValueError):
    """The fault is in a setting, not in the policy."""


def require(holds: bool, rule: str) -> None:
    """Check a setting in a policy's constructor. If it fails, the user is told `rule`, with no traceback."""
    if not holds:
        raise SettingError(rule)


def blame(policy: str, error: BaseException, what: str = "policy") -> PolicyError:
    """Put a policy's own exception in one line, with its stack."""
    if isinstance(error, PolicyError):
        return error
    name, stack = f"{what.capitalize()} {policy}", users_stack(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SettingError):
        return PolicyError(f"{name}: {error}.")
    return PolicyError(f"{name} raised {type(error).__name__}: {error}{f' ({stack})' * bool(stack)}. Fix the {what}.")


def users_stack(frames: traceback.StackSummary) -> str:
    """The calls outside kvsim, innermost first."""
    package = Path(__file__).parents[1]
    outside = [f for f in frames if package not in Path(f.filename).parents and not f.filename.startswith(_NO_USERS)]
    places = list(dict.fromkeys(f"{f.filename}, line {f.lineno}, in {f.name}" for f in reversed(outside)))
    return "; called from ".join(places[:_MOST_FRAMES])


def report_interruption(frames: traceback.StackSummary) -> None:
    """After Ctrl-C, say where a user's policy was, if the program was inside one."""
    folder = Path(__file__).parent
    callers = [n for n, f in enumerate(frames) if Path(f.filename).parent == folder or f.name == "route"]
    if callers and (stack := users_stack(traceback.StackSummary.from_list(frames[callers[0] :]))):
        print(f"Interrupted in a policy: {stack}.", file=sys.stderr, flush=True)
