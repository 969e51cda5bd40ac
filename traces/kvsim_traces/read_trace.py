"""Reading a trace: find its files and its format, turn rows into requests, and put them in order."""

import os
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import force_setattr

from kvsim_traces.cached_prefixes import rebuild_prefixes
from kvsim_traces.collector import collector_paused
from kvsim_traces.errors import InputError
from kvsim_traces.format_base import Reader
from kvsim_traces.formats import FormatDetector, UnknownFormatError
from kvsim_traces.frontend import Frontend
from kvsim_traces.ingest.cells import as_fields
from kvsim_traces.ingest.folders import data_files
from kvsim_traces.ingest.logged_columns import LoggedColumns, familiar_columns
from kvsim_traces.ingest.numbers import Numbers
from kvsim_traces.ingest.problems import CUT_SHORT, BadRowError, ReadReport
from kvsim_traces.ingest.records import read_records
from kvsim_traces.ingest.rows import UNUSED, RowParser
from kvsim_traces.ingest.text import display_name
from kvsim_traces.limits import MAX_BAD_IN_A_ROW, MAX_REQUESTS, MAX_SEGMENTS
from kvsim_traces.memory import MemoryGuard
from kvsim_traces.options import ReadOptions, check_options
from kvsim_traces.sessions import warn_of_overlapping_turns
from kvsim_traces.shared import Head
from kvsim_traces.token_tree import link_replies
from kvsim_traces.trace import Detail, Trace, TraceRequest

_KEPT_ERRORS = 20
_FINEST_FIRST = ("tokens", "blocks", "pieces", "lengths")


def read_trace(source: str, options: ReadOptions, frontend: Frontend) -> Trace:
    """`source` is a file, a folder of files in one format, or "-"."""
    return _TraceLoader(source, options, frontend).trace()


class SourceRow(NamedTuple):
    text: str
    """The row as JSON."""
    requests: tuple[TraceRequest, ...]
    """The requests made from this row, which may be none."""


def read_with_rows(source: str, options: ReadOptions, frontend: Frontend) -> tuple[Trace, list[SourceRow]]:
    """The trace, and its rows in file order."""
    loader = _TraceLoader(source, options, frontend)
    loader.rows = []
    return loader.trace(), loader.rows


class _WaitingRow(NamedTuple):
    time_s: float
    row: object
    record: str | dict[str, Any]
    file: str
    number: int


