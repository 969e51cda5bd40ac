"""A trace-driven simulator of KV caching and scheduling in vLLM and SGLang.

The public API is the names in `__all__`, and `kvsim.policies`. Every other module is private.
"""

import re as _re
from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING

from kvsim import _compiled

if TYPE_CHECKING:
    from kvsim._exports import *  # noqa: F403

__version__ = "0.1.0"

_compiled.install()

# Names load on first use, so that `kvsim.policies` can be imported where only the standard library is installed.
_SOURCE = _Path(__file__).with_name("_exports.py").read_text("utf-8")
_MODULES = {name: module for module, name in _re.findall(r"^from (\S+) import (\w+)", _SOURCE, _re.MULTILINE)}

if not TYPE_CHECKING:  # a type checker would take every misspelt name for an object
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'kvsim' has no attribute {name!r}")
        return getattr(_import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
