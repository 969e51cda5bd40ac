"""Imports the compiled form of the simulator's loop, if there is one that was built from exactly this source.

`tools/compile_core.py` builds it, in a folder that is named after a digest of the source. So after an edit there is no
such folder, and the same modules run as plain Python.
"""

import os
import sys
import zlib
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Self

PACKAGE = Path(__file__).parent
BUILDS = PACKAGE / "_builds"
SUFFIX = EXTENSION_SUFFIXES[0]
# Compiled code holds the constants and types of what it imports, and it imports only from these layers.
_LAYERS = ". cache engines engines/sglang engines/vllm experiments fleet hardware policies tiers".split()  # noqa: SIM905


def current_build() -> Path:
    """Where the build of this source for this Python is, or would be."""
    digest = zlib.crc32(SUFFIX.encode())
    for layer in _LAYERS:
        for name in sorted(os.listdir(folder := PACKAGE / layer)):  # noqa: PTH208
            if name.endswith(".py"):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                    digest = zlib.crc32(file.read(), digest)
    return BUILDS / f"{digest:08x}"


class _Finder:
    def __init__(self, build: Path) -> None:
        self._files = {file.name.removesuffix(SUFFIX): file for file in build.iterdir()}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self._files[name]) if name in self._files else None


def install() -> None:
    if os.environ.get("KVSIM_COMPILED") != "0" and BUILDS.is_dir() and (build := current_build()).is_dir():
        sys.meta_path.insert(0, _Finder(build))


def is_in_use() -> bool:
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


class Extensible:
    """For live views that policies hold. A compiled subclass takes new attributes and weak references all the same."""

    def __copy__(self) -> Self:
        return self
