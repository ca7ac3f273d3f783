"""Builds the message that takes one step's loads and saves to the workers."""

from collections.abc import Sequence

from kvloom.core.prompt import Prompt
from kvloom.engines.vllm.messages import BlockRun, LoadSpec, NewTokens, SaveSpec, Step
from kvloom.engines.vllm.plan import Plan
from kvloom.engines.vllm.prefix_lookup import LookupResult
from kvloom.engines.vllm.request_state import RequestState
from kvloom.engines.vllm.saves import Save

NULL_BLOCK = 0  # stands in a block table for blocks that no layer reads any more
Tables = Sequence[list[int]]  # a request's block ids in each KV cache group


class StepBuilder:
    def __init__(self) -> None:
        self.step = Step()

    def take(self) -> Step:
        step, self.step = self.step, Step(self.step.number + 1)
        return step

    def add_load(self, state: RequestState, result: LookupResult, end: int, tables: Tables, plan: Plan) -> LoadSpec:
        """Add the load of a hit up to `end`. It fills every block that it has, as vLLM will cache them all."""
        start = state.num_local_tokens
        recipe = result.recipe if end == result.end else None  # a blend that vLLM has cut fails, as a short load
        runs = {}
        for number, group in plan.groups.items():
            first = 0 if recipe else start // group.block_size  # a blend reads the prefix too
            ids = tables[number][first : -(-end // group.block_size)]
            nulls = ids.count(NULL_BLOCK)
            if any(ids[:nulls]) or (group.recurrent and len(ids) != nulls + 1):
                raise ValueError(f"the block table of KV cache group {number} has a gap where a load would write")
            runs[number] = BlockRun(first + nulls, ids[nulls:])
        self._add_tokens(state, result.prompt)
        spec = LoadSpec(
            request_id=state.request.request_id,
            prompt_id=state.prompt_id,
            prompt_length=len(result.prompt),
            start=start,
            end=end,
            blocks=runs,
            lora_id=state.lora_id,
            tail=state.options.in_hand_off,
            recipe=recipe,
            former=result.is_former,
            former_adapter=result.former_adapter,
        )
        self.step.loads.append(spec)
        return spec

    def add_failing_load(self, request_id: str, span: range, tables: Tables) -> LoadSpec:
        """Add a load that names no prompt, in place of any other of this request. The workers report it as failed."""
        spec = LoadSpec(
            request_id=request_id,
            prompt_id=-1,
            prompt_length=0,
            start=span.start,
            end=span.stop,
            blocks={number: BlockRun(0, table) for number, table in enumerate(tables)},
            lora_id=None,
        )
        self.step.loads = [*(other for other in self.step.loads if other.request_id != request_id), spec]
        return spec

    def add_save(self, number: int, save: Save, prompt: Prompt, after_finish: bool) -> None:
        state = save.state
        runs = {group: BlockRun(run.first, [one.block_id for one in run.blocks]) for group, run in save.runs.items()}
        self._add_tokens(state, prompt)
        spec = SaveSpec(
            number=number,
            prompt_id=state.prompt_id,
            prompt_length=save.end,
            start=save.start,
            end=save.end,
            blocks=runs,
            lora_id=state.lora_id,
            tail=state.options.hands_off,
            approximate_from=state.approximate_from,
            ttl=state.options.ttl,
            after_finish=after_finish,
        )
        self.step.saves.append(spec)

    def end_prompt(self, state: RequestState) -> None:
        if state.num_sent_tokens is not None:
            self.step.ended_prompts.append(state.prompt_id)

    def _add_tokens(self, state: RequestState, prompt: Prompt) -> None:
        """Add what the workers lack of a prompt."""
        sent = state.num_sent_tokens
        if sent is None or sent < len(prompt):
            extras = prompt.head(0) if sent is None else None
            offset = sent or 0
            self.step.tokens.append(NewTokens(state.prompt_id, offset, bytes(prompt.packed[4 * offset :]), extras))
            state.num_sent_tokens = len(prompt)
