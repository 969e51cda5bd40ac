"""Compressed files, known by their content, whatever their names."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import filetype

from kvsim_traces.errors import InputError

# Not xopen: its gzip reader drops the last whole lines of a file that is cut short, which --skip-bad-lines keeps.
_DECOMPRESSORS: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open, "lzma": lzma.open}
_ARCHIVES = {"zip": "a zip archive or a spreadsheet", "zst": "compressed with zstd"}


@contextmanager
def unpacked(stream: io.BufferedReader, name: str) -> Iterator[io.BufferedReader]:
    """Damaged data raises OSError, and data that is cut short EOFError."""
    try:
        with ExitStack() as stack:
            for kind, decompress in _DECOMPRESSORS.items():
                if _packing(stream) == kind:
                    stream = stack.enter_context(decompress(stream))
            if archive := _ARCHIVES.get(_packing(stream)):
                raise InputError(f"{name} is {archive}. Unpack it, or save it as CSV or JSON Lines.")
            yield stream
    except (zlib.error, lzma.LZMAError) as error:
        raise OSError(str(error)) from error


def _packing(stream: io.BufferedReader) -> str:
    head = stream.peek(8)[:8]
    if head.startswith(b"]\0\0"):  # xz's forerunner has no signature, but its usual settings begin so.
        return "lzma"
    kind = filetype.archive_match(head)
    if kind and kind.extension == "bz2" and head[4:7] != b"1AY":  # the library checks only `BZh`, which can be text
        return ""
    return kind.extension if kind else ""
