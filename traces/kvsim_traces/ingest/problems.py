"""Problems in a trace: an error loses the row, and a warning says how an oddity was read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

CUT_SHORT = "the compressed file is cut short. Copy it again."
_SHOWN_CHARS = 60


class BadRowError(Exception):
    """This row cannot be used. The message says why and what to do; whoever catches it adds the place."""


class ReadReport:
    """The place that reading has reached, and the warnings so far. A repeated warning is counted, and shown once."""

    def __init__(self) -> None:
        self.file = ""
        self.unit = "line"
        self.number = 0
        self.cut_at: int | None = None
        """The line in which a compressed file breaks off, once reading has come to it."""
        self.share_read: Callable[[], float] = lambda: 1.0
        """Of the file."""
        self.num_row_warnings = 0
        self._seen: dict[str, tuple[str, int]] = {}

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"

    def warn_at_row(self, message: str, example: str = "") -> None:
        first, count = self._seen.get(message) or (f"{self.place}: {example}" if example else self.place, 0)
        self._seen[message] = first, count + 1
        self.num_row_warnings += 1

    @contextmanager
    def trial(self) -> Iterator[None]:
        """The warnings that are given inside it are taken back."""
        seen = dict(self._seen)
        try:
            yield
        finally:
            self._seen = seen

    def warn(self, message: str) -> None:
        self._seen[message] = "", 0

    def warnings(self) -> tuple[str, ...]:
        return tuple(
            message if not count else f"{message} ({first})" if count == 1 else f"{message} ({count:,} times; {first})"
            for message, (first, count) in self._seen.items()
        )


def shown(value: object) -> str:
    """A user's value for a message: quoted, escaped and short."""
    text = repr(value[:_SHOWN_CHARS] if isinstance(value, str | list | tuple) else value)
    return text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "..."
