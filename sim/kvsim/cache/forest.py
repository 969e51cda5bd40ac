"""All of a trace's prompts as paths in one compressed trie, so that nothing later has to look at tokens."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter

from kvsim.policies._tokens import Tokens, first_difference
from kvsim_traces.packed import PackedIds
from kvsim_traces.shared import Head, starts_with
from kvsim_traces.trace import TraceRequest

_FEWEST_ON_A_LINE = 8
_LONG_PATH = 10  # nodes, on average. Lines gain nothing on shorter paths.
_SAMPLED_PATHS = 1000


class Node:
    """Tokens `start..end` of every sequence that passes through. A block belongs to the node of its last token."""

    __slots__ = ("end", "is_reusable_output", "line", "parent", "start")

    def __init__(self, parent: "Node | None", start: int, end: int) -> None:
        self.parent = parent
        self.start = start
        self.end = end
        self.is_reusable_output = False  # an output that the trace names, so that other prompts can contain it
        self.line: Line | None = None

    def __getnewargs__(self) -> tuple[None, int, int]:
        """A policy may copy a request. A compiled class is then constructed first, and given its state after."""
        return None, 0, 0


Path = tuple[Node, ...]


class Line:
    """Many nodes, each the child of the one before, such as the turns of a session. A walk takes them in one step.

    A path that touches a line holds it from its `head` up to some node. So one number says how much of it that is.
    """

    __slots__ = ("ends", "head", "path")

    def __init__(self, path: Path, head: Node) -> None:
        self.path = path  # from the root to its last node
        self.head = head
        self.ends = [node.end for node in path]

    def __getnewargs__(self) -> tuple[Path, Node]:
        return (), Node(None, 0, 0)


class Forest:
    """One tree per cache salt and adapter. It does not change once built, so runs of one trace can share it."""

    def __init__(self, requests: Sequence[TraceRequest]) -> None:
        builder = _Builder()
        self._requests = requests
        self._tips = [builder.add_prompt(request) for request in requests]
        self.reusable_outputs = {
            position: builder.add_output(request, self._tips[position])
            for position, request in enumerate(requests)
            if request.output_segment is not None and request.output_tokens > 0
        }
        del builder
        self.has_lines = _are_long(self._tips[:: len(requests) // _SAMPLED_PATHS + 1])
        if self.has_lines:
            _draw_lines([*self.reusable_outputs.values(), *self._tips])

    def prompt_end(self, position: int) -> Node:
        return self._tips[position]

    def output(self, position: int) -> Node:
        """That request's output. Unless it is reusable, the node is a new one each time."""
        tip, output = self._tips[position], self.reusable_outputs.get(position)
        return output or Node(tip, tip.end, tip.end + self._requests[position].output_tokens)

    def path(self, position: int) -> Path:
        """The nodes of that request's prompt, then one for its output."""
        return path_to(self.output(position))


def path_to(node: Node) -> Path:
    nodes = []
    while node.parent is not None and node.line is None:
        nodes.append(node)
        node = node.parent
    nodes.reverse()
    line = node.line
    return tuple(nodes) if line is None else line.path[: bisect_right(line.ends, node.end)] + tuple(nodes)


def stretches_to(node: Node) -> list[Node]:
    """The path to `node` in stretches, each a part of one line or a node that is on none: the last node of each."""
    nodes = []
    while (above := head_of(node).parent) is not None:
        nodes.append(node)
        node = above
    nodes.reverse()
    return nodes


def head_of(node: Node) -> Node:
    """The first node of the stretch that ends with `node`."""
    return node if node.line is None else node.line.head


def as_tokens(path: Path) -> Tokens:
    line = path[-1].line if path else None
    return Tokens(path, [node.end for node in path] if line is None else Head(line.ends, len(path)))


def _are_long(tips: list[Node]) -> bool:
    spare = _LONG_PATH * len(tips)
    for tip in tips:
        spare -= len(path_to(tip))
        if spare < 0:
            return True
    return False


