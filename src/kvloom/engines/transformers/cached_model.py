"""`CachedModel`: a transformers model whose `generate` reuses KV.

A call has three steps: `_read_call`, `_load_and_generate` and `_store`. docs/reference/transformers.md is the manual.

Invariants: KV is stored under an identity only if the model had it both before and after the call, and still computes
the same KV for a fixed probe. Loaded KV is used only if the model computes the same for the hit's last tokens.
"""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from transformers.generation.streamers import BaseStreamer

from kvloom.blend.blender import Blender
from kvloom.blend.plan import NotBlended
from kvloom.blend.separator import Separator
from kvloom.client.cache import override_settings
from kvloom.client.cache_client import CacheClient
from kvloom.config import Settings
from kvloom.core.keys import LOSSLESS_CODEC, TAIL_STEP
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import Bypass, BypassCounter
from kvloom.engines.transformers.batch import Batch, CacheViews, LoadedBatch
from kvloom.engines.transformers.buffers import measure_prefill, num_written_columns
from kvloom.engines.transformers.forward_pass import CACHE_ARGUMENT
from kvloom.engines.transformers.inspection.checkpoint_origin import find_checkpoint, known_checkpoint_fingerprints
from kvloom.engines.transformers.inspection.hooks import check_hooks, watch_hooks
from kvloom.engines.transformers.inspection.identity import unwrap_model
from kvloom.engines.transformers.load import BatchLoader
from kvloom.engines.transformers.model_checks import CheckedModel, ModelChecker
from kvloom.engines.transformers.request import GenerateRequest, as_token_batch
from kvloom.engines.transformers.store import may_have_new_chunks, store_batch

log = logging.getLogger("kvloom")

# With these options, `generate` runs the prefill and no decoding step.
_PREFILL_ONLY = {
    "max_new_tokens": 1,
    "min_new_tokens": 0,
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
}


@dataclass(frozen=True, slots=True)
class ReuseReport:
    """What the cache did for one call. Counts are summed over a batch's rows, and a reason reads "name: detail"."""

    exact_tokens: int = 0
    blended_tokens: int = 0
    recomputed_tokens: int = 0  # of the blended ones
    tiers: dict[str, int] = field(default_factory=dict)  # where the exact ones came from
    reason: str | None = None  # why the call ran uncached, or stored nothing
    not_blended: str | None = None  # with blend on, why only the exact prefix was reused


@dataclass(frozen=True, slots=True)
class _Generation:
    """A call of the model's `generate` that has returned."""

    result: Any
    loaded: LoadedBatch
    report: ReuseReport
    hook_bypass: Bypass | None  # set if a hook changed a tensor, so that nothing may be stored

    @property
    def sequences(self) -> torch.Tensor:
        """The token ids of each prompt with its answer."""
        sequences: torch.Tensor = getattr(self.result, "sequences", self.result)
        return sequences


