"""A trace as a cache with no engine sees it: the runs of blocks that each request asks for, in order."""

from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from kvsim.cache.forest import Forest, Line, Node, head_of, path_to, stretches_to
from kvsim.cache.segments import identity_of, segments
from kvsim_traces.format_base import Unnamed
from kvsim_traces.trace import Trace, TraceRequest


class Run(Struct, eq=False, gc=False):
    """Blocks `first..stop` of a sequence, which every request wants whole or not at all. The last may be partial."""

    first: int
    stop: int
    blocks: int
    tokens: int


class LineHead(Run):
    """The blocks of a line of the forest up to some node. Heads of one line overlap, and only `LruCurve` takes them."""

    line: Line


class Access(Struct, gc=False):
    request: TraceRequest
    wanted: list[Run]
    """In the prompt's order. A run whose `first` is 0 starts a new sequence; any other continues the one before."""
    stored: list[Run]
    """What the request leaves in the cache, each run once. The head is the most recent."""

    @property
    def looked_up(self) -> list[Run]:
        return [] if self.request.skips_cache_read else self.wanted


class Totals(NamedTuple):
    """The hits of a whole trace."""

    blocks: int
    tokens: int
    request_shares: float
    """The sum, over requests, of the share of the prompt that hit."""


def prefix_accesses(
    trace: Trace, block_tokens: int, forest: Forest | None = None, *, joined: bool = False
) -> list[Access]:
    """A block belongs to the forest node of its last token. Outputs are cached if any prompt repeats one.

    If `joined`, a prompt has one run for each stretch of its path, and otherwise one for each node.
    """
    forest = forest or Forest(trace.requests)
    partial_ids = trace.partial_block_ids and block_tokens == trace.block_tokens
    joined = joined and not partial_ids  # a run can have a partial block only at its end
    runs: dict[Node, Run] = {}

    def new_run(node: Node, *, with_partial_block: bool = False) -> Run:
        line = node.line if joined else None
        first = (line.head if line else node).start // block_tokens
        end = node.end if with_partial_block else node.end - node.end % block_tokens
        stop = -(-end // block_tokens)
        sizes = first, stop, stop - first, end - first * block_tokens
        runs[node] = run = LineHead(*sizes, line) if line else Run(*sizes)
        return run

    accesses = []
    for position, request in enumerate(trace.requests):
        tip = forest.prompt_end(position)
        if partial_ids and tip not in runs and not isinstance(request.segment_keys[-1], Unnamed):
            new_run(tip, with_partial_block=True)
        nodes = stretches_to(tip) if joined else path_to(tip)
        wanted = [run for node in nodes if (run := runs.get(node) or new_run(node)).blocks]
        accesses.append(Access(request, wanted, wanted))
    for position, output in _cached_outputs(forest, runs).items():
        if (run := runs.get(output) or new_run(output)).blocks:
            before = [other for other in accesses[position].wanted if other.first != run.first or not joined]
            accesses[position].stored = [*before, run]
    return accesses


def _cached_outputs(forest: Forest, wanted: Iterable[Node]) -> dict[int, Node]:
    outputs = forest.reusable_outputs
    reach = {head_of(node): node.end for node in sorted(wanted, key=attrgetter("end"))} if outputs else {}
    return outputs if any(reach.get(head_of(output), 0) >= output.end for output in outputs.values()) else {}


def segment_accesses(trace: Trace, block_tokens: int) -> list[Access]:
    """Each segment is a sequence of its own, whose partial last block can be hit too. So is an output, if quoted."""
    runs: dict[Hashable, Run] = {}
    accesses = []
    for request in trace.requests:
        wanted = []
        for identity, _, tokens in segments(request):
            blocks = -(-tokens // block_tokens)
            wanted.append(runs.setdefault(identity, Run(0, blocks, blocks, tokens)))
        accesses.append(Access(request, wanted, list(dict.fromkeys(wanted))))
    for access in (access for access in accesses if access.request.output_segment is not None):
        for private in (False, True):
            run = runs.get(identity_of(access.request.output_segment, access.request, private=private))
            if run and run not in access.stored:
                access.stored.append(run)
    return accesses