class _TraceLoader:
    def __init__(self, source: str, options: ReadOptions, frontend: Frontend) -> None:
        check_options(options)
        self.requests: list[TraceRequest] = []
        self.rows: list[SourceRow] | None = None
        self._source, self._options, self._frontend = source, options, frontend
        self._in_folder = source != "-" and os.path.isdir(source)  # noqa: PTH112  Path.is_dir can raise
        self._detector, self._numbers, self._report = (
            FormatDetector(options),
            Numbers(options.decimal_mark),
            ReadReport(),
        )
        self._reader: Reader[Any] | None = None
        self._logged: LoggedColumns | None = None
        self._waiting: list[_WaitingRow] = []
        self._format = ""
        self._errors: list[str] = []
        self._skipped = self._bad_in_a_row = self._segments = self._files = 0
        self._guard = MemoryGuard("Read a part of it, as with --limit {}.")
        self._before_file = 0  # the requests of earlier files
        self._takes_batches = False

    def trace(self) -> Trace:
        limit = self._options.limit or MAX_REQUESTS + 1
        with collector_paused():
            for file in self._list_files():
                if len(self.requests) < limit:
                    self._read_file(file, limit)
            self._add_waiting(limit)
        name, reader = display_name(self._source), self._reader
        if reader is None or not self.requests:
            cause = self._errors[0] if self._errors else "Name a trace with at least one row in a known format."
            if reader and reader.mixed_rows and not self._errors:
                cause = f"It is in {self._format} format, but no row records a finished call to a model."
            notes = self._report.warnings() if reader is None or not self._errors else ()  # What was passed over.
            raise InputError(" ".join([f"{name} holds no requests. {cause}", *notes]))
        self._set_final_times(reader)
        self._name_requests()
        if reader.replies:
            link_replies(self.requests, reader.replies)
        reader.finish(self.requests)
        if not reader.rebuilds_prefixes and rebuild_prefixes(self.requests, reader.unique_key, self._report):
            reader.detail_levels.add("pieces")
        detail: Detail = min(reader.detail_levels or ["lengths"], key=_FINEST_FIRST.index)
        self._warn(reader, detail)
        return Trace(
            name=Path(name).name or name,
            requests=sorted(self.requests, key=attrgetter("arrival_s")),
            block_tokens=reader.block_tokens if detail == "blocks" else None,
            partial_block_ids=reader.partial_block_ids and detail == "blocks",
            detail=detail,
            warnings=self._report.warnings(),
            format=self._format,
            skipped_lines=self._skipped,
            faults=tuple(self._errors),
        )

    def _set_final_times(self, reader: Reader[Any]) -> None:
        read_s = [request.arrival_s for request in self.requests]
        times_s = reader.clock.final_times(read_s)
        for request, time_s in zip(self.requests, times_s, strict=True) if times_s is not read_s else ():
            force_setattr(request, "arrival_s", time_s)

    def _list_files(self) -> Iterable[str]:
        if not self._in_folder:
            return [self._source]
        return data_files(Path(self._source), lambda: self._reader.companions if self._reader else None, self._report)

    def _read_file(self, file: str, limit: int) -> None:
        parser, may_wait = None, self.rows is None and not self._options.limit  # Those two keep the file's order.
        self._before_file, self._takes_batches = len(self.requests), False
        records = read_records(file, self._detector.is_header, self._numbers, self._report, self._take_batch)
        try:
            for record in self._detector.past_preamble(self._detector.unwrapped(records), self._report):
                try:
                    if isinstance(record, BadRowError):
                        raise record
                    parser = parser or self._start_file(file, as_fields(record))
                    row = parser.parse(record)
                    if not (may_wait and self._put_off(row, record)):
                        self._add(row, record, limit)
                except BadRowError as error:
                    self._skip(error)
                if len(self.requests) >= limit:
                    break
        except UnknownFormatError:
            if not self._in_folder:
                raise
            self._report.warn_at_row("A file in no known format was passed over.")

    def _start_file(self, file: str, first: dict[str, Any]) -> RowParser[Any]:
        name, reader_type = self._detector.detect(first, self._report.place)
        if self._reader is None:
            self._format = name
            self._reader = reader_type(Path(file), self._options, self._frontend, self._numbers, self._report)
        elif name != self._format:
            raise InputError(f"{file} is in {name} format, after files in {self._format} format. Name one file.")
        reader = self._reader
        columns = self._detector.checked_columns(name, first, self._report.place)
        parser = self._parser(reader, columns)
        found = {field: column for column in first if (field := parser.field_name(column))}
        filled = {field: column for field, column in (found | columns).items() if column != UNUSED}
        if implied := reader.implied_columns(filled):
            parser = self._parser(reader, implied | columns)
        reader.start_file(filled)
        logged = self._detector.logged_columns(first, self._report.place)
        # Looking at each row a second time would slow the formats that come by the million and have no such columns.
        looks = name == "table" or (name != "native" and not reader.mixed_rows and familiar_columns(tuple(first)))
        self._logged = LoggedColumns(logged, self._numbers, self._report) if logged or looks else None
        self._files += 1
        self._takes_batches = not (columns or implied or self._logged) and self.rows is None
        return parser

    def _parser(self, reader: Reader[Any], columns: dict[str, str]) -> RowParser[Any]:
        return RowParser(
            reader.row_type, self._numbers, aliases=reader.aliases, columns=columns, on_unknown=reader.unknown_field
        )

    def _take_batch(self, lines: list[str], last_number: int) -> bool:
        fits = len(self.requests) + len(lines) < (self._options.limit or MAX_REQUESTS)
        requests = self._reader.plain_requests(lines) if self._reader and self._takes_batches and fits else None
        if requests is None:
            return False
        self.requests += requests
        self._report.number, self._bad_in_a_row = last_number, 0
        self._count(sum([len(request.segment_tokens) for request in requests]), len(requests))
        return True

    def _put_off(self, row: object, record: str | dict[str, Any]) -> bool:
        assert self._reader is not None
        time_s = self._reader.waits_until(row)
        if time_s is not None:
            self._waiting.append(_WaitingRow(time_s, row, record, self._report.file, self._report.number))
        return time_s is not None

    def _add_waiting(self, limit: int) -> None:
        for waiting in sorted(self._waiting, key=attrgetter("time_s")):
            self._report.file, self._report.number = waiting.file, waiting.number
            try:
                self._add(waiting.row, waiting.record, limit)
            except BadRowError as error:
                self._skip(error)

    def _add(self, row: object, record: str | dict[str, Any], limit: int) -> None:
        assert self._reader is not None
        before = len(self.requests)
        try:
            for request in self._reader.requests(row):
                self.requests.append(request)
                self._count(len(request.segment_tokens), 1, shared=isinstance(request.segment_keys, Head))
                if len(self.requests) >= limit:
                    break
            if self._logged and len(self.requests) == before + 1:
                self._logged.fill(self.requests[-1], as_fields(record))
        except BadRowError:
            del self.requests[before:]  # A row is read whole or not at all.
            raise
        self._bad_in_a_row = 0
        if self.rows is not None:
            text = record.strip() if isinstance(record, str) else msgspec.json.encode(record).decode()
            self.rows.append(SourceRow(text, tuple(self.requests[before:])))

    def _count(self, segments: int, requests: int, *, shared: bool = False) -> None:
        """Refuses the trace as soon as it is clear that it is too large."""
        self._segments += 0 if shared else segments
        expected = done = len(self.requests)
        if self._guard.is_due(segments, requests):
            expected = self._before_file + int((done - self._before_file) / self._report.share_read())
            expected = min(expected, self._options.limit or expected)
            self._guard.check(f"{display_name(self._source)} seems to have at least", done, expected)
        if self._segments > MAX_SEGMENTS or expected > MAX_REQUESTS:
            raise InputError(
                f"{self._report.place}: the trace is over the limit of {MAX_REQUESTS:,} requests or "
                f"{MAX_SEGMENTS:,} segments. Read a part of it with --limit."
            )

    def _skip(self, error: BadRowError) -> None:
        is_cut = self._report.number == self._report.cut_at  # Half a row can look wrong in any way.
        message = f"{self._report.place}: {CUT_SHORT if is_cut else error}"
        if self._report.cut_at and not is_cut and CUT_SHORT not in message:  # A row may span lines.
            message += f" At line {self._report.cut_at}, {CUT_SHORT}"
        if not self._options.skip_bad_lines:
            raise InputError(f"{message} (--skip-bad-lines goes on without such lines.)") from None
        self._skipped += 1
        self._bad_in_a_row += 1
        if len(self._errors) < _KEPT_ERRORS:
            self._errors.append(message)
        if self._bad_in_a_row > MAX_BAD_IN_A_ROW:
            raise InputError(f"Over {MAX_BAD_IN_A_ROW:,} lines in a row are bad. The last is {message}") from None

    def _name_requests(self) -> None:
        has_names = any(map(attrgetter("id"), self.requests))
        for index, request in enumerate(self.requests):
            if not request.id:
                force_setattr(request, "id", str(index))
        taken = {request.id for request in self.requests} if has_names else set()
        if len(taken) in (0, len(self.requests)):
            return
        self._report.warn(f"Where ids repeat, #INDEX was added to them ({len(self.requests) - len(taken):,} in all).")
        seen = set()
        for index, request in enumerate(self.requests):
            if request.id in seen:
                renamed = f"{request.id}#{index}"
                while renamed in taken:
                    renamed += "#"
                force_setattr(request, "id", renamed)
            seen.add(request.id)

    def _warn(self, reader: Reader[Any], detail: Detail) -> None:
        warn = self._report.warn
        if self._skipped:
            warn(f"Skipped {self._skipped:,} bad line{'s' * (self._skipped > 1)}. The first is {self._errors[0]}")
        if self._format != "native":
            warn_of_overlapping_turns(self.requests, self._report)
        if detail == "lengths":
            warn("The trace has no prefix information, so its hit ratio of 0% means nothing.")
        if self._files > 1 and reader.partial_block_ids and detail == "blocks":
            warn(f"{self._files} files were read as parts of one log, with one clock and one set of hash ids.")
        if self._options.segment_delimiter and "prompts" not in vars(reader):  # That property is cached on first use.
            warn("--segment-delimiter was not used, because the trace holds no text.")
