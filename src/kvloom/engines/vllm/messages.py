"""What the scheduler's half and the workers' halves tell each other. vLLM carries it between their processes.

A step's message has only what is new: a worker keeps each request's tokens, and a copy names only its own blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvloom.blend.plan import BlendPlan
from kvloom.core.prompt import TOKEN_ID_BYTES, Prompt
from kvloom.core.protocol import MissReason
from kvloom.engines.vllm.identity.weights import RankWeights
from kvloom.engines.vllm.request import LookupResult, RequestState
from kvloom.engines.vllm.startup.layout import LayerLayout
from kvloom.engines.vllm.startup.plan import StoragePlan

NULL_BLOCK_ID = 0  # stands in a block table for a block that no layer reads any more
NO_PROMPT_ID = -1

BlockTables = Sequence[list[int]]  # a request's block ids in each KV cache group


@dataclass
class WorkerHandshake(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What a worker tells the scheduler about itself, as the engine starts."""

    node: str = ""
    weights: RankWeights | str = ""  # a string says why they could not be identified
    layers: list[LayerLayout] = field(default_factory=list)
    dcp_rank: int = 0  # its rank under decode context parallelism
    device_type: str = "cpu"
    sees_adapter_loads: bool = True
    why_not_blended: MissReason | None = None
    why_not_cached: str | None = None  # set if it can cache nothing at all


class BlockRun(NamedTuple):
    """Blocks that follow each other in a request's block table."""

    first_index: int  # in the table
    block_ids: list[int]


class NewTokens(NamedTuple):
    """More tokens of a prompt."""

    prompt_id: int
    offset: int
    token_bytes: bytes
    empty_prompt: Prompt | None  # with the first tokens only: the prompt's media, adapter, salt and tags


@dataclass(frozen=True, slots=True, kw_only=True)
class CopySpec:
    """The tokens from `start` to `end` of a prompt, and their blocks."""

    prompt_id: int
    prompt_length: int
    start: int
    end: int
    blocks: dict[int, BlockRun]  # by KV cache group
    lora_id: int | None
    allow_tail: bool = False  # it may end with a short chunk, whatever the setting `tail` says


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadSpec(CopySpec):
    """A copy from the cache into a request's blocks."""

    request_id: str
    blend_plan: BlendPlan | None = None
    is_legacy: bool = False  # its KV is stored under the legacy fingerprints of the model and the adapter
    legacy_adapter: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SaveSpec(CopySpec):
    """A copy from a request's blocks into the cache."""

    save_id: int
    approximate_from: int | None = None
    ttl: float | None = None  # in place of the setting
    is_after_finish: bool = False  # its request finished before this step, so vLLM may have slept since
    is_kept_in_pool: bool = False  # full RAM may decline it, as a late save will follow


class LateChunks(NamedTuple):
    """Chunks of one model, from any prompts."""

    fingerprint: str
    chunk_keys: list[bytes]
    block_ids: dict[int, list[int]]  # by KV cache group, those of each chunk in turn


class LateSaveSpec(NamedTuple):
    """A copy into the cache of those chunks that RAM has dropped, from blocks that vLLM is about to evict."""

    save_id: int
    cached_since: int  # the first step from which its blocks must have kept their bytes
    chunks: list[LateChunks]


@dataclass
class StepMetadata(base.KVConnectorMetadata):  # type: ignore[misc]
    """What the scheduler tells the workers in one step."""

    number: int = 0
    plan: StoragePlan | None = None  # only when there is a new one
    new_tokens: list[NewTokens] = field(default_factory=list)
    loads: list[LoadSpec] = field(default_factory=list)
    saves: list[SaveSpec] = field(default_factory=list)  # of KV that is complete after this step's forward pass
    late_saves: list[LateSaveSpec] = field(default_factory=list)
    finished_prompt_ids: list[int] = field(default_factory=list)  # no later step names them
    is_idle: bool = False  # it computes no token
    verify_weights: bool = False  # read all of the weights, as something has run that could change them
    is_after_sleep: bool = False

    def __repr__(self) -> str:
        # No token or salt may reach a log.
        return f"StepMetadata(step {self.number}, {len(self.loads)} loads, {len(self.saves)} saves)"

    def anon_repr(self) -> str:
        """Return what vLLM logs when a step fails. Without this method, it logs every field."""
        return repr(self)


