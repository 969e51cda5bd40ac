"""What a step and a request cost, in whole picoseconds."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Final, NamedTuple

from kvsim.clock import PS_PER_S, to_ps
from kvsim.hardware.deployment import Deployment
from kvsim.hardware.forward import ForwardPass
from kvsim.hardware.lines import UNLIMITED_STEPS, Line
from kvsim.hardware.pairs import attended_pairs, chunked_pairs

Prefills = Sequence[tuple[int, int]]
"""Each is its new tokens, and the tokens that it has in KV already."""
CONTEXT_GRID: Final = 16
"""Under speculation a context is priced at its expected length, in sixteenths of a token. Sums of those are exact."""
# Of a step's prefill attention, what comes before the tile of its longest decode. The mixed tables give 0.57 to 0.69.
_PREFILL_AHEAD: Final = 0.6


class FrontEndCosts(NamedTuple):
    """See `ServingCosts`. The intake and the streams are shared out among the processes already."""

    request_ps: int
    intake_ps: int
    token_ps: int
    """Tokenising and, with prefix caching, hashing."""
    stream_ps: int
    processes: int


class _Memoised:
    """The costs by token count and by sequence count, which all replicas of a deployment share."""

    def __init__(self, deployment: Deployment) -> None:
        self.forward = forward = ForwardPass(deployment)
        self._deployment = deployment
        self._by_sequences: dict[int, int] = {}
        self._by_tokens: dict[int, int] = {}
        self.rank_ps: Callable[[int], int] = cache(lambda tokens: to_ps(forward.rank_s(tokens)))
        self.shared_ps: Callable[[int, int], int] = lru_cache(2**16)(lambda n, most: to_ps(forward.shared_s(n, most)))

    def tokens_ps(self, tokens: int) -> int:
        if (time_ps := self._by_tokens.get(tokens)) is None:
            time_ps = self._by_tokens[tokens] = to_ps(self.forward.body_s(tokens))
        return time_ps

    def sequences_ps(self, sequences: int) -> int:
        if (time_ps := self._by_sequences.get(sequences)) is None:
            serving, speculation = self._deployment.fitted.serving, self._deployment.speculation
            logits = sequences * speculation.verify_tokens if speculation else sequences
            sampling_s = self.forward.head_s(logits) + serving.step_s + sequences * serving.sequence_s
            time_ps = self._by_sequences[sequences] = to_ps(sampling_s + self.forward.drafting_s(sequences))
        return time_ps


_memoised = lru_cache(maxsize=4)(_Memoised)


class _SpanCosts(NamedTuple):
    """A `Span` of every layer that has one of its length."""

    limit: int
    key_ps: int
    pair_ps: float


def _spans(forward: ForwardPass, grid: int, *, chunked: bool) -> list[_SpanCosts]:
    by_limit: dict[int, tuple[float, float]] = {}
    for layers, costs in forward.mixers:
        for span in costs.spans:
            if span.chunked == chunked:
                key_s, pair_s = by_limit.get(span.limit, (0, 0))
                by_limit[span.limit] = key_s + layers * span.key_s, pair_s + layers * span.pair_s
    return [
        _SpanCosts(limit, to_ps(key_s / grid) * grid, pair_s * PS_PER_S) for limit, (key_s, pair_s) in by_limit.items()
    ]


def _longest(contexts: Sequence[float]) -> float:
    """Compiled, this is several times as quick as `max`."""
    longest = 0.0
    for context in contexts:
        if context > longest:
            longest = context
    return longest


def _times(tokens: float, token_ps: int) -> int:
    """Exact for tokens on the `CONTEXT_GRID`, however large the product."""
    return int(tokens * CONTEXT_GRID) * token_ps // CONTEXT_GRID


class StepCosts:
    """A step takes the GPU's time plus the host's, or the longer of the two when scheduling overlaps.

    For a given batch, that is piecewise linear in each context with whole coefficients, so leaps are exact.
    """

    def __init__(
        self, deployment: Deployment, *, overlap: bool, prefix_caching: bool, tokens_per_step: float = 1
    ) -> None:
        """`tokens_per_step` is by how much each decode lengthens a context, on the `CONTEXT_GRID`."""
        serving, speculation = deployment.fitted.serving, deployment.speculation
        self._memoised = _memoised(deployment)
        forward = self._memoised.forward
        self.decode_tokens = speculation.verify_tokens if speculation else 1
        """The tokens that a step computes for each decode."""
        self._tokens_per_step, grid = tokens_per_step, CONTEXT_GRID if speculation else 1
        self._deployment, self._forward, self._overlap = deployment, forward, overlap

        def over_layers_ps(cost: str) -> int:
            return to_ps(sum([layers * getattr(costs, cost) for layers, costs in forward.mixers]))

        self._attention, self._chunks = _spans(forward, grid, chunked=False), _spans(forward, grid, chunked=True)
        self._full_key_ps = sum(span.key_ps for span in self._attention if not span.limit)
        self._windows = [span for span in self._attention if span.limit]
        self._prefill_token_ps = over_layers_ps("prefill_token_s")
        self._prefill_sequence_ps = over_layers_ps("prefill_sequence_s")
        self._decode_sequence_ps = over_layers_ps("decode_sequence_s")
        self._cached_token_ps = over_layers_ps("cached_token_s")
        self._longest_context_ps = over_layers_ps("longest_context_s") // grid * grid
        self._is_linear = not (self._windows or self._chunks or self._longest_context_ps)
        self._longest_prefill_ps = over_layers_ps("longest_prefill_s")
        self._mixed_sequence_ps, self._mixed_key_ps = over_layers_ps("mixed_sequence_s"), over_layers_ps("mixed_key_s")
        self._tile_key_ps = over_layers_ps("tile_key_s")
        self._split_tokens = max(costs.split_tokens for _, costs in forward.mixers)

        # SGLang's host prepares the drafting, the verifying and the draft's catching up as three batches.
        batches = 3 if deployment.draft and deployment.engine == "sglang" else 1
        aged = deployment.aged(serving.host_per_release)
        self._host_step_ps = to_ps(aged * batches * serving.host_step_s)
        self._host_sequence_ps = to_ps(aged * (serving.host_sequence_s + bool(speculation) * serving.draft_sequence_s))
        self._eager_launch_ps = to_ps(forward.eager_launch_s)
        self._piecewise_launch_ps = round(self._eager_launch_ps * serving.piecewise_launch_share)
        self._piecewise_tokens = deployment.piecewise_graph_tokens
        largest = deployment.rules.full_graph_requests if deployment.cuda_graphs else 0
        largest = deployment.default_graph_size if largest is None else largest
        # vLLM's flags count tokens, and SGLang's count requests.
        self._full_graph_tokens = largest * (self.decode_tokens if deployment.engine == "sglang" else 1)
        processes = deployment.rules.front_ends
        self.front_end = FrontEndCosts(
            to_ps(serving.request_s),
            to_ps(serving.intake_s / processes),
            to_ps(serving.tokenise_token_s + prefix_caching * serving.hash_token_s),
            to_ps(serving.stream_s / processes),
            processes,
        )

        self.on_step: Callable[[Prefills, Sequence[float]], None] | None = None
        """Hears of each step, or first step of a leap, that is costed."""
        self._largest_step_tokens = self._longest_prefill_tokens = 0
        self._expanded_a_prefix = False
        self._longest_decode_tokens = float(deployment.fitted.kernels.max_decode_context_tokens)

    def step_ps(self, prefills: Prefills, decodes: Sequence[float]) -> int:
        """`decodes` are contexts, counting the new token."""
        if self.on_step:
            self.on_step(prefills, decodes)
        gpu_ps, tokens = self._sequence_work(prefills, decodes)
        floor_ps, extra_ps = self._host_ps(len(prefills) + len(decodes), tokens, not prefills)
        gpu_ps += self._memoised.tokens_ps(tokens)
        return (gpu_ps if gpu_ps > floor_ps else floor_ps) + extra_ps

    def decode(self, contexts: Sequence[float]) -> Line:
        if self.on_step:
            self.on_step((), contexts)
        tokens = len(contexts) * self.decode_tokens
        line = self._decode_line(contexts, self._memoised.tokens_ps(tokens))
        return self._with_host(line, self._host_ps(len(contexts), tokens, True))

    def rank_ps(self, prefills: Prefills, decodes: Sequence[float]) -> int:
        """What one of several ranks does by itself in a step."""
        gpu_ps, tokens = self._sequence_work(prefills, decodes)
        return gpu_ps + self._memoised.rank_ps(tokens)

    def rank_line(self, contexts: Sequence[float]) -> Line:
        return self._decode_line(contexts, self._memoised.rank_ps(len(contexts) * self.decode_tokens))

    def group_line(self, slowest: Line, tokens: Sequence[int], sequences: int, *, only_decodes: bool) -> Line:
        """A step of all ranks, which wait for the slowest in every layer. `sequences` are the most in one rank."""
        most = max(tokens)
        first_ps, growth_ps, max_steps = slowest
        line = first_ps + self._memoised.shared_ps(sum(tokens), most), growth_ps, max_steps
        return self._with_host(line, self._host_ps(sequences, most, only_decodes))

    def attention_ps(self, prefills: Prefills, decodes: Sequence[float]) -> int:
        """The part of `step_ps` that the GPU spends in attention and recurrences, over all layers."""
        work_ps = self._mixed_attention(prefills, decodes)[0] if prefills else self._decode_attention_ps(decodes)
        return to_ps(self._forward.attention_launch_s) + work_ps

    def request_ps(self, prompt_tokens: int) -> int:
        """The latency of a front end that has nothing else to do."""
        return self.front_end.request_ps + self.front_end.intake_ps + prompt_tokens * self.front_end.token_ps

    def warnings(self) -> list[str]:
        """Where the steps so far left the calibrated range, or rest on an approximation."""
        kernels = self._deployment.fitted.kernels
        found = list(self._forward.approximations)
        for what, reached, limit in (
            ("Steps", self._largest_step_tokens, kernels.max_step_tokens),
            ("Prompts", self._longest_prefill_tokens, kernels.max_prefill_context_tokens),
            ("Decoding contexts", self._longest_decode_tokens, kernels.max_decode_context_tokens),
        ):
            if reached > limit:
                found.append(
                    f"{what} of over {limit:,} tokens are outside the calibrated range of profile "
                    f"{self._deployment.gpu.name}; their cost is extrapolated."
                )
        if self._expanded_a_prefix:
            found.append(
                "No table times MLA's prefill over cached tokens or over an earlier chunk; that cost is estimated from "
                "the arithmetic and the bytes moved."
            )
        return found

    def _sequence_work(self, prefills: Prefills, decodes: Sequence[float]) -> tuple[int, int]:
        """The GPU's time for attention and sampling, and the tokens for the rest."""
        tokens = len(decodes) * self.decode_tokens
        if prefills:
            gpu_ps, new_tokens = self._mixed_attention(prefills, decodes)
            tokens += new_tokens
        else:
            gpu_ps = self._decode_attention_ps(decodes)
        if tokens > self._largest_step_tokens:
            self._largest_step_tokens = tokens
        return gpu_ps + self._memoised.sequences_ps(len(prefills) + len(decodes)), tokens

    def _mixed_attention(self, prefills: Prefills, decodes: Sequence[float]) -> tuple[int, int]:
        """The time for attention in a step that has prefills, and their tokens."""
        prefill_ps = tokens = most_tokens = longest = 0
        for new_tokens, cached_tokens in prefills:
            prefill_ps += self._prefill_attention_ps(new_tokens, cached_tokens)
            tokens += new_tokens
            if new_tokens > most_tokens:
                most_tokens = new_tokens
            if cached_tokens > longest:
                longest = cached_tokens
        total_ps = prefill_ps + most_tokens * self._longest_prefill_ps
        if decodes:
            total_ps += self._decode_attention_ps(decodes) + len(decodes) * self._mixed_sequence_ps
            if self._mixed_key_ps:
                total_ps += int(sum(decodes)) * self._mixed_key_ps
        if key_ps := self._tile_key_ps:
            if most_tokens < self._split_tokens:
                key_ps = key_ps * most_tokens // self._split_tokens
            slowest_ps = int(_longest(decodes) * key_ps + _PREFILL_AHEAD * prefill_ps) if decodes else 0
            total_ps = max(total_ps, max(slowest_ps, longest * key_ps))
        return total_ps, tokens

    def _decode_line(self, contexts: Sequence[float], tokens_ps: int) -> Line:
        batch, pace = len(contexts), self._tokens_per_step
        gpu_ps = self._decode_attention_ps(contexts) + tokens_ps + self._memoised.sequences_ps(batch)
        growth_ps, max_steps = batch * self._full_key_ps + self._longest_context_ps, UNLIMITED_STEPS
        for window, key_ps, _ in self._windows:
            if growing := [context for context in contexts if context < window]:
                growth_ps += len(growing) * key_ps
                max_steps = min(max_steps, int((window - max(growing)) // pace) + 1)
        for chunk, key_ps, _ in self._chunks:
            growth_ps += batch * key_ps
            max_steps = min(max_steps, -int((max([(context - 1) % chunk for context in contexts]) - chunk) // pace))
        return gpu_ps, _times(pace, growth_ps), max_steps

    def _with_host(self, line: Line, host_ps: tuple[int, int]) -> Line:
        gpu_ps, growth_ps, max_steps = line
        floor_ps, extra_ps = host_ps
        if gpu_ps >= floor_ps:
            return gpu_ps + extra_ps, growth_ps, max_steps
        if growth_ps:
            max_steps = min(max_steps, (floor_ps - gpu_ps) // growth_ps + 1)
        return floor_ps + extra_ps, 0, max_steps

    def _launch_ps(self, tokens: int, *, only_decodes: bool) -> int:
        if only_decodes and tokens <= self._full_graph_tokens:
            return 0
        if tokens > self._piecewise_tokens or (only_decodes and self._deployment.engine == "sglang"):
            return self._eager_launch_ps
        return self._piecewise_launch_ps

    def _host_ps(self, sequences: int, tokens: int, only_decodes: bool) -> tuple[int, int]:
        """The host's time that runs beside the GPU's, and the time that is added to it."""
        launch_ps = self._launch_ps(tokens, only_decodes=only_decodes)
        scheduling_ps = self._host_step_ps + sequences * self._host_sequence_ps
        return (launch_ps + scheduling_ps, 0) if self._overlap else (launch_ps, scheduling_ps)

    def _decode_attention_ps(self, contexts: Sequence[float]) -> int:
        context_tokens = longest = 0.0
        for context in contexts:
            context_tokens += context
            longest = context if context > longest else longest
        if longest > self._longest_decode_tokens:
            self._longest_decode_tokens = longest
        total_ps = _times(context_tokens, self._full_key_ps) + len(contexts) * self._decode_sequence_ps
        if self._is_linear:
            return total_ps
        for window, key_ps, _ in self._windows:
            total_ps += _times(sum([context if context < window else window for context in contexts]), key_ps)
        for chunk, key_ps, _ in self._chunks:
            total_ps += _times(sum([(context - 1) % chunk + 1 for context in contexts]), key_ps)
        return total_ps + _times(longest, self._longest_context_ps)

    def _prefill_attention_ps(self, new_tokens: int, cached_tokens: int) -> int:
        if new_tokens + cached_tokens > self._longest_prefill_tokens:
            self._longest_prefill_tokens = new_tokens + cached_tokens
        compute_ps, reading_ps = 0.0, 0
        for window, key_ps, pair_ps in self._attention:
            compute_ps += attended_pairs(new_tokens, cached_tokens, window) * pair_ps
            reading_ps += min(cached_tokens, window or cached_tokens) * key_ps
        for chunk, key_ps, pair_ps in self._chunks:
            compute_ps += chunked_pairs(new_tokens, cached_tokens, chunk) * pair_ps
            reading_ps += cached_tokens % chunk * key_ps
        # A few tokens over a long cached prefix wait on memory, as a decode does.
        total_ps = max(int(compute_ps), reading_ps) + new_tokens * self._prefill_token_ps + self._prefill_sequence_ps
        if self._cached_token_ps and cached_tokens:
            self._expanded_a_prefix = True
            total_ps += cached_tokens * self._cached_token_ps
        return total_ps
