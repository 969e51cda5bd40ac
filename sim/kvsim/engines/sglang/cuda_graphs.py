"""The flags that set which of SGLang's steps are replayed from CUDA graphs."""

from dataclasses import replace

from msgspec import structs

from kvsim.engines.flags import Flags
from kvsim.hardware.deployment import Deployment

# Beside the names of today, each phase has those of older releases.
_OLDER_SIZE_FLAGS = {
    "decode": ("cuda-graph-max-bs", "cuda-graph-bs"),
    "prefill": ("piecewise-cuda-graph-max-tokens", "piecewise-cuda-graph-tokens"),
}


def with_cuda_graphs(deployment: Deployment, flags: Flags) -> Deployment:
    """Decode graphs are sized in requests, and prefill graphs in tokens."""
    decode, prefill = _largest_graph(flags, "decode"), _largest_graph(flags, "prefill")
    if flags.switch("disable-cuda-graph") or decode == 0:
        return replace(deployment, cuda_graphs=False)
    rules = deployment.rules
    if prefill is not None and rules.piecewise_graph_tokens:
        rules = structs.replace(rules, piecewise_graph_tokens=prefill)
    return replace(deployment, rules=structs.replace(rules, full_graph_requests=decode))


def _largest_graph(flags: Flags, phase: str) -> int | None:
    """0 if that phase has no graphs, and None if no flag sizes them. `--cuda-graph-config` overrules the others."""
    config = flags.json_object("cuda-graph-config").get(phase)
    config = config if isinstance(config, dict) else {}
    by_switch = "disabled" if flags.switch(f"disable-{phase}-cuda-graph") else None
    if (config.get("backend") or flags.text(f"cuda-graph-backend-{phase}") or by_switch) == "disabled":
        return 0
    older_largest, older_list = _OLDER_SIZE_FLAGS[phase]
    listed = config.get("bs") or flags.values(f"cuda-graph-bs-{phase}") or flags.values(older_list)
    largest = config.get("max_bs") or flags.text(f"cuda-graph-max-bs-{phase}") or flags.text(older_largest)
    sizes = listed if listed and isinstance(listed, list | tuple) else [largest] if largest else []
    if wrong := [size for size in sizes if not (str(size).isdecimal() and len(str(size)) < 10)]:
        flags.refuse(f"the size of a CUDA graph cannot be {wrong[0]!r}. Give a whole number.")
        return None
    return max(map(int, sizes), default=None)
