"""Compiles the simulator's loop with mypyc, unless that is done already, and prints the name of that build.

`hatch_build.py` runs this in every install. It needs mypy, setuptools and a C compiler.
"""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

from mypyc.build import mypycify
from setuptools import Distribution
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "sim"))

from kvsim._compiled import BUILDS, PACKAGE, SUFFIX, current_build

MODULES = {
    ".": "clock record",
    "cache": "*",
    "engines": "acceptance kv_cache_manager output request request_queue scheduler",
    "engines/sglang": """bounded_lpm dfs_weight *_manager new_token_ratio peak_memory prefill_adder refusal request
        schedule_policy *scheduler window_budget""",
    "engines/vllm": "hybrid_leaps loads mamba_chunks *_manager request request_queue *scheduler state_tips",
    "experiments": "simulation workers",
    "fleet": "client disaggregation front_end holders leap mirror replica routing stale step_group view",
    "hardware": "costs lines pairs pipeline_costs",
    "tiers": "*connector entries link *store",
}
# The result must not depend on which other packages happen to be installed.
_MYPY_FLAGS = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
# A fused multiply and add rounds once where Python rounds twice.
_UNIX_FLAGS = ["-ffp-contract=off", "-Wno-error"]


class _BuildOnAllCores(build_ext):  # type: ignore[misc]
    """setuptools compiles the files of one extension in turn, and nearly all of ours are in one."""

    def build_extension(self, ext: Any) -> None:
        flags = ext.extra_compile_args + _UNIX_FLAGS * (self.compiler.compiler_type == "unix")

        def compile_file(source: str) -> list[str]:
            return list(self.compiler.compile([source], include_dirs=ext.include_dirs, extra_postargs=flags))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            ext.extra_objects = [file for files in pool.map(compile_file, ext.sources) for file in files]
        ext.sources = []
        super().build_extension(ext)


def sources() -> list[Path]:
    patterns = [f"{folder}/{name}.py" for folder, names in MODULES.items() for name in names.split()]
    return sorted({file for pattern in patterns for file in PACKAGE.glob(pattern) if file.stem != "__init__"})


def build(scratch: Path) -> Path:
    shutil.copytree(PACKAGE, scratch / "kvsim", ignore=shutil.ignore_patterns(BUILDS.name, "__pycache__"))
    arguments = [*_MYPY_FLAGS, *(str(file.relative_to(PACKAGE.parent)) for file in sources())]
    with chdir(scratch), redirect_stdout(sys.stderr):
        extensions = mypycify(arguments, opt_level="1", debug_level="0", multi_file=True, group_name="kvsim_core")
        distribution = Distribution({"ext_modules": extensions, "cmdclass": {"build_ext": _BuildOnAllCores}})
        distribution.run_command("build_ext")
        (built := scratch / "built").mkdir()
        for extension in extensions:
            file = distribution.get_command_obj("build_ext").get_ext_fullpath(extension.name)
            Path(file).rename(built / (extension.name + SUFFIX))
    return built


def main() -> None:
    if not (target := current_build()).exists():
        with tempfile.TemporaryDirectory() as scratch:
            built = build(Path(scratch))
            shutil.rmtree(BUILDS, ignore_errors=True)
            BUILDS.mkdir()
            Path(shutil.move(built, BUILDS / "partial")).rename(target)
    print(target.name)


if __name__ == "__main__":
    main()
