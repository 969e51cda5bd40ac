"""A request inside SGLang."""

from kvsim.cache.forest import Path
from kvsim.cache.radix import RadixNode
from kvsim.engines.request import EngineRequest
from kvsim.record import Record
from kvsim.tiers.connector import KVLoad


class SglangRequest(EngineRequest):
    # These are set only for a hybrid model, at its admission.
    num_branch_tokens: int
    """How far its full-attention KV matched. Where that is beyond its hit, a window or state is saved there."""
    second_lock_start: int
    """In the second pool it has locked `last_node`, and the ancestors that end after this."""
    window_start: int
    """It has freed its window slots before this."""
    num_chunks: int
    num_states: int
    """Those that it holds outside the tree."""
    num_tracked_tokens: int
    """Where the state stands that its prefill copied aside, until that enters the tree. Otherwise 0."""
    untracked: tuple[int, ...]
    """Where decoding would have copied its state aside, had the step not been a mixed one."""

    def __init__(self, record: Record, path: Path, max_tokens: int) -> None:
        super().__init__(record, path, max_tokens)
        self.last_node: RadixNode | None = None
        """The tree node that it has locked, or None while it holds no KV. Its tokens beyond that node are private."""
        self.extend_start = self.extend_end = 0
        """Its latest prefill chunk."""
        self.kv_load: KVLoad | None = None
        """What the connector will load beside that chunk. It lies between the hit on the GPU and `extend_start`."""
        self.num_inserted_tokens = 0
        """How far it has been inserted into the tree since its admission, and so is counted in `hit_count`."""
        self.admitted_s = 0.0

    @property
    def num_committed_tokens(self) -> int:
        """Under speculation, those that are known to have KV. A prefill's token may still be in flight."""
        return max(self.num_tokens - 1, self.extend_end)
