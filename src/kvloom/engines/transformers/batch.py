"""One call in the cache's terms: a `Prompt` for each row, the caches that may have its KV, and what was loaded.

A batch is padded on the left. A *column* is a position in the padded batch, so a row's token `n` is in column
`pad + n`.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from transformers import DynamicCache

from kvloom.blend.plan import BlendPlan
from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.config import Settings
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import Bypass
from kvloom.engines.identity import derive_fingerprint
from kvloom.engines.transformers.model_checks import CheckedModel
from kvloom.engines.transformers.request import GenerateRequest


@dataclass(frozen=True, slots=True)
class CacheViews:
    """A `Cache` for each fingerprint under which a model's KV may be stored."""

    current: list[Cache]  # the best first: its checkpoint's, which other engines share, and then its own
    legacy: list[Cache]  # what the first release stored under; these are only read
    spare: Cache  # for prompts whose KV under another fingerprint is not what this model computes

    @classmethod
    def of(cls, client: CacheClient, settings: Settings, checked: CheckedModel, checkpoints: list[str]) -> Self:
        """Return a model's views. `checkpoints` are the fingerprints of the checkpoints that give exactly it."""
        identity = checked.identity
        current = [identity.fingerprint]
        legacy = [identity.legacy_fingerprint] if identity.legacy_fingerprint else []
        if identity.has_own_code:  # a checkpoint's files say nothing of the state that remote code keeps
            legacy += checkpoints
        else:
            current = checkpoints + current

        def view(fingerprint: str, *, window_only: bool) -> Cache:
            model = replace(checked.traits.kv_shape, fingerprint=fingerprint)
            return Cache.of_client(client, model, settings=settings, window_only=window_only)

        return cls(
            current=[view(fingerprint, window_only=True) for fingerprint in current],
            # A legacy hit is stored again under a current fingerprint, so its sliding layers are loaded whole.
            legacy=[view(fingerprint, window_only=False) for fingerprint in legacy],
            spare=view(derive_fingerprint(identity.fingerprint, {"spare": True}), window_only=True),
        )


class Batch:
    """A call that may use the cache. `tenant` is an empty prompt with the call's salt and tags."""

    def __init__(self, checked: CheckedModel, request: GenerateRequest, views: CacheViews, tenant: Prompt) -> None:
        self.checked = checked
        self.model = checked.model
        self.traits = checked.traits
        self.request = request
        self.views = views
        self._tenant = tenant
        self.prompts = [self.make_prompt(row, token_ids) for row, token_ids in enumerate(request.token_ids.tolist())]

    def make_prompt(self, row: int, padded_token_ids: list[int]) -> Prompt:
        """Return the prompt of a row's tokens, which may go on into its answer."""
        pad = self.request.pads[row]
        return Prompt(
            padded_token_ids[pad:],
            media=self.request.images.media_of_row(row, pad),
            adapter=self.checked.identity.adapter,
            salt=self._tenant.salt,
            tags=self._tenant.tags,
        )


@dataclass(frozen=True, slots=True)
class RowHit:
    """What was loaded or blended for one row."""

    num_tokens: int = 0  # the row has KV up to this position
    exact_by_tier: dict[str, int] = field(default_factory=dict)
    blended_by_tier: dict[str, int] = field(default_factory=dict)
    blend_plan: BlendPlan | None = None

    @property
    def exact_end(self) -> int:
        """The position at which the last exact KV ends."""
        if self.blend_plan is None:
            return self.num_tokens
        return max((segment.end for segment in self.blend_plan.segments if segment.exact), default=0)


@dataclass(frozen=True, slots=True)
class BatchHit:
    """What was loaded or blended for all rows, which is from one cache."""

    cache: Cache
    rows: list[RowHit]
    resume_column: int  # where `generate` starts, for every row

    @property
    def num_tokens(self) -> int:
        """The tokens of all rows."""
        return sum(row.num_tokens for row in self.rows)

    @property
    def exact_by_tier(self) -> dict[str, int]:
        """The exact tokens of all rows, by the tier on which they were found."""
        total = Counter[str]()
        for row in self.rows:
            total += Counter(row.exact_by_tier)
        return dict(total)


@dataclass(frozen=True, slots=True)
class LoadedBatch:
    """A batch that is ready for `generate`."""

    kv_cache: DynamicCache  # filled up to the hit's `resume_column`; `generate` appends to it
    hit: BatchHit
    store_cache: Cache | None  # for the new KV; None if every cache that may be written to had other KV
    shortfall: Bypass | None  # why less was loaded than may be cached
    not_blended: MissReason | None  # why a row's matches were not blended
