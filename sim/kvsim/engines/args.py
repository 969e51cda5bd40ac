"""What every engine's launch flags are read into, and what kvsim knows of an engine outside its scheduler."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Generic, TypeAlias, TypeVar

from kvsim.engines.flags import Flags
from kvsim.engines.roles import Role
from kvsim.engines.scheduler import AnyScheduler, Plugins
from kvsim.engines.vllm.config import VllmConfig
from kvsim.hardware.deployment import Deployment
from kvsim.tiers.spec import TierOption
from kvsim_traces.errors import InputError
from kvsim_traces.frontend import Frontend

if TYPE_CHECKING:  # a run of vLLM starts sooner without it
    from kvsim.engines.sglang.config import SglangConfig

SchedulerConfig: TypeAlias = "VllmConfig | SglangConfig"
_Config = TypeVar("_Config", bound=SchedulerConfig)


class EngineArgs(ABC, Generic[_Config]):
    """A launch command's flags as checked, typed values. The constructor is the only code that reads the flags."""

    name: ClassVar[str]
    title: ClassVar[str]
    versions: ClassVar[tuple[str, ...]]
    """The modelled releases, newest first."""
    refused: ClassVar[Mapping[str, str]]
    warned: ClassVar[Mapping[str, str]]
    tp_flag: ClassVar[str]
    block_size_flag: ClassVar[str]
    no_cache_flag: ClassVar[str]
    no_windows_flag: ClassVar[str]
    """With it, window layers keep the KV of every token."""
    own_admission: ClassVar[Mapping[str, tuple[str, ...]]]
    """The policies that the engine ships, each with the flag and value that select it."""

    version: str
    """The modelled release whose rules apply."""
    deployment: Deployment
    frontend: Frontend
    ranks: int
    """The schedulers that the command starts. `deployment.parallel.dp` of them step together."""
    balancer: str
    """What the engine goes by to choose among them, in the words of the `data-parallel` router."""
    tiers: Mapping[str, TierOption]
    """Those that the engine's own offloading flags ask for, for each rank."""
    tier_chunk_tokens = 1
    has_native_offloading = False
    """A host tier is vLLM's OffloadingConnector's."""
    checkpoint_flags: list[tuple[str, str]]
    """Flags and values that would let more of a hybrid model's hits end where their shared prefix does."""

    @abstractmethod
    def __init__(
        self, flags: Flags, *, model: str, gpu: str, release: str, kv_tokens: int | None, role: Role | None = None
    ) -> None:
        """`release` is the one that the user named. `kv_tokens` overrules the flags that size the pool."""

    @property
    def gpus(self) -> int:
        """Of one replica."""
        return self.ranks * self.deployment.rank_gpus

    @abstractmethod
    def affordable_kv_tokens(self) -> int:
        """What the GPU's memory allows."""

    @abstractmethod
    def scheduler_config(self) -> _Config: ...

    @abstractmethod
    def config_for_kv_bytes(self, kv_bytes: int) -> _Config:
        """With a pool of that many bytes on each GPU, whether or not they would fit."""

    @abstractmethod
    def kv_bytes(self, config: _Config) -> int:
        """Of its pool, on one GPU."""

    @staticmethod
    @abstractmethod
    def create_scheduler(config: _Config, plugins: Plugins, *, ignore_eos: bool) -> AnyScheduler: ...

    @staticmethod
    @abstractmethod
    def own_eviction(version: str) -> Mapping[str, tuple[str, ...]]:
        """Like `own_admission`, for a modelled release."""

    @classmethod
    def nearest_version(cls, release: str) -> str:
        """Of the two modelled releases around it, the nearer. One that is newer than all gets the newest."""
        match = re.match(r"v?(\d{1,6})\.(\d{1,6})(?:\.(\d{1,6}))?", release)
        if not match:
            raise InputError(f"--engine-version cannot be {release!r}. Give a version, such as {cls.versions[0]}.")

        given = tuple(int(number) for number in match.groups() if number)
        modelled = {tuple(map(int, version.split("."))): version for version in cls.versions}
        older = max((numbers for numbers in modelled if numbers[: len(given)] <= given), default=min(modelled))
        newer = min((numbers for numbers in modelled if numbers > older), default=older)

        def distance(numbers: tuple[int, ...]) -> list[int]:
            return [abs(a - b) for a, b in zip(given, numbers, strict=False)]

        return modelled[min(newer, older, key=distance)]


def max_context_tokens(config: SchedulerConfig) -> int:
    return config.max_model_len if isinstance(config, VllmConfig) else config.context_length
