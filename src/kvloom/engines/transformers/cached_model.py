"""`CachedModel`: a transformers model whose `generate` reuses KV.

Invariants: KV is stored under an identity only if the model had it both before and after the request, and still
computes the same KV for a fixed probe. KV is used only if the model computes the same for the hit's last tokens.
"""

import contextlib
import functools
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import cachetools
import torch

from kvloom.blend.blender import Blender
from kvloom.blend.plan import NotBlended
from kvloom.blend.separator import Separator
from kvloom.client.cache import Cache, override_settings
from kvloom.client.cache_client import CacheClient
from kvloom.config import Settings
from kvloom.core.keys import LOSSLESS, TAIL_STEP
from kvloom.core.prompt import Prompt
from kvloom.engines.bypass import Bypass, Bypasses
from kvloom.engines.identity import specialise
from kvloom.engines.transformers.batch import Batch, Views
from kvloom.engines.transformers.blending import make_blender
from kvloom.engines.transformers.buffers import Buffers, first_pass
from kvloom.engines.transformers.fingerprint import Identifier, Identity, unwrap
from kvloom.engines.transformers.hooks import check_hooks, hidden_from_hooks, watch_hooks
from kvloom.engines.transformers.origin import checkpoint_names, trace_origin
from kvloom.engines.transformers.probe import CACHE_ARGUMENT, Traits, is_same_kv, probe, probe_kv
from kvloom.engines.transformers.request import Request, as_batch

log = logging.getLogger("kvloom")

