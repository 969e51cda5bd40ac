"""JSON Lines, one JSON array, or indented objects, as a stream of records of bounded size."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from kvsim_traces.errors import InputError
from kvsim_traces.ingest.problems import BadRowError
from kvsim_traces.ingest.text import line_batches
from kvsim_traces.limits import MAX_BLANK_CHARS, MAX_NESTING, MAX_RECORD_CHARS

_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep. Flatten it."
_ESCAPES = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_BLANKS = re.compile(r"\s*")
_COMMENTS = re.compile(r"\s*(?:(?:#|//)[^\n]*\n\s*)*")
_ARRAY_OF_ROWS = re.compile(r"\[\s*(?:[\[{\]]|\Z)")
_INDENTED = re.compile(r'[{\[][ \t]*\n|\{[^\n]*[^}\s][ \t]*\n[ \t]*"')
_ONE_TO_A_LINE = re.compile(r'\{|\[\s*[-\d"]|[^\n]*\n\s*\{\s*"')

TakeLines = Callable[[list[str], int], bool]
"""Is offered a batch of JSON Lines and the number of its last. If it takes them all, they are not yielded."""


def json_records(
    head: str, chunks: Iterable[str], name: str, take: TakeLines
) -> Iterator[tuple[int, str | BadRowError]] | None:
    """Each record's text with its first line's number; or None if `head`, the start of `chunks`, is not JSON."""
    start = _match_end(_COMMENTS, head, 0)
    if _ARRAY_OF_ROWS.match(head, start):
        return _JsonStream(chunks, name, start).array()
    if _INDENTED.match(head, start):
        return _JsonStream(chunks, name, start).sequence()
    return _lines(chunks, name, take) if _ONE_TO_A_LINE.match(head, start) else None


@lru_cache(maxsize=1)  # Format detection decodes the first record, perhaps the whole file, several times.
def decode(text: str) -> Any:
    try:
        try:
            value = msgspec.json.decode(text)
        except msgspec.DecodeError:  # Python's own writer emits NaN and lone surrogates, which JSON lacks.
            paired = _ESCAPES.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
            value = json.loads(paired.rstrip().removesuffix(","))
    except RecursionError:
        raise BadRowError(_TOO_DEEP) from None
    except ValueError as error:
        if not text.endswith(("\n", "}", "]")):
            raise BadRowError("the last line is cut short. Copy the file again, or remove that line.") from None
        reason = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else "a huge number"
        raise BadRowError(f"not valid JSON, or cut short ({reason}). Correct or remove the line.") from None
    if may_nest_too_deep(text):
        _check_depth(value)
    return value


def may_nest_too_deep(text: str) -> bool:
    return text.count("[") + text.count("{") > MAX_NESTING


def _check_depth(value: object) -> None:
    level: list[Any] = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING):
        contents = (node.values() if isinstance(node, dict) else node for node in level)
        nesting = (items for items in contents if not {list, dict}.isdisjoint(map(type, items)))
        level = [item for items in nesting for item in items if isinstance(item, list | dict)]
        if not level:
            return
    raise BadRowError(_TOO_DEEP)


def _lines(chunks: Iterable[str], name: str, take: TakeLines) -> Iterator[tuple[int, str]]:
    number = last_record = 0
    for lines in line_batches(chunks, name):
        if take(lines, number + len(lines)):
            number = last_record = number + len(lines)
            continue
        for line in lines:
            number += 1
            if line[0] == "{" or not (line.isspace() or line.lstrip().startswith(("#", "//"))):
                last_record = number
                yield number, line
            elif number - last_record > MAX_BLANK_CHARS:
                fault = f"over {MAX_BLANK_CHARS:,} lines without a request"
                raise InputError(f"{name}, line {number}: {fault}. Remove them.")


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


class _JsonStream:
    """Reads JSON values that span or share lines, one at a time, without holding the whole file in memory."""

    def __init__(self, chunks: Iterable[str], name: str, start: int) -> None:
        self._chunks, self._name = iter(chunks), name
        self._decoder = json.JSONDecoder()
        self._window, self._at, self._line = "", 0, 1
        self._extend(start)
        self._advance(start)

    def sequence(self) -> Iterator[tuple[int, str | BadRowError]]:
        try:
            while self._peek():
                yield self._line, self._value()
        except BadRowError as error:
            yield self._line, error

    def array(self) -> Iterator[tuple[int, str | BadRowError]]:
        try:
            while self._peek() == "[":
                self._advance(self._at + 1)
                while self._peek() != "]":
                    yield self._line, self._value()
                    if self._peek() == ",":
                        self._advance(self._at + 1)
                self._advance(self._at + 1)
            if self._peek():
                raise BadRowError("text follows the end of the JSON array. Remove it.")
        except BadRowError as error:
            yield self._line, error

    def _value(self) -> str:
        while True:
            try:
                end = self._decoder.raw_decode(self._window, self._at)[1]
            except RecursionError:
                raise BadRowError(_TOO_DEEP) from None
            except ValueError as error:
                held = len(self._window) - self._at
                if held > MAX_RECORD_CHARS:
                    raise InputError(
                        f"{self._name}, line {self._line}: this JSON value is broken, or over the limit of "
                        f"{MAX_RECORD_CHARS:,} characters. Write one request to a line."
                    ) from None
                if not self._extend(min(3 * held, MAX_RECORD_CHARS - held)):
                    raise BadRowError(
                        f"the JSON is cut short or broken from here on ({getattr(error, 'msg', 'a huge number')}), "
                        "so nothing after it can be read. Correct it, or copy the file again."
                    ) from None
            else:
                text = self._window[self._at : end]
                self._advance(end)
                return text

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        blanks = 0
        while True:
            end = _match_end(_BLANKS, self._window, self._at)
            blanks += end - self._at
            if blanks > MAX_BLANK_CHARS:
                raise InputError(f"{self._name}, line {self._line}: over {MAX_BLANK_CHARS:,} blanks. Remove them.")
            self._advance(end)
            if end < len(self._window) or not self._extend(0):
                return self._window[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _extend(self, chars: int) -> bool:
        """Drop the text already read and load more than `chars` characters, if there are so many. False at the end."""
        parts, added = [self._window[self._at :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > chars:
                break
        self._window, self._at = "".join(parts), 0
        return added > 0