@dataclass
class WorkerOutput(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What the workers tell the scheduler after a step. Each list has the items of every rank."""

    finished_saves: list[int] = field(default_factory=list)  # save ids
    verified_saves: list[int] = field(default_factory=list)  # of those, the ones whose keys name their blocks' KV
    stalled_saves: list[int] = field(default_factory=list)  # a rank's oldest save, in each step while it is overdue
    finished_layerwise_loads: list[str] = field(default_factory=list)  # request ids
    short_loads: list[tuple[str, int]] = field(default_factory=list)  # a request id, and the position that it reached
    weight_changes: list[tuple[str, int]] = field(default_factory=list)  # a change's id, and the first step after it
    adapter_loads: list[tuple[int, str | None]] = field(default_factory=list)  # a LoRA id, and its fingerprint
    verified_steps: list[int] = field(default_factory=list)  # steps in which the weights were verified

    def aggregate(self, other: Self) -> Self:
        """Return the outputs of two ranks as one."""
        return type(self)(**{name: items + getattr(other, name) for name, items in vars(self).items()})


class StepBuilder:
    """Collects the next step's `StepMetadata`, and remembers which tokens the workers already have."""

    def __init__(self) -> None:
        self.step = StepMetadata()
        self._num_sent_tokens: dict[int, int] = {}  # by prompt id

    def take_step(self) -> StepMetadata:
        """Return the step's message, and begin the next one."""
        step = self.step
        self.step = StepMetadata(number=step.number + 1)
        return step

    def add_load(
        self, state: RequestState, result: LookupResult, end: int, block_tables: BlockTables, plan: StoragePlan
    ) -> LoadSpec:
        """Add the load of a hit up to `end`. It must fill each of its blocks, as vLLM will cache them all."""
        assert state.prompt
        start = state.num_local_computed_tokens
        # A blend that vLLM has cut short is sent as a plain load, which then fails as a short load.
        blend_plan = result.blend_plan if end == result.end else None
        blocks = {}
        for group_id, group in plan.groups.items():
            first_index = 0 if blend_plan else start // group.block_size  # a blend reads the prefix too
            block_ids = block_tables[group_id][first_index : -(-end // group.block_size)]
            num_null_blocks = block_ids.count(NULL_BLOCK_ID)
            has_gap = any(block_ids[:num_null_blocks])
            lacks_single_state = group.is_recurrent and len(block_ids) != num_null_blocks + 1
            if has_gap or lacks_single_state:
                raise ValueError(f"the block table of KV cache group {group_id} has a gap where a load would write")
            blocks[group_id] = BlockRun(first_index + num_null_blocks, block_ids[num_null_blocks:])
        self._add_new_tokens(state.prompt_id, result.prompt)
        spec = LoadSpec(
            request_id=state.request.request_id,
            prompt_id=state.prompt_id,
            prompt_length=len(result.prompt),
            start=start,
            end=end,
            blocks=blocks,
            lora_id=state.lora_id,
            allow_tail=state.options.is_hand_off,
            blend_plan=blend_plan,
            is_legacy=result.is_legacy,
            legacy_adapter=state.prompt.legacy_adapter,
        )
        self.step.loads.append(spec)
        return spec

    def add_failing_load(self, request_id: str, span: range, block_tables: BlockTables) -> LoadSpec:
        """Replace a request's load by one that names no prompt, so that the workers report it as failed."""
        spec = LoadSpec(
            request_id=request_id,
            prompt_id=NO_PROMPT_ID,
            prompt_length=0,
            start=span.start,
            end=span.stop,
            blocks={group_id: BlockRun(0, block_ids) for group_id, block_ids in enumerate(block_tables)},
            lora_id=None,
        )
        self.step.loads = [load for load in self.step.loads if load.request_id != request_id]
        self.step.loads.append(spec)
        return spec

    def add_save(
        self,
        state: RequestState,
        prompt: Prompt,
        *,
        save_id: int,
        start: int,
        blocks: dict[int, BlockRun],
        is_after_finish: bool,
        is_kept_in_pool: bool,
    ) -> None:
        """Add the save of `prompt`, from `start` to its end."""
        self._add_new_tokens(state.prompt_id, prompt)
        spec = SaveSpec(
            save_id=save_id,
            prompt_id=state.prompt_id,
            prompt_length=len(prompt),
            start=start,
            end=len(prompt),
            blocks=blocks,
            lora_id=state.lora_id,
            allow_tail=state.options.do_remote_decode,
            approximate_from=state.approximate_from,
            ttl=state.options.ttl,
            is_after_finish=is_after_finish,
            is_kept_in_pool=is_kept_in_pool,
        )
        self.step.saves.append(spec)

    def finish_prompt(self, prompt_id: int) -> None:
        """Let the workers drop a prompt after this step."""
        if self._num_sent_tokens.pop(prompt_id, None) is not None:
            self.step.finished_prompt_ids.append(prompt_id)

    def _add_new_tokens(self, prompt_id: int, prompt: Prompt) -> None:
        """Add what the workers lack of a prompt."""
        is_new = prompt_id not in self._num_sent_tokens
        offset = self._num_sent_tokens.get(prompt_id, 0)
        if is_new or offset < len(prompt):
            token_bytes = bytes(prompt.token_bytes[TOKEN_ID_BYTES * offset :])
            self.step.new_tokens.append(NewTokens(prompt_id, offset, token_bytes, prompt.head(0) if is_new else None))
            self._num_sent_tokens[prompt_id] = len(prompt)
