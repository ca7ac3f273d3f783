"""What the connector's halves tell each other. vLLM carries it between its scheduler and its workers."""

from dataclasses import dataclass, field
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvloom.blend.recipe import Recipe
from kvloom.engines.vllm.layout import Layer
from kvloom.engines.vllm.plan import Plan
from kvloom.prompt import Prompt

Tables = tuple[list[int], ...]  # a request's block ids in each KV cache group


@dataclass
class Report(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """A worker's account of itself, once at the start."""

    node: str
    checkpoint: str | None  # None if its files do not tell
    layers: list[Layer]
    not_blended: str | None = None  # why it cannot blend
    device: str = "cpu"


@dataclass(frozen=True, slots=True)
class Move:
    """The tokens of `prompt` from `start` on, to load into a request's blocks or to save from them."""

    name: str  # for a load, the request's id
    prompt: Prompt
    start: int
    end: int
    tables: Tables
    lora_id: int | None
    has_state: bool = True  # recurrent state is that after `end` tokens, and not after more
    recipe: Recipe | None = None  # of a load that is a blend
    approximate_from: int | None = None  # in a save
    tail: bool = False  # it may end with a short chunk, whatever the setting
    ttl: float | None = None  # of a save, in the place of the setting


@dataclass
class Step(base.KVConnectorMetadata):  # type: ignore[misc]
    number: int = 0
    plan: Plan | None = None  # when there is a new one
    loads: list[Move] = field(default_factory=list)
    saves: list[Move] = field(default_factory=list)  # of KV that is whole after this step's forward pass
    given_out: set[int] = field(default_factory=set)  # blocks that this step or its loads may write to
    idle: bool = False
    verify: bool = False  # read all of the weights, to see whether they changed during a sleep


@dataclass
class Outcome(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    saves_done: list[str] = field(default_factory=list)  # once for each rank
    layered_loads_done: list[str] = field(default_factory=list)
    short_loads: list[tuple[str, int]] = field(default_factory=list)  # a request, and the position that it reached
    weight_changes: list[tuple[str, int]] = field(default_factory=list)  # a name, and the first step after
    adapter_loads: list[tuple[int, str | None]] = field(default_factory=list)  # an adapter's id and fingerprint
    verified: list[int] = field(default_factory=list)  # a step's number, once for each rank

    def aggregate(self, other: Self) -> Self:
        return type(self)(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})