def _draw_lines(ends: list[Node]) -> None:
    """The longest sequences choose first, so that a path crosses few lines."""
    ends.sort(key=attrgetter("end"), reverse=True)
    passed: set[Node] = set()  # those that are on too short a chain
    for end in ends:
        node, chain = end, []
        while node.parent is not None and node.line is None and node not in passed:
            chain.append(node)
            node = node.parent
        if len(chain) < _FEWEST_ON_A_LINE:
            passed.update(chain)
            continue
        line = Line(path_to(end), chain[-1])
        for node in chain:
            node.line = line


class _Edge:
    """A node while the forest is built. Its sequence is the first `stop` segments of `keys`.

    It must stay smaller than a `Node`. Objects of one size share pages, which the edges would then never give back.
    """

    __slots__ = ("keys", "node", "stop")

    def __init__(self, node: Node, keys: Sequence[Hashable], stop: int) -> None:
        self.node = node
        self.keys = keys
        self.stop = stop


class _Builder:
    def __init__(self) -> None:
        self._roots: dict[tuple[str | None, str | None], _Edge] = {}
        self._children: defaultdict[_Edge, dict[Hashable, _Edge]] = defaultdict(dict)
        self._producing: dict[Node, _Edge] = {}
        self._last_turns: dict[str, tuple[TraceRequest, _Edge]] = {}  # by session

    def add_prompt(self, request: TraceRequest) -> Node:
        keys, namespace, session = request.segment_keys, (request.cache_salt, request.adapter), request.session
        last = None if session is None else self._last_turns.get(session)
        if last is not None and last[0].namespace == namespace and starts_with(keys, last[0].segment_keys):
            edge = last[1]
        elif root := self._roots.get(namespace):
            edge = root
        else:
            edge = self._roots[namespace] = _Edge(Node(None, 0, 0), (), 0)
        edge = self._descend(edge, keys, request.segment_tokens)
        if session is not None:
            self._last_turns[session] = request, edge
        if request.output_segment is not None:
            self._producing[edge.node] = edge
        return edge.node

    def add_output(self, request: TraceRequest, tip: Node) -> Node:
        edge, key = self._producing[tip], request.output_segment
        children = self._children[edge]
        child = children.get(key)
        if child is None:
            child = children[key] = _Edge(Node(tip, tip.end, tip.end + request.output_tokens), (), edge.stop + 1)
        elif child.stop > edge.stop + 1:
            child = children[key] = self._split(child, edge.stop + 1, request.output_tokens)
        child.node.is_reusable_output = True
        return child.node

    def _descend(self, edge: _Edge, kept_keys: Sequence[Hashable], tokens: Sequence[int]) -> _Edge:
        """Follow those keys from the end of `edge`, splitting and adding as needed, to an edge that ends with them."""
        keys = _readable(kept_keys)
        stop = len(keys)
        while (first := edge.stop) < stop:
            children, key = self._children[edge], keys[first]
            child = children.get(key)
            if child is None:
                above = edge.node
                child = children[key] = _Edge(Node(above, above.end, above.end + sum(tokens[first:])), kept_keys, stop)
            elif child.stop > first + 1:
                shared = first_difference(keys, _readable(child.keys), first + 1, child.stop)
                if shared < child.stop:
                    child = children[key] = self._split(child, shared, sum(tokens[first:shared]))
            edge = child
        return edge

    def _split(self, lower: _Edge, stop: int, tokens: int) -> _Edge:
        """Returns the upper part, which has that many tokens and ends after `stop` segments."""
        node = lower.node
        upper = _Edge(Node(node.parent, node.start, node.start + tokens), lower.keys, stop)
        self._children[upper] = {lower.keys[stop]: lower}
        node.parent, node.start = upper.node, upper.node.end
        return upper


def _readable(keys: Sequence[Hashable]) -> Sequence[Hashable]:
    return keys[:] if type(keys) is PackedIds else keys
