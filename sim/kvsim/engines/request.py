"""A request inside an engine."""

from kvsim.cache.forest import Path
from kvsim.policies import Waiting
from kvsim.record import Record


class EngineRequest:
    """Every `num_…_tokens` counts from the start of the prompt."""

    policy_view: Waiting  # set only where a policy is plugged in

    def __init__(self, record: Record, path: Path, max_tokens: int) -> None:
        self.record = record
        self.path = path
        self.num_prompt_tokens: int = record.request.prompt_tokens
        self.num_tokens: int = self.num_prompt_tokens
        """The prompt and the output so far."""
        self.num_computed_tokens = 0
        """Those that have KV, or will once the scheduled steps are done."""
        self.max_tokens = max_tokens
        """The limit on the output, as the engine knows it."""
        self.num_tokens_limit: int = self.num_prompt_tokens + max_tokens
        self.num_final_tokens: int = self.num_prompt_tokens + record.request.output_tokens
        """Where the trace says that it stops. No scheduling decision may read this."""
        self.awaits_first_token = False
        """It has got no token since it was last admitted."""
        self.finished = False
        self.last_token_ps = self.max_token_gap_ps = 0
        self.num_verify_steps = 0
        """Under speculation, the steps in which its drafts were judged."""

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.num_prompt_tokens
