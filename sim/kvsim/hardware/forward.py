"""One forward pass of a deployment, as sums of kernels. Times are in seconds."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from kvsim.hardware.deployment import Deployment, Projection
from kvsim.hardware.formats import Part
from kvsim.hardware.kernel_choice import KernelChoice
from kvsim.hardware.kernels import ExpertShape
from kvsim.hardware.mixer_costs import MixerCosts, mixer_costs
from kvsim.hardware.parallelism import GPUS_IN_A_NODE, NETWORK_BYTES_PER_S, NETWORK_LATENCY_S


class ForwardPass:
    """The parts of a pass, split by what each depends on, so that callers can memoise them apart."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        model, serving = deployment.model, deployment.fitted.serving
        choice, peak = KernelChoice(deployment), deployment.gpu.device
        self.approximations = choice.approximations
        self._device = device = replace(
            peak,
            bf16_flops=peak.bf16_flops * serving.sustained_flops_share,
            fp8_flops=peak.fp8_flops * serving.sustained_flops_share,
            memory_bytes_per_s=peak.memory_bytes_per_s * serving.sustained_bandwidth_share,
        )
        # vLLM fuses them as it compiles the model, which it does not when it runs eagerly.
        unfused_share = serving.unfused_input_share if deployment.cuda_graphs or deployment.engine != "vllm" else 1.0
        matmuls = {projection.format: choice.matmul(projection.format) for projection in deployment.projections}
        self._matmuls = {
            weights: replace(matmul, input_passes=matmul.input_passes * unfused_share)
            for weights, matmul in matmuls.items()
        }
        self._projections = [(matrix, self._timer(matrix)) for matrix in deployment.projections]
        self._head = choice.matmul(deployment.dtype)
        if moe := model.moe:
            self._experts = choice.experts(deployment.format_of("experts"))
            split = (1, deployment.expert_gpus) if deployment.expert_parallel else (deployment.expert_gpus, 1)
            width = moe.width if model.gated_mlp else moe.width * 2 / 3  # two matrices, where the formula has three
            self._expert_shape = ExpertShape(moe.latent or model.hidden, width, moe.experts, moe.top_k, *split)
        parallel = deployment.parallel
        self._in_rank = choice.collectives(deployment.tp) if deployment.tp > 1 else None
        exchanges = parallel.groups > 1 or (parallel.all_to_all and deployment.expert_gpus > 1)
        self._over_ranks = choice.collectives(deployment.expert_gpus) if exchanges else None
        self.mixers = [(mixer.layers, mixer_costs(mixer, deployment, device, choice)) for mixer in deployment.mixers]
        """Each kind's number of layers, and the costs of one."""

        # A block is a mixer or an MLP, with its norm and its all-reduce. Most layers have two.
        self._blocks = sum(part.layers for part in (*model.mixers, *(mlp for mlp in model.mlps if not mlp.shared)))
        self._blocks += moe.layers if moe else 0
        self._dense_blocks = sum(mlp.layers for mlp in model.mlps if not mlp.shared)
        self._all_reduces = self._blocks
        if self._over_ranks:  # which then takes the place of the all-reduce
            self._all_reduces -= (moe.layers if moe else 0) + self._dense_blocks * parallel.shares_dense_mlp
        self._rotated = sum(layers * costs.elementwise_width for layers, costs in self.mixers) / (self._blocks / 2)
        self._activated = sum(mlp.layers * mlp.width for mlp in model.mlps) / (self._blocks / 2 * deployment.tp)

        self.attention_launch_s = sum(layers * costs.launch_s for layers, costs in self.mixers)
        self._fixed_s = self.attention_launch_s + self._launch_correction_s()
        self.eager_launch_s = self._blocks / 2 * serving.eager_layer_s + (
            moe.layers * serving.eager_experts_s if moe else 0
        )
        """Launching every kernel from Python."""
        for layers, costs in self.mixers:
            for overhead in filter(None, map(serving.layer_overheads.get, costs.overheads)):
                self._fixed_s += layers * overhead.layer_s
                self.eager_launch_s += layers * overhead.eager_layer_s
        self.eager_launch_s *= deployment.aged(serving.host_per_release)
        if model.residual_streams > 1:
            choice.note_estimate("hyper-connections")
        if deployment.options.lora_rank:
            choice.note_estimate("LoRA's kernels")
        if parallel.pp > 1 and deployment.gpus > GPUS_IN_A_NODE:
            choice.all_reduce(deployment.gpus)  # for its note on the links between nodes
        self._draft = ForwardPass(deployment.draft) if deployment.draft else None
        if self._draft and (speculation := deployment.speculation):
            self.mixers += [(layers, _repeated(costs, speculation.passes)) for layers, costs in self._draft.mixers]
            self.eager_launch_s += speculation.passes * self._draft.eager_launch_s

    def _launch_correction_s(self) -> float:
        """What launches take in serving, beyond their sum in the tables. It can be negative."""
        deployment, serving = self._deployment, self._deployment.fitted.serving

        def matmul_s(part: Part) -> float:
            return self._matmuls[deployment.format_of(part)].launch_s

        launches_s = self._blocks / 2 * deployment.fitted.kernels.elementwise.launch_s + self.attention_launch_s
        launches_s += sum(matrix.layers * self._matmuls[matrix.format].launch_s for matrix in deployment.projections)
        for mixer, (layers, costs) in zip(deployment.mixers, self.mixers, strict=True):
            if costs.timed_whole:
                matrices = mixer.matrices(deployment.model.hidden)
                launches_s -= layers * (costs.launch_s + sum(matmul_s(matrix.part) for matrix in matrices))
        shared_s = sum(mlp.layers * 2 * matmul_s("shared") for mlp in deployment.model.mlps if mlp.shared)
        hidden_s = serving.launch_factor * shared_s * (1 - serving.shared_launch_share)
        return (serving.launch_factor - 1) * launches_s - hidden_s

    def body_s(self, tokens: int) -> float:
        """Every layer, except for what its mixer spends on each sequence. Other ranks are taken to have as many."""
        all_tokens = tokens * self._deployment.parallel.dp
        return self.rank_s(tokens) + self.shared_s(all_tokens, tokens) if self._over_ranks else self.rank_s(tokens)

    def rank_s(self, all_tokens: int) -> float:
        """The part of `body_s` that a rank does by itself. With no other ranks, that is all of it."""
        deployment, device = self._deployment, self._device
        model, fitted, tokens = deployment.model, deployment.fitted, math.ceil(all_tokens / deployment.parallel.cp)
        total_s = self._fixed_s
        for matrix, time_s in self._projections:
            if not (self._over_ranks and matrix.is_shared):
                total_s += matrix.layers * time_s(tokens)
        elementwise_s = fitted.kernels.elementwise.time_s(device, tokens, model.hidden, self._rotated, self._activated)
        total_s += self._blocks / 2 * elementwise_s
        if (streams := model.residual_streams) > 1:  # each block reads them twice, and writes them before and after
            total_s += self._blocks * fitted.kernels.elementwise.time_s(
                device, tokens, model.hidden * streams / 2, 0, 0
            )
        if not self._over_ranks:
            total_s += self._experts_s(tokens)
        if self._in_rank:
            reduce_s = self._in_rank.all_reduce_s(tokens * model.hidden)
            total_s += self._all_reduces * (reduce_s + fitted.serving.all_reduce_wait_s)
        if deployment.parallel.pp > 1:
            total_s += (deployment.parallel.pp - 1) * self._hop_s(tokens)
        return total_s + self._draft.rank_s(all_tokens) if self._draft else total_s

    def shared_s(self, tokens: int, most_in_a_rank: int) -> float:
        """The part of `body_s` that all ranks do together, on all of their tokens."""
        deployment, collectives = self._deployment, self._over_ranks
        if collectives is None:
            return 0
        model, parallel = deployment.model, deployment.parallel
        gather_and_scatter_s = 2 * collectives.all_gather_s(tokens * model.hidden)
        total_s = self._experts_s(tokens) + self._dense_blocks * parallel.shares_dense_mlp * gather_and_scatter_s
        total_s += sum(matrix.layers * time_s(tokens) for matrix, time_s in self._projections if matrix.is_shared)
        if moe := model.moe:
            on_one_gpu = math.ceil(most_in_a_rank / (deployment.tp * parallel.cp))
            all_to_all_s = collectives.all_to_all_s(on_one_gpu, moe.latent or model.hidden, moe.top_k)
            total_s += moe.layers * (all_to_all_s if parallel.all_to_all else gather_and_scatter_s)
        return total_s + self._draft.shared_s(tokens, most_in_a_rank) if self._draft else total_s

    def head_s(self, sequences: int) -> float:
        """The output head and sampling, for the last token of each sequence."""
        deployment, device = self._deployment, self._device
        model, rows = deployment.model, sequences * deployment.head_gpus / deployment.tp
        logits_s = self._head.time_s(device, deployment.dtype, rows, model.vocab / deployment.head_gpus, model.hidden)
        passes = deployment.fitted.serving.sampling_passes
        return logits_s + passes * 4 * sequences * model.vocab / device.memory_bytes_per_s

    def drafting_s(self, sequences: int) -> float:
        """The draft's heads, and its passes after the first. That one is over the step's own tokens, in `body_s`."""
        speculation, draft = self._deployment.speculation, self._draft
        if speculation is None or draft is None:
            return 0
        tokens, step_s = sequences * speculation.top_k, self._deployment.fitted.serving.step_s
        first_s = step_s + draft.head_s(sequences * speculation.depth // speculation.passes)
        return first_s + (speculation.passes - 1) * (step_s + draft.body_s(tokens) + draft.head_s(tokens))

    def _timer(self, matrix: Projection) -> Callable[[int], float]:
        """One layer's time, by the tokens."""
        time_s = self._matmuls[matrix.format].timer(self._device, matrix.format, matrix.outputs, matrix.inputs)
        rank = self._deployment.options.lora_rank

        def with_lora_s(tokens: int) -> float:
            """Down to the rank and up again, which waits on memory alone."""
            moved_bytes = 2 * (tokens + rank) * (matrix.inputs + 2 * matrix.outputs)
            return time_s(tokens) + (2 * self._head.launch_s + moved_bytes / self._device.memory_bytes_per_s)

        return with_lora_s if rank else time_s

    def _experts_s(self, tokens: int) -> float:
        deployment = self._deployment
        if not (moe := deployment.model.moe):
            return 0
        experts_s = self._experts.time_s(self._device, deployment.format_of("experts"), self._expert_shape, tokens)
        serving = deployment.fitted.serving
        return moe.layers * (serving.router_s + experts_s) * deployment.aged(serving.experts_per_release)

    def _hop_s(self, tokens: int) -> float:
        """A stage sends the next its hidden states and their residuals, a share from each GPU."""
        deployment = self._deployment
        bytes_per_s = NETWORK_BYTES_PER_S if deployment.gpus > GPUS_IN_A_NODE else self._device.link_bytes_per_s
        return NETWORK_LATENCY_S + 4 * tokens * deployment.model.hidden / deployment.tp / bytes_per_s


def _repeated(costs: MixerCosts, times: int) -> MixerCosts:
    """A draft's layer, which attends in each of its passes."""
    spans = tuple(span._replace(key_s=span.key_s * times) for span in costs.spans)
    return costs._replace(spans=spans, decode_sequence_s=costs.decode_sequence_s * times)
