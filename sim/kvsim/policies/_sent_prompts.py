"""What a router remembers of the prompts that it sent, where it is not told what the caches hold.

It is a trie of its own because each replica's share of it is forgotten apart, and token by token.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable

from kvsim.policies._request import Request


class _Piece:
    __slots__ = ("by_tokens", "children", "held", "start")

    def __init__(self, start: int) -> None:
        self.start = start
        self.children: dict[Hashable, _Piece] = {}
        self.held: dict[int, int] = {}
        """How many of its leading tokens each replica is thought to have. The latest to be sent them comes last."""
        self.by_tokens: dict[int, int] | None = None
        """The same as sets of replicas, from when it is first asked for."""

    def groups(self) -> dict[int, int]:
        if self.by_tokens is None:
            self.by_tokens = {}
            for replica, tokens in self.held.items():
                self.regroup(replica, 0, tokens)
        return self.by_tokens

    def regroup(self, replica: int, old_tokens: int, new_tokens: int) -> None:
        if (groups := self.by_tokens) is not None:
            for tokens in (old_tokens, new_tokens):
                if tokens and (bits := groups.pop(tokens, 0) ^ 1 << replica):
                    groups[tokens] = bits


class SentPrompts:
    """Per replica, the `capacity_tokens` most recently sent. It forgets token by token, from a prompt's end, so that
    nothing depends on where the prompts are cut into pieces.
    """

    def __init__(self, capacity_tokens: int, leading_tokens: int | None = None) -> None:
        self._capacity_tokens = capacity_tokens
        self._leading_tokens = leading_tokens
        self._root = _Piece(0)
        self._by_age: defaultdict[int, OrderedDict[_Piece, None]] = defaultdict(OrderedDict)
        self._tokens: defaultdict[int, int] = defaultdict(int)

    def compared_tokens(self, request: Request) -> int:
        return min(request.prompt_tokens, self._leading_tokens or request.prompt_tokens)

    def matches(self, request: Request, replicas: int | None = None) -> dict[int, int]:
        """The leading tokens that each replica was sent, if any. Among equals, the latest to be sent them is last.

        `replicas` leaves out those from that index on, which have failed.
        """
        matched: dict[int, int] = {}
        for piece in self._pieces(request):
            for replica, tokens in piece.held.items():
                matched.pop(replica, None)
                matched[replica] = piece.start + tokens
        return matched if replicas is None else {index: n for index, n in matched.items() if index < replicas}

    def by_match(self, request: Request, replicas: int) -> dict[int, int]:
        """As `Fleet.by_hit`: for each length of a match, 0 too, the set that has it among the first `replicas`."""
        groups, left = {}, (1 << replicas) - 1
        for piece in reversed(self._pieces(request)):
            for tokens, bits in piece.groups().items():
                if found := bits & left:
                    groups[piece.start + tokens] = found
                    left ^= found
        if left:
            groups[0] = left
        return groups

    def longest(self, request: Request, replicas: int) -> tuple[int, int]:
        """The longest match among the first `replicas`, and the latest of them to be sent it. (0, 0) if none was."""
        pieces, limit = self._pieces(request), self.compared_tokens(request)
        for place in reversed(range(len(pieces))):
            piece, most, holder = pieces[place], 0, 0
            for replica, tokens in reversed(piece.held.items()):
                if tokens > most and replica < replicas:
                    most, holder = tokens, replica
                    if piece.start + tokens >= min(request._tokens.ends[place], limit):
                        break
            if most:
                return piece.start + most, holder
        return 0, 0

    def add(self, request: Request, replica: int) -> None:
        limit, by_age = self.compared_tokens(request), self._by_age[replica]
        piece, start, path = self._root, 0, []
        for key, end in zip(*request._tokens, strict=True):
            if start >= limit:
                break
            piece = piece.children.get(key) or piece.children.setdefault(key, _Piece(start))
            tokens = min(end, limit) - start
            if (before := piece.held.pop(replica, 0)) != tokens:
                self._tokens[replica] += tokens - before
                piece.regroup(replica, before, tokens)
            piece.held[replica] = tokens
            path.append(piece)
            start = end
        for piece in reversed(path):
            by_age[piece] = None
            by_age.move_to_end(piece)
        self._forget(replica)

    def _pieces(self, request: Request) -> list[_Piece]:
        """Those of the prompt, as far as some replica has them."""
        pieces, piece = [], self._root
        for key in request._tokens.keys:
            child = piece.children.get(key)
            if child is None or not child.held:
                break
            pieces.append(piece := child)
        return pieces

    def _forget(self, replica: int) -> None:
        by_age = self._by_age[replica]
        while (excess := self._tokens[replica] - self._capacity_tokens) > 0:
            piece = next(iter(by_age))
            dropped = min(excess, piece.held[replica])
            self._tokens[replica] -= dropped
            piece.regroup(replica, piece.held[replica], piece.held[replica] - dropped)
            piece.held[replica] -= dropped
            if not piece.held[replica]:
                del piece.held[replica], by_age[piece]