class CachedModel:
    """Wraps a transformers model, and takes the settings of `kvloom.Cache`.

    It leaves the model unchanged, and notices when anyone else changes it. `last` reports on the latest call.
    """

    def __init__(self, model: Any, *, tokenizer: Any = None, **settings: Any) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
            raise ValueError(f"model must be a transformers model that can generate, not {type(model).__name__}")
        self.model: Any = model  # it may be inside a wrapper of PEFT's or torch.compile's
        self.last = ReuseReport()
        self.client = CacheClient.open(**settings)
        self._model_name = str(getattr(model, "name_or_path", ""))
        self._separator = Separator(self.client.settings.blend_separator, tokenizer or model.name_or_path)
        self._checker = ModelChecker()
        self._checkpoint_fingerprints = functools.lru_cache(1)(known_checkpoint_fingerprints)  # it reads files
        self._bypasses = BypassCounter()
        self._not_blended = Counter[str]()
        self.client.telemetry.leave_to_adapter(bypasses=self._bypasses, not_blended=self._not_blended)
        with contextlib.suppress(Bypass), _errors_as_bypass():  # each call will meet the same bypass, and count it
            self._prepare()

    def generate(
        self,
        *args: Any,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
        exact: bool = False,
        skip_save: bool = False,
        ttl: float | str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run `model.generate`, with its arguments and its result. Calls share KV only if `salt` and `tags` are equal.

        With `exact`, nothing is blended or quantised; with `skip_save`, nothing is stored. `ttl` replaces the setting.
        """
        tenant = Prompt([], salt=salt, tags=tags)
        settings = self.client.settings
        if ttl is not None:
            settings = override_settings(settings, ttl=ttl)
        if exact and self.client.lossy:
            settings = override_settings(settings, codec=LOSSLESS_CODEC)
        streamer = None
        if kwargs.get("streamer") is not None:
            streamer = _RestartableStreamer(kwargs["streamer"])
            kwargs["streamer"] = streamer

        try:
            batch = self._read_call(args, kwargs, tenant, settings)
            generation = self._load_and_generate(batch, may_blend=settings.blend and not exact)
        except Bypass as bypass:
            self._count_bypass(bypass, ReuseReport())
            self.client.telemetry.report_bypass(_count_prompt_tokens(args, kwargs), bypass.miss_reason)
        else:
            if not skip_save:
                self._store(batch, generation, generation.sequences if settings.save_generated else None)
            return generation.result

        # This is outside the handler, whose traceback would keep the abandoned KV in memory.
        if streamer is not None:
            streamer.restart()
        return self.model.generate(*args, **kwargs)

    def warm(
        self, input_ids: Any, *, salt: str | None = None, tags: Mapping[str, str] | None = None, **inputs: Any
    ) -> int:
        """Prefill and store one prompt or a batch, with any images. It never blends. Return the tokens now cached."""
        tenant = Prompt([], salt=salt, tags=tags)
        token_ids = as_token_batch(input_ids).to(self.model.device)
        self.model._validate_model_kwargs(dict(inputs))
        if not token_ids.numel():
            return 0
        try:
            num_cached = self._prefill_and_store(token_ids, inputs, tenant)
        except Bypass as bypass:
            self._count_bypass(bypass, ReuseReport())
            return 0
        if num_cached and self.client.settings.blend and not inputs:
            self._store_with_filler(token_ids, tenant)
        return num_cached

    def flush(self) -> bool:
        """Wait for the writes to lower tiers. Return False if they stall, or one was dropped since the last flush."""
        return self.client.flush()

    def stats(self) -> dict[str, Any]:
        """Return the statistics of `Cache`, with `bypasses` and `not_blended` by reason."""
        return self.client.stats() | {"bypasses": dict(self._bypasses), "not_blended": dict(self._not_blended)}

    def close(self) -> None:
        """Flush, and leave the daemon."""
        self.client.close()
        self._checker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The three steps of a call

    def _read_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], tenant: Prompt, settings: Settings) -> Batch:
        """Check the arguments and the model, and return the call's batch. Raise `Bypass` if it must run uncached."""
        with _errors_as_bypass():
            model = unwrap_model(self.model)
            request = GenerateRequest(model, args, kwargs)
            check_hooks(model)
            checked = self._checker.check(model)
            if any(request.pads) and not checked.traits.supports_padding:
                raise Bypass("padding", "this model's KV depends on the padding before a row")
        request.check_vocabulary(model)
        return Batch(checked, request, self._cache_views(checked, settings), tenant)

    def _load_and_generate(self, batch: Batch, *, may_blend: bool) -> _Generation:
        """Load the batch's hit, and let the model generate from there. Any `Bypass` comes before the first token."""
        request = batch.request
        blender = None
        not_blended = None
        with _errors_as_bypass():
            try:
                blender = self._blender_for(batch) if may_blend else None
            except NotBlended as refusal:
                not_blended = refusal.miss_reason

        hook_guard = _HookGuard(request.num_columns)
        with watch_hooks(batch.model, hook_guard.on_change):
            with _errors_as_bypass():
                loaded = BatchLoader(batch, blender, self._separator).load()
                hook_guard.loaded = loaded
                model_inputs = request.images.model_inputs_from(loaded.hit.resume_column)
                model_inputs[CACHE_ARGUMENT] = loaded.kv_cache
                self._report_rows_to_daemon(batch, loaded)
            report = self._report_reuse(loaded, not_blended or loaded.not_blended)
            result = self.model.generate(input_ids=request.token_ids, **model_inputs, **request.options)

        self.client.telemetry.prefill.record(*measure_prefill(loaded.kv_cache))
        return _Generation(result, loaded, report, hook_guard.bypass)

    def _store(self, batch: Batch, generation: _Generation, sequences: torch.Tensor | None) -> int:
        """Store the prompts, and any answers in `sequences`, unless the model changed. Return the tokens now cached."""
        if generation.hook_bypass:
            self._count_bypass(generation.hook_bypass, generation.report)
            return 0
        try:
            with _errors_as_bypass():
                if may_have_new_chunks(batch, generation.loaded):
                    self._checker.check_unchanged(batch.checked)
                return store_batch(batch, generation.loaded, sequences)
        except Bypass as bypass:
            self._count_bypass(bypass, generation.report)
            return 0

    # Their helpers

    def _prepare(self) -> None:
        """Do now what the first call would wait for, and tell the daemon of the model."""
        checked = self._checker.check(unwrap_model(self.model))
        self.client.prepare_device(checked.traits.devices[0])
        if self.client.settings.blend:
            with contextlib.suppress(NotBlended):
                self._checker.blender_for(checked)
        if checked.identity.is_published:
            find_checkpoint(checked.model, checked.identity.fingerprint, self._checker.identifier)
        views = self._cache_views(checked, self.client.settings)
        for cache in (*views.legacy, *views.current):
            cache.introduce(self._model_name)

    def _prefill_and_store(self, token_ids: torch.Tensor, inputs: Mapping[str, Any], tenant: Prompt) -> int:
        batch = self._read_call((token_ids,), {**inputs, **_PREFILL_ONLY}, tenant, self.client.settings)
        generation = self._load_and_generate(batch, may_blend=False)
        return self._store(batch, generation, sequences=None)

    def _store_with_filler(self, token_ids: torch.Tensor, tenant: Prompt) -> None:
        """Store a passage with filler up to where an entry can end, so that a blend matches it to its last token."""
        num_filler_tokens = -token_ids.shape[1] % TAIL_STEP
        if not num_filler_tokens:
            return
        filler = token_ids[:, -1:].expand(-1, num_filler_tokens)
        passage_report = self.last
        with contextlib.suppress(Bypass, IndexError):  # the model's positions may end before the filler does
            self._prefill_and_store(torch.cat([token_ids, filler], dim=1), {}, tenant)
        self.last = passage_report

    def _cache_views(self, checked: CheckedModel, settings: Settings) -> CacheViews:
        identity = checked.identity
        checkpoints = self._checkpoint_fingerprints(identity.fingerprint) if identity.is_published else []
        return CacheViews.of(self.client, settings, checked, checkpoints)

    def _blender_for(self, batch: Batch) -> Blender:
        """Return the model's blender, or raise `NotBlended` if this batch cannot be blended."""
        if batch.request.images.all:
            raise NotBlended("media", "the prompt has images")
        return self._checker.blender_for(batch.checked)

    def _report_rows_to_daemon(self, batch: Batch, loaded: LoadedBatch) -> None:
        """Report each row as a request of its own."""
        cache = loaded.hit.cache
        reason = loaded.shortfall.miss_reason if loaded.shortfall else None
        cache.introduce(self._model_name)
        for prompt, row_hit in zip(batch.prompts, loaded.hit.rows, strict=True):
            cache.note_request(prompt, row_hit.exact_by_tier, blended=row_hit.blended_by_tier, reason=reason)

    def _report_reuse(self, loaded: LoadedBatch, not_blended: MissReason | None) -> ReuseReport:
        """Count the load's miss reasons, and set `last` to the report that is returned."""
        if loaded.shortfall:
            self._bypasses.record(loaded.shortfall)
        if not_blended:
            self._not_blended[not_blended.name] += 1
        hit = loaded.hit
        plans = [row_hit.blend_plan for row_hit in hit.rows if row_hit.blend_plan]
        num_blended = sum(plan.blended_tokens for plan in plans)
        num_new = sum(plan.new_tokens for plan in plans)
        report = ReuseReport(
            exact_tokens=hit.num_tokens - num_blended - num_new,
            blended_tokens=num_blended,
            recomputed_tokens=sum(plan.recomputed_tokens for plan in plans),
            tiers=hit.exact_by_tier,
            reason=str(loaded.shortfall.miss_reason) if loaded.shortfall else None,
            not_blended=str(not_blended) if not_blended else None,
        )
        self.last = report
        return report

    def _count_bypass(self, bypass: Bypass, report: ReuseReport) -> None:
        """Count a bypass, and set `last` to `report` with its reason."""
        self._bypasses.record(bypass)
        self.last = replace(report, reason=str(bypass.miss_reason))


class _HookGuard:
    """Decides what follows when a forward hook changes a tensor during a call."""

    def __init__(self, num_prompt_columns: int) -> None:
        self.loaded: LoadedBatch | None = None  # None until the load has ended
        self.bypass: Bypass | None = None
        self._num_prompt_columns = num_prompt_columns

    def on_change(self, bypass: Bypass) -> None:
        """Abandon the call if the hook would have changed loaded KV too. Otherwise keep the reason not to store."""
        if self.loaded is None:
            raise bypass
        is_in_prefill = num_written_columns(self.loaded.kv_cache) < self._num_prompt_columns
        if self.loaded.hit.num_tokens and is_in_prefill:
            raise bypass
        self.bypass = bypass


class _RestartableStreamer:
    """Shows a streamer the prompt only once, even if `generate` has to start again uncached."""

    def __init__(self, streamer: BaseStreamer) -> None:
        self._streamer = streamer
        self._has_shown_prompt = False
        self._skip_next = False

    def restart(self) -> None:
        """Drop the next value, which is the prompt, if the streamer has had it."""
        self._skip_next = self._has_shown_prompt

    def put(self, value: torch.Tensor) -> None:
        """Pass on the prompt, and then each new token."""
        if not self._skip_next:
            self._streamer.put(value)
        self._has_shown_prompt = True
        self._skip_next = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)


@contextlib.contextmanager
def _errors_as_bypass() -> Iterator[None]:
    """Turn any error into a `Bypass`. If the arguments were at fault, the uncached call raises the model's error."""
    try:
        yield
    except Bypass:
        raise
    except Exception as error:
        log.debug("a fault became a bypass", exc_info=True)
        raise Bypass("error", repr(error)) from error


def _count_prompt_tokens(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
    """Return the tokens in the prompts of a call that may be malformed, or 0 if it has none."""
    first_argument = args[0] if args else kwargs.get("inputs")
    token_ids = kwargs.get("input_ids", first_argument)
    return token_ids.numel() if isinstance(token_ids, torch.Tensor) else 0
