"""Bytes to text: standard input, compression, encodings and line ends."""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from kvsim_traces.errors import InputError
from kvsim_traces.ingest.problems import CUT_SHORT
from kvsim_traces.limits import MAX_BLANK_CHARS, MAX_RECORD_CHARS

_CHUNK_BYTES = 2**16


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Read bytes that are not UTF-8 in the code page of Windows' spreadsheets, or as Latin-1 where that has gaps.

    Libraries that guess the encoding take short Western files for other code pages, and would change names silently.
    """
    assert isinstance(error, UnicodeDecodeError)
    raw = error.object[error.start : error.end]
    return "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in raw), error.end


codecs.register_error("kvsim-windows-1252", _as_windows_1252)


def display_name(source: str) -> str:
    return "standard input" if source == "-" else source.encode(errors="backslashreplace").decode()


@contextmanager
def open_bytes(source: str) -> Iterator[io.BufferedReader]:
    """The content of a file, or of standard input for "-", decompressed."""
    name = display_name(source)
    if source == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Nothing is piped to standard input. Pipe a trace in, or name a file.")
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))
            if not hasattr(stream, "peek"):
                stream = io.BufferedReader(stream)
            if not stream.peek(1).startswith(b"{"):  # JSON Lines start sooner without those libraries.
                from kvsim_traces.ingest.compression import unpacked

                stream = stack.enter_context(unpacked(stream, name))
            yield stream
    except EOFError as error:
        raise InputError(f"Cannot read {name}: {CUT_SHORT}") from error
    except OSError as error:
        reason = error.strerror or f"its compressed data is damaged ({error})"
        raise InputError(f"Cannot read {name}: {reason}. Check the path and the file.") from error


def share_read(stream: io.BufferedReader) -> float:
    """How far reading has got in the file behind a stream, compressed or not. 1 for a pipe, whose size is unknown."""
    try:
        return min(os.lseek(stream.fileno(), 0, os.SEEK_CUR) / os.fstat(stream.fileno()).st_size, 1) or 1
    except (OSError, ValueError, ZeroDivisionError):
        return 1


def text_chunks(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Text in pieces of bounded size, with every line end a line feed and no byte order marks."""
    encoding = json.detect_encoding(stream.peek(4)[:4])  # It tells UTF-8, -16 and -32 apart in any text.
    errors = "kvsim-windows-1252" if encoding.startswith("utf-8") else "replace"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
    while True:
        raw = stream.read1(_CHUNK_BYTES)
        chunk = decoder.decode(raw, final=not raw)
        if "\0" in chunk:
            raise InputError(f"{name} holds NUL bytes, so it is not text. Give JSON Lines, JSON, CSV or Parquet.")
        yield chunk.replace("\ufeff", "")  # Files joined with `cat` have byte order marks in the middle too.
        if not raw:
            return


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Lines with their line feeds, so that a reader can tell a last line that has none."""
    return chain.from_iterable(line_batches(chunks, name))


def line_batches(chunks: Iterable[str], name: str) -> Iterator[list[str]]:
    """`split_lines`, with those of one chunk together."""
    pending: list[str] = []
    pending_chars = number = blank_run = 0
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        if pending_chars + len(whole[0] if whole else rest) > MAX_RECORD_CHARS:
            raise InputError(
                f"{name}, line {number + 1}: over the limit of {MAX_RECORD_CHARS:,} characters. "
                "Write one request to a line."
            )
        blank_run = blank_run + len(chunk) if chunk.isspace() else 0
        if blank_run > MAX_BLANK_CHARS:
            raise InputError(f"{name}, line {number + 1}: over {MAX_BLANK_CHARS:,} blanks in a row. Remove them.")
        if whole:
            whole[0] = "".join(pending) + whole[0]
            pending, pending_chars = [], 0
            number += len(whole)
            yield [line + "\n" for line in whole]
        pending.append(rest)
        pending_chars += len(rest)
    if pending_chars:
        yield ["".join(pending)]
