"""Who sent a trace's requests, and how much of each prompt other users sent too."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from kvsim_traces.cached_prefixes import LARGEST_BLOCK_TOKENS
from kvsim_traces.caveats import caveats_in
from kvsim_traces.shared import family, head
from kvsim_traces.token_tree import Keys, TokenNode, end_nodes, whole_keys
from kvsim_traces.trace import Trace, TraceRequest

SEVERAL = -1
"""In place of a user's number, for what more than one user sent."""
_REPLY_OPENING_TOKENS = 8  # A chat template's opening of a reply, which the next turn may spell differently.


def number_users(trace: Trace) -> list[int]:
    """Each request's user, numbered in order of first arrival.

    A user is a session. Many logs name none, and taking each of their requests for a user would make every chat's
    history look like a prefix that users share. So a request without a session belongs to an earlier one's user if it
    extends that whole prompt, and nobody else has sent that prompt.
    """
    requests = trace.requests
    sessions: dict[str, int] = {}
    owners: dict[TokenNode, int] = {}
    last_prompt_tokens: dict[TokenNode, int] = {}
    users, count = [], 0
    loose_tokens = _loose_tokens(trace)
    stems = [_stem(request, loose_tokens) for request in requests]
    for request, end in zip(requests, _ends(requests, stems), strict=True):
        user = count
        if request.session is not None:
            user = sessions.setdefault(request.session, count)
        else:
            known = end
            while known not in owners and known.parent is not None:
                known = known.parent
            known = known if known in owners else end
            extends = last_prompt_tokens.pop(known, request.prompt_tokens) < request.prompt_tokens
            if extends and owners.get(known, SEVERAL) != SEVERAL:
                user = owners[known]
            last_prompt_tokens[end] = request.prompt_tokens
        _claim(owners, end, user)
        users.append(user)
        count += user == count
    return users


def shared_depths(requests: Sequence[TraceRequest], users: Sequence[int]) -> list[int]:
    """For each request, how many of the leading keys of its `whole_keys` another user has too."""
    ends = _ends(requests, [whole_keys(request) for request in requests])
    owners: dict[TokenNode, int] = {}
    for end, user in zip(ends, users, strict=True):
        _claim(owners, end, user)
    depths: dict[TokenNode, int] = {}
    for end in ends:
        node, own = end, []
        while node not in depths and owners.get(node, SEVERAL) != SEVERAL:
            own.append(node)
            node = node.parent or node
        depths.update(dict.fromkeys([end, *own], depths.get(node, node.end)))
    return [depths[end] for end in ends]


def _claim(owners: dict[TokenNode, int], node: TokenNode, user: int) -> None:
    """That user has sent the path to `node`."""
    while node.parent is not None and owners.get(node) not in (user, SEVERAL):
        owners[node] = SEVERAL if node in owners else user
        node = node.parent


def sent_by_several(values: Sequence[Keys], users: Sequence[int]) -> set[Hashable]:
    """The values, given for each request, that occur under more than one user."""
    first: dict[Hashable, int] = {}
    several: set[Hashable] = set()
    lengths: dict[tuple[int | None, int], int] = {}  # how much of each shared list has been seen under each user
    for own, user in zip(values, users, strict=True):
        start = 0 if family(own) is None else lengths.get((family(own), user), 0)
        lengths[family(own), user] = max(start, len(own))
        several.update([value for value in own[start:] if first.setdefault(value, user) != user])
    return several


def _stem(request: TraceRequest, loose_tokens: int) -> Keys:
    """The part of a prompt that its conversation's next turn is sure to repeat."""
    kept = len(request.segment_keys)
    while kept > 1 and request.segment_tokens[kept - 1] <= loose_tokens:
        kept -= 1
        loose_tokens -= request.segment_tokens[kept]
    return head(request.segment_keys, kept)


def _loose_tokens(trace: Trace) -> int:
    """How much of a prompt's end the trace may not show as repeated by the next turn."""
    if "inferred_prefixes" in caveats_in(trace.warnings):
        return LARGEST_BLOCK_TOKENS
    return trace.block_tokens - 1 if trace.block_tokens else _REPLY_OPENING_TOKENS


def _ends(requests: Sequence[TraceRequest], prompts: Sequence[Keys]) -> list[TokenNode]:
    """`end_nodes`, with one tree for each cache salt and adapter."""
    by_salt = defaultdict(list)
    for position, request in enumerate(requests):
        by_salt[request.namespace].append(position)
    ends: dict[int, TokenNode] = {}
    for positions in by_salt.values():
        ends.update(zip(positions, end_nodes(prompts[position] for position in positions), strict=True))
    return [ends[position] for position in range(len(requests))]
