"""Compiles the simulator's loop as kvsim is installed. Where that cannot be done, it is installed as plain Python."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileCore(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if os.environ.get("KVSIM_COMPILED") == "0":
            return
        command = [sys.executable, "tools/compile_core.py"]
        done = subprocess.run(command, cwd=self.root, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            self.app.display_warning("kvsim could not be compiled, so it will run as plain Python, which is slower.")
        elif version != "editable":  # an editable install finds the build where it lies
            name = done.stdout.strip()
            build_data["force_include"][str(Path(self.root, "sim/kvsim/_builds", name))] = f"kvsim/_builds/{name}"
            build_data.update(pure_python=False, infer_tag=True)
