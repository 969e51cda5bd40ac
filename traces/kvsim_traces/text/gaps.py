"""The parts of a prompt whose tokens a log does not hold: images, and text that was truncated or redacted."""

import hashlib
import re
from collections.abc import Hashable, Iterator
from itertools import count

from kvsim_traces.ingest.problems import ReadReport
from kvsim_traces.trace import Logged, Prompt

# Unicode reserves U+FDD1 for a program's own use.
_GAP = re.compile(
    r"\ufdd1(?P<name>\w+)\ufdd1"
    r"|\.\.\. \(litellm_truncated (?P<middle>skipped )?(?P<chars>\d{1,8}) chars"
    r"(?:[^()]|\([^()]{0,80}\)){0,400}\)(?: \.\.\.)?"
)
_REDACTED = re.compile(
    r"redacted[-_ ]by[-_ ]\w+|[\[<(*_]{0,9}(?:redacted|masked)[\]>)*_]*|[\[<](?:hidden|omitted|removed)[\]>]|\*{3,}"
    r"|[\[<][\w :-]{0,40}(?:redacted|masked)[\w :-]{0,40}[\]>]",
    re.IGNORECASE,
)
# In the JSON of an image: data that ends in dots, a note in brackets, or nothing but the type.
_ELIDED = re.compile(
    r'(?:\.\.\.|…)"|[",][\[<][^"]{0,60}(?:omit|redact|remov|trunc|hidden|image|base64)[^"]{0,60}[\]>]"'
    r'|base64_data truncated|"(?:url|data|image_url)": ""|^\{"type": "\w+"\}$',
    re.IGNORECASE,
)
_CHARS_PER_TOKEN = 4
_TYPICAL_TOKENS = 1000  # It only divides a prompt's missing tokens among gaps of several kinds.
_CONTEXT_CHARS = 200
_ELIDED_CHARS = 4096  # More than this is real data.
# No tokenizer or template explains a count that is this many times, and this many tokens, over the text's.
_UNEXPLAINED_RATIO, _UNEXPLAINED_TOKENS = 1.5, 128
_PLACEHOLDER_TOKENS = 48  # Beside such a count, a text this short is a placeholder, and proves no sharing.


def is_redacted(text: object) -> bool:
    return isinstance(text, str) and _REDACTED.fullmatch(text.strip()) is not None


class Gaps:
    """A gap is first one token that stands for its content. `filled` then adds the rest, as one segment."""

    def __init__(self, report: ReadReport) -> None:
        self._report = report
        self._numbers = count()
        self._weights: dict[Hashable, int] = {}
        self._truncated: set[Hashable] = set()
        self._sizes: dict[Hashable, int] = {}

    def media(self, identity: str) -> str:
        """Text that stands for an image, sound or file, through a chat template and up to `split`."""
        self._report.warn_at_row(
            "An image, sound or file takes the tokens that the log's prompt count leaves for it. Without that count "
            "it is 1 token, and prompts are too short."
        )
        if _ELIDED.search(identity if len(identity) < _ELIDED_CHARS else ""):
            self._report.warn_at_row("The log leaves out an image's data, so that image matches no other.")
            identity = str(next(self._numbers))
        return f"\ufdd1{_digest(identity)}\ufdd1"

    def redacted(self) -> str:
        self._report.warn_at_row(
            "Text is redacted. It matches no other text, so the hit ratio is too low, and means nothing if all is "
            "redacted. Its length is the log's prompt count, or 1 token without that."
        )
        return f"\ufdd1r{next(self._numbers)}\ufdd1"

    def split(self, text: str) -> Iterator[str | bytes]:
        """The runs of real text, and between them the keys of gaps."""
        start = 0
        if "\ufdd1" in text or "litellm_truncated" in text:
            for match in _GAP.finditer(text):
                yield text[start : match.start()]
                yield self._key(match)
                start = match.end()
        yield text[start:]

    def filled(self, prompt: Prompt, logged: Logged | None) -> Prompt:
        """The prompt with its gaps at the sizes that the log's count implies. A gap keeps its first size."""
        logged_tokens = logged.prompt_tokens if logged else None
        if not (self._weights or logged_tokens):
            return prompt
        keys, lengths = prompt
        places = [place for place, key in enumerate(keys) if key in self._weights] if self._weights else []
        places = [place for place in places if keys[place + 1 : place + 2] != (("gap", keys[place]),)]
        gaps = [keys[place] for place in places]
        known = sum(lengths) + sum(self._sizes.get(key, 0) for key in gaps)
        if new := [key for key in gaps if key not in self._sizes]:
            self._size(new, None if logged_tokens is None else max(logged_tokens - known, 0))
        elif logged_tokens and logged_tokens > max(known * _UNEXPLAINED_RATIO, known + _UNEXPLAINED_TOKENS):
            self._report.warn_at_row(
                "The log counts far more prompt tokens than its text holds: the text seems truncated or redacted, or "
                "lacks its tools, history or images. The missing tokens were added at the end, where they match "
                "nothing, so the hit ratio is probably too low.",
                f"{logged_tokens:,} against {known:,}",
            )
            if known < _PLACEHOLDER_TOKENS:
                return (("gap", next(self._numbers)),), (logged_tokens,)
            keys, lengths = (*keys, ("gap", next(self._numbers))), (*lengths, logged_tokens - known)
        if not places:
            return keys, lengths
        all_keys, all_lengths = list(keys), list(lengths)
        for place in reversed(places):
            if size := self._sizes.get(keys[place]):
                all_keys.insert(place + 1, ("gap", keys[place]))
                all_lengths.insert(place + 1, size)
        return tuple(all_keys), tuple(all_lengths)

    def _size(self, gaps: list[Hashable], tokens: int | None) -> None:
        if tokens is None:
            self._sizes.update({key: self._weights[key] for key in gaps if key in self._truncated})
            return
        weight = sum(self._weights[key] for key in gaps)
        for key in gaps:
            tokens -= self._sizes.setdefault(key, max(tokens, 0) * self._weights[key] // weight)
            weight -= self._weights[key]

    def _key(self, match: re.Match[str]) -> bytes:
        name, weight = match["name"], _TYPICAL_TOKENS
        if not name:
            self._report.warn_at_row(
                "The log has truncated a long text. What is cut out takes the tokens that the log's prompt count "
                "leaves for it, or else 1 for 4 characters. Two cuts were taken to be equal if their lengths and the "
                "text around them are, so the hit ratio may be too high. Raise MAX_STRING_LENGTH_PROMPT_IN_DB."
            )
            end = match.end() + (_CONTEXT_CHARS if match["middle"] else 0)
            name = _digest(match.string[max(match.start() - _CONTEXT_CHARS, 0) : end])
            weight = int(match["chars"]) // _CHARS_PER_TOKEN + 1
        key = b"\xff" + name.encode()  # No token's key holds that byte, which UTF-8 never uses.
        self._weights[key] = weight
        if not match["name"]:
            self._truncated.add(key)
        return key


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()