_ONE_TOKEN = {"max_new_tokens": 1, "min_new_tokens": 0, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
MAX_PROBES = 64  # identities, as with many adapters, whose KV for the probe is kept


@dataclass(frozen=True, slots=True)
class Reuse:
    """What the cache did for one call. Counts are summed over a batch's rows."""

    exact_tokens: int = 0
    blended_tokens: int = 0
    recomputed_tokens: int = 0  # of the blended ones
    tiers: dict[str, int] = field(default_factory=dict)  # where the exact ones came from
    reason: str | None = None  # why the call ran uncached, or stored nothing
    not_blended: str | None = None  # with blend on, why only the exact prefix was reused


class CachedModel:
    """Takes the settings of `kvloom.Cache`. It leaves `model` as it is, and notices when someone else does not."""

    def __init__(self, model: Any, *, tokenizer: Any = None, **settings: Any) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
            raise ValueError(f"model must be a transformers model that can generate, not {type(model).__name__}")
        self.model: Any = model
        self.last, self._name = Reuse(), str(getattr(model, "name_or_path", ""))
        self.client = CacheClient.open(**settings)
        self._separator = Separator(self.client.settings.blend_separator, tokenizer or model.name_or_path)
        self._blender: tuple[Traits, Blender | str] | None = None
        self._identifier = Identifier()
        self._checkpoint_names = functools.lru_cache(1)(checkpoint_names)  # it reads files
        self._probe_kv = cachetools.LRUCache[tuple[str, str | None], Buffers](MAX_PROBES)
        self._probed: tuple[object, Traits | Bypass] | None = None
        self._probing = threading.Lock()
        self._bypasses, self._not_blended = Bypasses(), Counter[str]()
        self.client.telemetry.leave_to_adapter(bypasses=self._bypasses, not_blended=self._not_blended)
        with contextlib.suppress(Bypass), _as_bypass():  # now, so that the first request does not wait for it
            identity, traits = self._inspect(inner := unwrap(model))
            self.client.prepare_device(traits.devices[0])
            if self.client.settings.blend:
                self._blender_for(inner, traits)
            if identity.is_published:
                trace_origin(inner, identity.fingerprint, self._identifier)
            views = self._views(self.client.settings, identity, traits)
            for view in (*views.former, *views.usual):
                view.introduce(self._name)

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
        """Arguments and result as `model.generate`. Calls share KV only if their `salt` and `tags` are equal.

        With `exact`, nothing is blended or quantised; with `skip_save`, nothing is stored. `ttl` replaces the setting.
        """
        tenant = Prompt([], salt=salt, tags=tags)
        settings = self.client.settings if ttl is None else override_settings(self.client.settings, ttl=ttl)
        if (streamer := kwargs.get("streamer")) is not None:
            kwargs["streamer"] = streamer = _Restartable(streamer)
        try:
            return self._run(
                args, kwargs, tenant, keep_answer=True, exact=exact, save=not skip_save, settings=settings
            )[0]
        except Bypass as bypass:
            self.last = Reuse(reason=self._bypasses.count(bypass))
            ids = kwargs.get("input_ids", args[0] if args else kwargs.get("inputs"))
            self.client.telemetry.report_bypass(ids.numel() if isinstance(ids, torch.Tensor) else 0, bypass.miss_reason)
        if streamer is not None:
            streamer.restart()
        return self.model.generate(*args, **kwargs)

    def warm(
        self, input_ids: Any, *, salt: str | None = None, tags: Mapping[str, str] | None = None, **inputs: Any
    ) -> int:
        """Prefill and store one prompt or a batch, with any images, exactly. Returns the tokens now cached."""
        tenant = Prompt([], salt=salt, tags=tags)
        ids = as_batch(input_ids).to(self.model.device)
        self.model._validate_model_kwargs(dict(inputs))
        try:
            cached = self._run((ids,), inputs | _ONE_TOKEN, tenant, keep_answer=False)[1] if ids.numel() else 0
            if cached and self.client.settings.blend and ids.shape[1] % TAIL_STEP and not inputs:
                # Entries end at multiples of 16. With some filler after it, a passage can be matched to its last token.
                last, filler = self.last, ids[:, -1:].expand(-1, -ids.shape[1] % TAIL_STEP)
                with contextlib.suppress(Bypass, IndexError):  # the model's positions may end before the filler does
                    self._run((torch.cat([ids, filler], 1),), _ONE_TOKEN, tenant, keep_answer=False)
                self.last = last
            return cached
        except Bypass as bypass:
            self.last = Reuse(reason=self._bypasses.count(bypass))
        return 0

    def flush(self) -> bool:
        return self.client.flush()

    def stats(self) -> dict[str, Any]:
        """Those of `Cache`, and `bypasses` and `not_blended` by reason."""
        return self.client.stats() | {"bypasses": dict(self._bypasses), "not_blended": dict(self._not_blended)}

    def close(self) -> None:
        self.client.close()
        self._identifier.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tenant: Prompt,
        keep_answer: bool,
        exact: bool = False,
        save: bool = True,
        settings: Settings | None = None,
    ) -> tuple[Any, int]:
        """The result of `generate`, and the tokens now cached. A `Bypass` comes before any token is generated."""
        with _as_bypass():
            model = unwrap(self.model)
            request = Request(model, args, kwargs)
            check_hooks(model)
            identity, traits = self._inspect(model)
            if any(request.pads) and not traits.takes_padding:
                raise Bypass("padding", "this model's KV depends on the padding before a row")
            blender = (
                self._blender_for(model, traits) if self.client.settings.blend and keep_answer and not exact else None
            )
            blender = "media: the prompt has images" if blender and request.images.all else blender
        request.check_vocabulary(model)
        whose = Prompt([], adapter=identity.adapter, salt=tenant.salt, tags=tenant.tags)
        settings = settings or self.client.settings
        if exact and self.client.lossy:
            settings = override_settings(settings, codec=LOSSLESS)
        batch = Batch(model, traits, self._views(settings, identity, traits), request, whose)
        kv: Any = None
        doubts: list[Bypass] = []

        def steered(bypass: Bypass) -> None:
            if any(batch.loaded) and (kv is None or Buffers.behind(kv)[1] < request.width):
                raise bypass  # it would have changed the loaded KV too
            doubts[:] = [bypass]

        with watch_hooks(model, steered):
            with _as_bypass():
                kv = batch.restore(blender if isinstance(blender, Blender) else None, self._separator)
                inputs = request.images.inputs_from(batch.column) | {CACHE_ARGUMENT: kv}
                batch.note(self._name)
            self.last = reuse = _reuse(batch, blender if isinstance(blender, str) else batch.not_blended)
            if batch.shortfall:
                self.last = reuse = replace(reuse, reason=self._bypasses.count(batch.shortfall))
            self._not_blended.update([reuse.not_blended.partition(":")[0]] if reuse.not_blended else [])
            result = self.model.generate(input_ids=request.ids, **inputs, **request.options)
        self.client.telemetry.prefill.record(*first_pass(kv))
        if not save:
            return result, 0
        answer = keep_answer and self.client.settings.save_generated
        try:
            with _as_bypass():
                if doubts:
                    raise doubts[0]
                if batch.may_store(kv):
                    self._check_unchanged(model, identity, traits)
                return result, batch.store(kv, getattr(result, "sequences", result) if answer else None)
        except Bypass as bypass:
            self.last = replace(reuse, reason=self._bypasses.count(bypass))
        return result, 0

    def _views(self, settings: Settings, identity: Identity, traits: Traits) -> Views:
        def view(name: str, window_only: bool = True) -> Cache:
            model = replace(traits.model, fingerprint=name)
            return Cache.of_client(self.client, model, settings=settings, window_only=window_only)

        checkpoints = self._checkpoint_names(identity.fingerprint) if identity.is_published else []
        usual, former = [identity.fingerprint], [identity.former] if identity.former else []
        if identity.has_own_code:  # a checkpoint's files say nothing of the state that remote code keeps
            former += checkpoints
        else:
            usual = checkpoints + usual
        return Views(
            usual=[view(name) for name in usual],
            former=[view(name, window_only=False) for name in former],
            spare=view(specialise(identity.fingerprint, {"spare": True})),
        )

    def _inspect(self, model: Any) -> tuple[Identity, Traits]:
        """Identify the model. If it is new, run the self-test, and record its KV for the probe."""
        identity = self._identifier.identify(model)
        dropout = identity.training, identity.training and identity.adapter
        subject = identity.fingerprint, dropout, model.device, vars(model).get("forward")
        with self._probing, hidden_from_hooks(model):
            if self._probed is None or self._probed[0] != subject:
                try:
                    traits = probe(
                        model, identity.fingerprint, training=identity.training, has_own_code=identity.has_own_code
                    )
                    self._probed = subject, traits
                except Bypass as refusal:
                    self._probed = subject, Bypass(refusal.reason, str(refusal))
            verdict = self._probed[1]
            if isinstance(verdict, Bypass):
                raise Bypass(verdict.reason, str(verdict))
            if self._probe_kv.get((identity.fingerprint, identity.adapter)) is None:
                self._probe_kv[identity.fingerprint, identity.adapter] = probe_kv(model, verdict)
        return identity, verdict

    def _check_unchanged(self, model: Any, identity: Identity, traits: Traits) -> None:
        """Raise `Bypass` unless the model has this identity still, and computes what it did when it first had it."""
        check_hooks(model)
        if self._identifier.identify(model) != identity:
            raise Bypass("model_changed", "the model changed during the request")
        with self._probing, hidden_from_hooks(model):
            recorded = self._probe_kv[identity.fingerprint, identity.adapter]
            if not is_same_kv(recorded, probe_kv(model, traits)):
                raise Bypass("patched", "the model computes other KV than it did with the same weights and code")

    def _blender_for(self, model: Any, traits: Traits) -> Blender | str:
        """Or why there is none."""
        with self._probing, hidden_from_hooks(model):
            if self._blender is None or self._blender[0] is not traits:
                try:
                    self._blender = traits, make_blender(model, traits)
                except NotBlended as why:
                    log.warning("only exact prefixes are reused (%s)", why)
                    self._blender = traits, str(why)
            return self._blender[1]


def _reuse(batch: Batch, not_blended: str | None) -> Reuse:
    recipes = batch.recipes.values()
    blended, new = sum(one.blended_tokens for one in recipes), sum(one.new_tokens for one in recipes)
    recomputed = sum(one.recomputed_tokens for one in recipes)
    return Reuse(sum(batch.loaded) - blended - new, blended, recomputed, dict(+batch.tiers), not_blended=not_blended)


@contextlib.contextmanager
def _as_bypass() -> Iterator[None]:
    """The engine boundary. If the arguments were at fault, the uncached call raises the model's own error."""
    try:
        yield
    except Bypass:
        raise
    except Exception as error:
        log.debug("a fault became a bypass", exc_info=True)
        raise Bypass("error", repr(error)) from error


class _Restartable:
    """A streamer that is shown the prompt once, even if `generate` has to start again."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._shown, self._skip = streamer, False, False

    def restart(self) -> None:
        self._skip = self._shown

    def put(self, value: torch.Tensor) -> None:
        if not self._skip:
            self._streamer.put(value)
        self._shown, self._skip = True, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)
