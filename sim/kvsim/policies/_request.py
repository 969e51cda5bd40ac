"""A request as policies see it."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from kvsim.policies._tree import TreeNode


class Mark(NamedTuple):
    """Stands for the start of a token sequence, without keeping its tokens alive."""

    keys: int
    digest: int


class Tokens(NamedTuple):
    """A token sequence in pieces. Two sequences agree for as long as their keys do, and differ right after.

    A real engine gives one key per token, with any cache salt folded into the first, and `range(1, n + 1)` as ends.
    The simulator gives a few long pieces. Where it cuts depends on later requests, so no policy may see the cuts.
    """

    keys: Sequence[Hashable]
    ends: Sequence[int]

    def agree(self, other: "Tokens", tokens: int) -> bool:
        """Whether `other` starts with the first `tokens` of this sequence, which has at least that many."""
        ours, theirs, last = self.keys, other.keys, bisect_left(self.ends, tokens)
        return last < len(theirs) and ours[last] == theirs[last] and ours[:last] == theirs[:last]

    def mark(self, tokens: int) -> Mark:
        """Of its first `tokens`. It has at least that many."""
        keys = bisect_left(self.ends, tokens) + 1
        return Mark(keys, hash(tuple(self.keys[:keys])))

    def starts_with(self, mark: Mark) -> bool:
        return hash(tuple(self.keys[: mark.keys])) == mark.digest


@dataclass(slots=True, eq=False, kw_only=True)
class Request:
    """What an engine knows of a request. Read it; do not change it. It is hashable, and the same object for life."""

    id: str
    prompt_tokens: int
    arrival_s: float
    index: int = 0
    """Its place in arrival order, which breaks ties in `arrival_s`."""
    tenant: str | None = None
    session: str | None = None
    priority: int = 0
    max_tokens: int | None = None
    """The client's limit on the output, where it gave one."""
    output_tokens: int | None = None
    """The true output length. None unless the policy's class sets `oracle = True`."""
    generated_tokens: int = 0
    preemptions: int = 0
    _tokens: Tokens = field(repr=False)


@dataclass(slots=True, eq=False, kw_only=True)
class Waiting(Request):
    """A request on one replica. The properties hold only while it is in the queue."""

    prefilling: bool = False
    """It has been admitted, and has not yet produced a token since."""
    _handle: Any = field(repr=False)
    _node: "TreeNode | None" = field(default=None, repr=False)
    _grow_tree: Callable[[], object] = field(repr=False)

    @property
    def node(self) -> "TreeNode":
        """The node of the pending tree at which its prompt ends."""
        if self._node is None:
            self._grow_tree()
            if self._node is None:
                raise LookupError(f"request {self.id} is not waiting, so it has no place in the pending tree")
        return self._node

    @property
    def cached_tokens(self) -> int:
        """How many leading tokens of its prompt are cached, in whole blocks or pages."""
        return (self._node or self.node).cached_tokens

    @property
    def cluster(self) -> "TreeNode | None":
        """The deepest node that it shares with another waiting prompt, or None for a singleton."""
        node = self._node or self.node
        if len(node.members) == 1:
            node = node.parent or node  # the tree is compressed: the parent of a lone leaf is shared, or is the root
        return node if node.parent else None
