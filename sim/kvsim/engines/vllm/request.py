"""A request inside vLLM."""

from kvsim.cache.block_pool import BlockTable
from kvsim.cache.forest import Node, Path
from kvsim.cache.group_cache import Held
from kvsim.engines.request import EngineRequest
from kvsim.record import Record

State = tuple[Node, int]
"""A Mamba state: its block, and the node that holds that."""


class VllmRequest(EngineRequest):
    load_pass: int
    """The scheduler's pass in which its load began."""
    # Set only for a hybrid model.
    group_blocks: "list[GroupBlocks]"
    """Its blocks in each kind of group besides full attention."""
    junction: int
    """Where full attention's hit ended at its admission, if the other groups cut that short, or 0."""
    checkpoints: list[int]
    """In order, the lengths at which it saves its windows or its state."""
    num_cacheable_tokens: int
    """Every group has hashed its blocks up to there."""
    num_slots: int
    release_at: int
    """No group has anything to do until it needs more than `num_slots`, or has processed that many tokens."""

    def __init__(self, record: Record, path: Path, max_tokens: int, arrival_index: int) -> None:
        super().__init__(record, path, max_tokens)
        self.rank = (record.request.priority, arrival_index)
        self.block_table: BlockTable | None = None
        """None while it waits."""
        self.is_prefilling = True
        self.num_output_placeholders = 0
        """Tokens that scheduled steps will yield, and that the scheduler has not seen yet."""
        self.kv_loaded_ps = 0
        """Until then it holds its blocks and waits for the connector, while other requests go past."""
        self.has_reusable_output = path[-1].is_reusable_output
        self.num_hashed_tokens = 0
        """The tokens whose full blocks vLLM would have hashed by now."""


class GroupBlocks:
    """Blocks `first..stop`, in each group of one kind."""

    release_at: int

    def __init__(self, first: int, stop: int, held: list[Held]) -> None:
        self.first = first
        self.stop = stop
        self.held = held
        self.num_cached = stop
        """The blocks before it have been hashed, or passed over."""


class MambaBlocks(GroupBlocks):
    def __init__(self, first: int, stop: int, held: list[Held]) -> None:
        super().__init__(first, stop, held)
        self.states: list[int] = []
        """The only blocks that it has, in order."""
        self.num_speculative = 0
        self.resume: int | None = None
        self.hit: State | None = None
        self.tip: State | None = None
