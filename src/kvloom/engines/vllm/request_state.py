"""What the scheduler's half knows of one request. Only the scheduler's thread changes it."""

import enum
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvloom.blend.plan import BlendPlan
from kvloom.core.prompt import GrowingPrompt
from kvloom.engines.vllm.block_refs import HeldRun
from kvloom.engines.vllm.prefix_lookup import LookupResult
from kvloom.engines.vllm.request import Hints, Options, RequestIdentity


class Phase(enum.Enum):
    WAITING = enum.auto()  # new or preempted, with no lookup yet
    LOOKING_UP = enum.auto()  # until vLLM gives it blocks
    LOADING = enum.auto()
    RUNNING = enum.auto()  # vLLM computes it, and what is new is saved


class Identified(NamedTuple):
    """What a request's first lookup works out. `tokens` has one for each position whose KV is settled."""

    identity: RequestIdentity
    tokens: GrowingPrompt


class Checkpoint(NamedTuple):
    position: int
    runs: dict[int, HeldRun]  # by group


@dataclass(slots=True)
class SaveProgress:
    saved: int = 0  # tokens
    due_at: int = 0  # no step that ends before this position has anything to save
    prefill_end: int = 0  # from here on, it is decoded
    checkpoint: Checkpoint | None = None  # the latest that decoding has passed, to be saved at the end
    windows: dict[int, HeldRun] = field(default_factory=dict)  # by group: unsaved blocks, which vLLM may let go of


@dataclass(slots=True)
class RequestReport:
    """For the reply, the metrics and `kvloom explain`."""

    tiers: dict[str, int] = field(default_factory=dict)  # of the exact tokens that were loaded
    reason: str | None = None  # why something was not cached
    recipe: BlendPlan | None = None  # of its first blend
    not_blended: str | None = None
    told: tuple[int, int] | None = None  # to the daemon: the tokens that vLLM had, and those loaded


@dataclass(eq=False, slots=True)
class RequestState:
    request: Any
    prompt_id: int  # its name in the workers. Unlike a request's id, it is never used again.
    arrived: float = field(default_factory=time.monotonic)
    options: Options = field(default_factory=Options)
    hints: Hints = field(default_factory=Hints)
    may_load: bool = False
    may_save: bool = False
    phase: Phase = Phase.WAITING
    num_local_tokens: int = 0  # that vLLM's own cache had, when it last asked
    num_local_tail_tokens: int = 0  # that it had of the next block, of which it does not tell a connector
    lookup: Future[tuple[Identified, LookupResult]] | None = None  # while LOOKING_UP
    load: LookupResult | None = None  # while LOADING
    identified: Identified | None = None
    num_sent_tokens: int | None = None  # to the workers
    saves: SaveProgress = field(default_factory=SaveProgress)
    approximate_from: int | None = None  # by a blend
    disowned_from: int | None = None  # by a blend or a lossy load: its blocks have hashes that no other request has
    report: RequestReport = field(default_factory=RequestReport)

    @property
    def lora_id(self) -> int | None:
        return self.request.lora_request.lora_int_id if self.request.lora_request else None

    @property
    def adapter(self) -> str | None:
        return self.identified.identity.extras.adapter if self.identified else None

    @property
    def reason(self) -> str | None:
        return self.report.reason or (self.identified.identity.reason if self.identified else None)

    def begin_lookup(self, lookup: Future[tuple[Identified, LookupResult]]) -> None:
        self.phase = Phase.LOOKING_UP
        self.lookup = lookup

    def begin_load(self, result: LookupResult) -> None:
        self.phase = Phase.LOADING
        self.lookup = None
        self.load = result

    def enter(self, phase: Phase) -> None:
        """Enter a phase that has no lookup, which ends the pins of any."""
        if self.lookup:
            self.lookup.cancel()
        self.phase = phase
        self.lookup = self.load = None
