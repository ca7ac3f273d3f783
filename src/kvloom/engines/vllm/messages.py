"""What the connector's halves tell each other. vLLM carries it between its scheduler and its workers.

A step's message has only what is new: a worker keeps each request's tokens, and a copy names just its own blocks.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvloom.blend.plan import BlendPlan
from kvloom.core.prompt import Prompt
from kvloom.engines.vllm.layout import Layer
from kvloom.engines.vllm.plan import Plan
from kvloom.engines.vllm.weights import RankWeights


@dataclass
class Report(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """A worker's account of itself, once at the start."""

    node: str = ""
    weights: RankWeights | str = ""  # or why it is not known what they are
    layers: list[Layer] = field(default_factory=list)
    token_shard: int = 0  # its rank under decode context parallelism
    device: str = "cpu"
    sees_adapters: bool = True
    not_blended: str | None = None  # why it cannot blend
    not_cached: str | None = None  # why it can cache nothing


class BlockRun(NamedTuple):
    """Blocks that follow each other in a request's block table, from the index `first` on."""

    first: int
    ids: list[int]


class NewTokens(NamedTuple):
    """More of a request's prompt. The first for a prompt has `extras`: all that shapes its KV but its tokens."""

    prompt_id: int
    offset: int
    packed: bytes
    extras: Prompt | None


@dataclass(frozen=True, slots=True, kw_only=True)
class CopySpec:
    """The tokens from `start` to `end` of a prompt, and their blocks in each KV cache group."""

    prompt_id: int
    prompt_length: int
    start: int
    end: int
    blocks: dict[int, BlockRun]
    lora_id: int | None
    tail: bool = False  # it may end with a short chunk, whatever the setting


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadSpec(CopySpec):
    request_id: str
    recipe: BlendPlan | None = None  # if it is a blend
    former: bool = False  # it was stored under the former fingerprints of the model and the adapter
    former_adapter: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SaveSpec(CopySpec):
    number: int
    approximate_from: int | None = None
    ttl: float | None = None  # in the place of the setting
    after_finish: bool = False  # its request ended before this step, so vLLM may have slept since


@dataclass
class Step(base.KVConnectorMetadata):  # type: ignore[misc]
    number: int = 0
    plan: Plan | None = None  # when there is a new one
    tokens: list[NewTokens] = field(default_factory=list)
    loads: list[LoadSpec] = field(default_factory=list)
    saves: list[SaveSpec] = field(default_factory=list)  # of KV that is whole after this step's forward pass
    ended_prompts: list[int] = field(default_factory=list)  # that no later step names
    idle: bool = False
    verify: bool = False  # read all of the weights, as something has run that could change them
    after_sleep: bool = False


@dataclass
class Outcome(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    saves_done: list[int] = field(default_factory=list)  # once for each rank
    saves_stalled: list[int] = field(default_factory=list)  # a rank's oldest, in each step while it is overdue
    layered_loads_done: list[str] = field(default_factory=list)
    short_loads: list[tuple[str, int]] = field(default_factory=list)  # a request, and the position that it reached
    weight_changes: list[tuple[str, int]] = field(default_factory=list)  # a name, and the first step after
    adapter_loads: list[tuple[int, str | None]] = field(default_factory=list)  # an adapter's id and fingerprint
    verified: list[int] = field(default_factory=list)  # a step's number, once for each rank

    def aggregate(self, other: Self) -> Self:
        return type(self)(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})
