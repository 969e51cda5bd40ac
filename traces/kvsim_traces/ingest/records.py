"""Splitting a JSON, CSV, Parquet or log file into records, one for each row."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from kvsim_traces.errors import InputError
from kvsim_traces.ingest.csv_records import csv_records, has_header
from kvsim_traces.ingest.json_records import TakeLines, json_records
from kvsim_traces.ingest.log_records import is_log, log_records
from kvsim_traces.ingest.numbers import Numbers
from kvsim_traces.ingest.problems import CUT_SHORT, BadRowError, ReadReport
from kvsim_traces.ingest.text import display_name, open_bytes, share_read, split_lines, text_chunks
from kvsim_traces.limits import MAX_PIPED_PARQUET_BYTES

Record = str | dict[str, Any] | BadRowError
"""The text of a JSON row, the cells of a table's row by column, or the error for a row that cannot be read."""

_HEAD_CHARS = 2**16  # A server may print pages of warnings before its first line with a time stamp.
_JSON_START = re.compile(r"\s*(?:\{|\[\s*[\[{])")


def read_records(
    source: str,
    is_header: Callable[[Sequence[str]], bool],
    numbers: Numbers,
    report: ReadReport,
    take: TakeLines = lambda lines, number: False,
) -> Iterator[Record]:
    """Yield each record, after setting `report.place` to its file and line."""
    name = report.file = display_name(source)
    report.unit, report.number, report.cut_at = "line", 0, None

    def intact_chunks(stream: io.BufferedReader) -> Iterator[str]:
        line = 1
        try:
            for chunk in text_chunks(stream, name):
                line += chunk.count("\n")
                yield chunk
        except EOFError:
            report.cut_at = line

    with open_bytes(source) as stream:
        records: Iterator[tuple[int, Record]]
        if stream.peek(4).startswith(b"PAR1"):
            report.unit, records = "row", enumerate(_parquet_rows(stream, name, report), 1)
        else:
            report.share_read = partial(share_read, stream)
            chunks = intact_chunks(stream)
            head = _head(chunks)
            text = chain([head], chunks)
            # Half a row can look whole, with a shorter last number.
            lines = (line for line in split_lines(text, name) if line.endswith("\n") or not report.cut_at)
            if not _JSON_START.match(head) and is_log(head) and not has_header(head, is_header):
                records = log_records(lines, name)
            else:
                records = json_records(head, text, name, take) or csv_records(lines, is_header, numbers, report)
        for report.number, record in records:
            yield record
    if report.cut_at:
        report.number += 1
        yield BadRowError(CUT_SHORT)


def _head(chunks: Iterator[str]) -> str:
    head = ""
    for chunk in chunks:
        head += chunk
        if len(head) >= _HEAD_CHARS:
            break
    return head


def _parquet_rows(stream: io.BufferedReader, name: str, report: ReadReport) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise InputError(f'{name} is Parquet. To read it, run pip install ".[parquet]" in the checkout.') from error

    file: io.IOBase = stream
    if not (isinstance(stream, io.BufferedReader) and stream.seekable()):  # Parquet keeps its index at the end.
        content = stream.read(MAX_PIPED_PARQUET_BYTES)
        if stream.read(1):
            raise InputError(f"{name} is over {MAX_PIPED_PARQUET_BYTES:,} bytes of Parquet. Give it as a plain file.")
        file = io.BytesIO(content)
    try:
        table = parquet.ParquetFile(file)
        report.share_read = lambda: report.number / table.metadata.num_rows
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is damaged Parquet ({error}). Write or copy it again.") from error
