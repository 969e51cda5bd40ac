"""A compressed trie of prompts, for finding the runs of segments that they share.

The simulator's `kvsim.cache.forest` cannot serve here: it lies in a higher layer, keeps one tree for each cache salt,
and drops the keys and children that rewriting a prompt needs.
"""

from collections.abc import Hashable, Iterable, Sequence

from msgspec.structs import force_setattr

from kvsim_traces.shared import Head, extended, family
from kvsim_traces.trace import Prompt, TraceRequest

Keys = Sequence[Hashable]


class TokenNode:
    """The run `keys[start:end]`, inside which no prompt ends or branches off. `keys` is any prompt that holds it."""

    __slots__ = ("children", "end", "keys", "parent", "start")

    def __init__(self, parent: "TokenNode | None", keys: Keys, start: int, end: int) -> None:
        self.parent, self.keys, self.start, self.end = parent, keys, start, end
        self.children: dict[Hashable, TokenNode] = {}
        if parent is not None:
            parent.children[keys[start]] = self

    def path_from_root(self) -> list["TokenNode"]:
        """The nodes from the root's child down to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def split(self, at: int) -> "TokenNode":
        """Move the keys before `at` into a new parent of this node, and return that parent."""
        upper = TokenNode(self.parent, self.keys, self.start, at)
        self.parent, self.start = upper, at
        upper.children[self.keys[at]] = self
        return upper


def end_nodes(prompts: Iterable[Keys]) -> list[TokenNode]:
    """The node at which each prompt ends, in the tree of them all."""
    root = TokenNode(None, (), 0, 0)
    ends: list[TokenNode] = []
    last_turns: dict[int | None, tuple[Keys, TokenNode]] = {}  # by family. Holding the keys keeps its number taken.
    for prompt in prompts:
        last = last_turns.get(family(prompt))
        ends.append(_insert(last[1] if last and last[1].end <= len(prompt) else root, prompt))
        if family(prompt) is not None:
            last_turns[family(prompt)] = prompt, ends[-1]
    return ends


def whole_keys(request: TraceRequest) -> Keys:
    """The prompt's keys, and the output's if it has one."""
    keys = request.segment_keys
    if request.output_segment is None:
        return keys
    if isinstance(keys, Head) and keys.items[keys.length : keys.length + 1] == [request.output_segment]:
        return Head(keys.items, keys.length + 1)
    return (*keys, request.output_segment)


def link_replies(requests: list[TraceRequest], replies: Sequence[tuple[TraceRequest, Keys]]) -> None:
    """Where a prompt repeats an earlier prompt and its output, make that output one segment, and name it.

    If two prompts diverge inside an output, it stays as tokens: one segment would hide the part that they share.
    """
    ends = dict(zip(map(id, requests), end_nodes(request.segment_keys for request in requests), strict=True))
    quoted: dict[TokenNode, tuple[Hashable, int]] = {}
    for request, reply in replies:
        node = ends[id(request)].children.get(reply[0]) if id(request) in ends else None
        length = request.output_tokens  # The last token is never computed, so a stop token need not match.
        if node and node.end - node.start >= length and node.keys[node.start : node.start + len(reply)] == reply:
            key, tokens = quoted.setdefault(node, (("reply", len(quoted), None), length))
            if tokens == length:
                force_setattr(request, "output_segment", key)
    last_turns: dict[str | None, tuple[TokenNode, Prompt]] = {}  # by session: where it ended, and its new prompt
    for request in requests if quoted else ():
        end, last = ends[id(request)], last_turns.get(request.session)
        keys, lengths = _with_replies(request, end, quoted, last)
        last_turns[request.session] = end, (keys, lengths)
        force_setattr(request, "segment_keys", keys)
        force_setattr(request, "segment_tokens", lengths)


def _with_replies(
    request: TraceRequest,
    node: TokenNode,
    quoted: dict[TokenNode, tuple[Hashable, int]],
    last: tuple[TokenNode, Prompt] | None,
) -> Prompt:
    """The prompt that ends at `node`, with each reply as one segment. It goes on from `last`, if it continues that."""
    quoting = []
    while node.parent is not None and not (last and node is last[0]):
        if node in quoted:
            quoting.append(node)
        node = node.parent
    start = node.end
    if not (quoting or start):
        return request.segment_keys, request.segment_tokens
    keys, lengths = list(request.segment_keys[start:]), list(request.segment_tokens[start:])
    for reply in quoting:
        (key, tokens), at = quoted[reply], reply.start - start
        keys[at : at + tokens], lengths[at : at + tokens] = [key], [tokens]
    earlier = last[1] if last and start else ((), ())
    return extended(earlier[0], keys), extended(earlier[1], lengths)


def _insert(node: TokenNode, prompt: Keys) -> TokenNode:
    while node.end < len(prompt):
        child = node.children.get(prompt[node.end])
        if child is None:
            return TokenNode(node, prompt, node.end, len(prompt))
        if prompt[child.start : child.end] != child.keys[child.start : child.end]:
            stop = min(child.end, len(prompt))
            child = child.split(next((at for at in range(child.start, stop) if prompt[at] != child.keys[at]), stop))
        node = child
    return node
