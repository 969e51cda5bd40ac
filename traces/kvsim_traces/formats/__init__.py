"""Trace formats, one to a module, and how a file's first row picks among them."""

import pkgutil
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any

import msgspec

from kvsim_traces.assignments import parse_assignments
from kvsim_traces.errors import InputError, suggest
from kvsim_traces.format_base import Reader
from kvsim_traces.formats.native import check_version
from kvsim_traces.formats.table import PROMPT_FIELDS
from kvsim_traces.ingest.cells import as_fields, as_object, fold
from kvsim_traces.ingest.logged_columns import LOGGED_FIELDS
from kvsim_traces.ingest.problems import BadRowError, ReadReport, shown
from kvsim_traces.ingest.records import Record
from kvsim_traces.ingest.rows import UNUSED
from kvsim_traces.options import ReadOptions

_FALLBACK = "table"
_MOONCAKE = {"timestamp", "inputlength", "outputlength", "hashids"}  # It is known without importing every format.
_LISTED_COLUMNS = 30
_PREAMBLE_ROWS, _PREAMBLE_CHARS = 200, 2**22


class UnknownFormatError(InputError):
    pass


@cache
def readers() -> dict[str, type[Reader[Any]]]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name.replace("_", "-"): _reader(name) for name in names}


def _reader(name: str) -> type[Reader[Any]]:
    reader: type[Reader[Any]] = import_module(f"{__name__}.{name.replace('-', '_')}").READER
    return reader


class FormatDetector:
    def __init__(self, options: ReadOptions) -> None:
        given = parse_assignments(options.columns or "", "--columns")
        logged = {fold(field): field for field in LOGGED_FIELDS}
        self._columns = {field: column for field, column in given.items() if fold(field) not in logged}
        self._logged = {logged[fold(field)]: column for field, column in given.items() if fold(field) in logged}
        self._forced = options.format
        if self._forced and self._forced not in readers():
            raise InputError(f"--format cannot be {self._forced!r}. {suggest(self._forced, readers())}")

    def is_header(self, cells: Iterable[str]) -> bool:
        wanted = [column for column in self._columns.values() if column != UNUSED]
        if not wanted:
            return _recognise(cells) is not None
        names = set(map(fold, cells))
        return all(names & {fold(column), fold(column.partition(".")[0])} for column in wanted)

    def detect(self, first: dict[str, Any], place: str) -> tuple[str, type[Reader[Any]]]:
        name = self._forced or _recognise(first)
        if self._columns and not self._forced and not (name and self._mapping_fits(_reader(name))):
            name = _FALLBACK
        if name in (None, "native"):  # A newer native format may not be recognised at all.
            check_version(first.get("format"), place)
        if name is None:
            raise UnknownFormatError(
                f"{place}: no known format has the columns {_listed(first)}. Say which holds what, as in "
                "--columns arrival=NAME,prompt_tokens=NAME,output_tokens=NAME (see docs/traces.md)."
            )
        return name, _reader(name)

    def _mapping_fits(self, reader: type[Reader[Any]]) -> bool:
        """Whether --columns names only fields of this format, and none that holds the prompt."""
        by_name, table = _fields_by_name(reader), _fields_by_name(_reader(_FALLBACK))
        return all(name in by_name and table.get(name) not in PROMPT_FIELDS for name in map(fold, self._columns))

    def checked_columns(self, name: str, first: dict[str, Any], place: str) -> dict[str, str]:
        """The column for each field that --columns or the format's `fallback_columns` fill. Each is in `first`."""
        reader = _reader(name)
        fields, by_name = {*reader.row_type.__struct_fields__, *LOGGED_FIELDS}, _fields_by_name(reader)
        checked = {}
        for field, column in self._columns.items():
            if fold(field) not in by_name:
                raise InputError(f"--columns: the {name} format has no {field!r}. {suggest(field, fields)}")
            _check_present(column, first, place)
            checked[by_name[fold(field)]] = column
        offered = set(map(fold, [*first, *_nested(first)]))
        filled = {*checked, *(by_name.get(fold(column)) for column in first)}
        for field, columns in reader.fallback_columns.items():
            present = [column for column in columns if fold(column) in offered]
            if present and field not in filled:
                checked[field] = present[0]
        return checked

    def logged_columns(self, first: dict[str, Any], place: str) -> dict[str, str]:
        """The part of --columns that names what really happened. It fits every format."""
        for column in self._logged.values():
            _check_present(column, first, place)
        return self._logged

    def past_preamble(self, records: Iterator[Record], report: ReadReport) -> Iterator[Record]:
        """The records, less any at the start that are in no format and come before a format of mixed rows."""
        held: list[tuple[int, Record]] = []
        chars = 0
        for record in records:
            held.append((report.number, record))
            if not isinstance(record, str):
                break
            try:
                name = _recognise(as_fields(record))
            except BadRowError:
                break
            if name and _reader(name).mixed_rows and self._forced in (None, name):
                del held[:-1]
            chars += len(record)
            if name or len(held) >= _PREAMBLE_ROWS or chars > _PREAMBLE_CHARS:
                break
        return chain(_read_again(held, report), records)

    def unwrapped(self, records: Iterator[Record]) -> Iterator[Record]:
        """The records as they are, or the inner rows of a file such as {"data": [row, ...]}."""
        for record in records:
            rows = self._wrapped(record) if isinstance(record, str) else None
            yield from [record] if rows is None else rows
            if rows is None:
                break
        yield from records

    def _wrapped(self, record: str) -> list[str] | None:
        try:
            fields = as_fields(record)
            lists = [v for v in fields.values() if isinstance(v, list) and v and isinstance(v[0], dict | list)]
            if len(lists) != 1 or self.is_header(fields) or _recognise(fields):
                return None
            if not self.is_header(as_fields(lists[0][0])):
                return None
            return [msgspec.json.encode(row).decode() for row in lists[0]]
        except (BadRowError, ValueError):
            return None  # The record is read again, and its error reported then.


