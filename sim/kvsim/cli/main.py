"""The entry point: finds the subcommands, and turns bad input into exit status 2 and a server's failure into 4."""

import ast
import errno
import gc
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from kvsim import __version__, _compiled
from kvsim.cli import commands
from kvsim.cli.command import Command
from kvsim.harness import ServerError
from kvsim_traces.errors import InputError


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvsim {__version__}, {'compiled' if _compiled.is_in_use() else 'plain Python'}")
        raise typer.Exit


_VersionFlag = Annotated[
    bool, typer.Option("--version", callback=_print_version, help="Print the version, and whether it is compiled.")
]


def build_app(words: Sequence[str] = ()) -> typer.Typer:
    """`words` are the command line's, which say which command has to be loaded."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()
    def kvsim(version: _VersionFlag = False) -> None:
        """Simulate KV caching and scheduling in vLLM and SGLang."""

    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in words[:1] if words and words[0] in names else names:
        command = import_module(f"{commands.__name__}.{name}").command
        if isinstance(command, typer.Typer):
            for subcommand in command.registered_commands:
                subcommand.cls = Command
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=Command)(command)
    if not words or words[0] not in names:
        _add_entry_points(app, list(words))
    return app


def _add_entry_points(app: typer.Typer, words: list[str]) -> None:
    """Only the one that is called is imported. A name of two words, as in `validate segments`, wins over one."""
    from importlib.metadata import entry_points

    entries = {entry.name: entry for entry in entry_points(group="kvsim.commands")}
    if len(words) > 1 and (entry := entries.get(" ".join(words[:2]))):
        app.add_typer(group := typer.Typer(), name=words[0])
        group.command(words[1], cls=Command)(entry.load())
    elif words and words[0] in entries:
        app.command(words[0], cls=Command)(entries[words[0]].load())
    else:
        for name, entry in entries.items():
            if " " not in name:
                app.command(name, help=_docstring(entry.module))(lambda: None)


def _docstring(module: str) -> str | None:
    spec = find_spec(module)
    return ast.get_docstring(ast.parse(Path(spec.origin).read_bytes())) if spec and spec.origin else None


def _run(words: list[str]) -> None:
    try:
        try:
            build_app(words[1:] if words[:1] == ["--"] else words)(prog_name="kvsim")
        finally:
            sys.stdout.flush()
    except MemoryError:
        raise InputError("Out of memory. Read a part of the trace with --limit.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes it again as it exits
        raise InputError(f"Cannot write {error.filename or 'the output'}: {error.strerror}. Free some space.") from None


def main() -> None:
    try:
        _run(sys.argv[1:])
    except (InputError, ServerError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 4)
    finally:
        gc.freeze()  # or Python looks through all of a run's objects for garbage as it exits
