"""What every command prints with: JSON, tables, warnings and progress."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

if TYPE_CHECKING:
    from kvsim.experiments.display import Section

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else to standard output.")]


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def print_line(text: str) -> None:
    """For a line with a user's text in it."""
    print(_printable(text))


def print_progress(text: str) -> None:
    """A step of a long job."""
    print(_printable(text), file=sys.stderr, flush=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {_printable(warning)}", file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Print whole cells, however narrow the terminal. The first `text_columns` align left, the rest right."""
    from rich.cells import cell_len  # loading rich's own tables would add a twentieth to a run of Mooncake's hour

    table = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*table, fillvalue="")]

    def line(row: list[str]) -> str:
        cells = zip([*row, *[""] * len(widths)], widths, strict=False)
        padded = [(cell, " " * (width - cell_len(cell))) for cell, width in cells]
        return "   ".join(cell + pad if n < text_columns else pad + cell for n, (cell, pad) in enumerate(padded))

    titles = line(table[0])
    print(titles, "-" * cell_len(titles), *map(line, table[1:]), sep="\n")


def print_sections(sections: Iterable["Section"]) -> None:
    for number, section in enumerate(sections):
        if number:
            print()
        if section.title:
            print_line(section.title)
        if section.rows:
            print_table(section.header, section.rows, text_columns=section.text_columns)
        for note in section.notes:
            print_line(note)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a `(done, total)` callback that draws on standard error, or None where that is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        task = progress.add_task(escape(description), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def _printable(text: str) -> str:
    """A user's text, with control characters spelled out so that they cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