def _fields_by_name(reader: type[Reader[Any]]) -> dict[str, str]:
    own = {fold(field): field for field in reader.row_type.__struct_fields__}
    return {fold(alias): field for alias, field in reader.aliases.items()} | own


def _recognise(columns: Iterable[str]) -> str | None:
    folded = set(map(fold, [*columns, *_nested(columns)] if isinstance(columns, dict) else columns))
    if folded == _MOONCAKE:
        return "mooncake"
    matches = []
    for name, reader in readers().items():
        present = folded | {fold(field) for alias, field in reader.aliases.items() if fold(alias) in folded}
        for signature in reader.signatures:
            if present.issuperset(map(fold, signature)):
                matches.append((name != _FALLBACK, len(signature), name))
    return max(matches)[-1] if matches else None


def _read_again(held: list[tuple[int, Record]], report: ReadReport) -> Iterator[Record]:
    for report.number, record in held:
        yield record


def _check_present(column: str, first: dict[str, Any], place: str) -> None:
    if column != UNUSED and not _has(first, column):
        raise InputError(f"{place}: --columns names {column!r}, but the columns are {_listed(first)}.")


def _has(cells: dict[str, Any], path: str) -> bool:
    names = {fold(name): cell for name, cell in cells.items()}
    outer, dot, inner = path.partition(".")
    if fold(path) in names or not dot or fold(outer) not in names:
        return fold(path) in names
    return not isinstance(names[fold(outer)], dict) or _has(names[fold(outer)], inner)


def _nested(cells: dict[str, Any]) -> list[str]:
    """The paths one level down, and those in a `usage` there."""
    paths = []
    for name, cell in cells.items():
        inner = as_object(cell) or {}
        paths += [f"{name}.{key}" for key in inner]
        paths += [f"{name}.usage.{key}" for key in as_object(inner.get("usage")) or ()]
    return paths


def _listed(cells: dict[str, Any]) -> str:
    names = [name for name, cell in cells.items() if not as_object(cell)] + _nested(cells)
    return ", ".join(map(shown, names[:_LISTED_COLUMNS])) or "(none)"
