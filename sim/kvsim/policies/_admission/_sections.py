"""Which cold requests would only repeat another's prefill. PEEK's sections and SGLang's in-batch check agree on it."""

from collections.abc import Iterable, Iterator
from enum import IntEnum

from kvsim.policies import TreeNode, Waiting

from ._walks import by_arrival

HEAD_TOKENS = 32


class QueueSection(IntEnum):
    WARM = 0
    PIONEER = 1
    SIBLING = 2


class Sections:
    """A request is warm if it hits more than `HEAD_TOKENS`.

    Of the cold ones that start alike, the oldest is the pioneer, and the others are its siblings.
    The answers hold for one cycle.
    """

    def __init__(self) -> None:
        self._pioneers: dict[TreeNode, Waiting | None] = {}

    def of(self, request: Waiting) -> QueueSection:
        if request.cached_tokens > HEAD_TOKENS:
            return QueueSection.WARM
        if request.prompt_tokens < HEAD_TOKENS or self.pioneer(request.node) is request:
            return QueueSection.PIONEER
        return QueueSection.SIBLING

    def only(self, section: QueueSection, requests: Iterable[Waiting]) -> Iterator[Waiting]:
        for request in requests:
            if self.of(request) is section:
                yield request

    def pioneer(self, node: TreeNode) -> Waiting | None:
        """The oldest cold request with the same first tokens as that node."""
        while node.parent is not None and node.parent.depth >= HEAD_TOKENS:
            node = node.parent
        if node not in self._pioneers:
            self._pioneers[node] = next(filter(_is_cold, node.members), None)
        return self._pioneers[node]


def _is_cold(request: Waiting) -> bool:
    return request.cached_tokens <= HEAD_TOKENS


def siblings_last(requests: Iterable[Waiting]) -> Iterator[Waiting]:
    sections, siblings = Sections(), []
    for request in requests:
        if sections.of(request) is QueueSection.SIBLING:
            siblings.append(request)
        else:
            yield request
    yield from sorted(siblings, key=by_arrival)
