"""The checks of a model before and after each call: what it is, whether it can be resumed, and whether it changed.

The model is identified on every call. The self-tests are slow, so their results are kept while the model is the same.
"""

import logging
import threading
from dataclasses import dataclass

import cachetools
from transformers import PreTrainedModel

from kvloom.blend.blender import Blender
from kvloom.blend.plan import NotBlended
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.blending import make_blender
from kvloom.engines.transformers.buffers import KVBuffers
from kvloom.engines.transformers.inspection.hooks import check_hooks, hidden_from_hooks
from kvloom.engines.transformers.inspection.identity import ModelIdentifier, ModelIdentity
from kvloom.engines.transformers.self_test import ModelTraits, compute_probe_kv, is_same_kv, run_self_test

log = logging.getLogger("kvloom")

MAX_PROBED_IDENTITIES = 64  # whose KV for the probe is kept; each LoRA adapter is one


@dataclass(frozen=True, slots=True)
class CheckedModel:
    """A model that passed the self-test, as it was at the start of one call."""

    model: PreTrainedModel  # without PEFT's or torch.compile's wrapper
    identity: ModelIdentity
    traits: ModelTraits


@dataclass(frozen=True, slots=True)
class _SelfTestOutcome:
    """The traits that the self-test found, or else its failure."""

    model_state: object  # all that the outcome depends on
    traits: ModelTraits | None = None
    failure: Bypass | None = None


@dataclass(frozen=True, slots=True)
class _BlenderOutcome:
    """The blender of the model with these traits, or else the reason that it has none."""

    traits: ModelTraits
    blender: Blender | None = None
    failure: MissReason | None = None


class ModelChecker:
    """Checks one model. Threads may share it. The user's forward hooks see none of its forward passes."""

    def __init__(self) -> None:
        self.identifier = ModelIdentifier()
        self._lock = threading.Lock()  # for the fields below
        self._self_test: _SelfTestOutcome | None = None
        self._blender: _BlenderOutcome | None = None
        # By fingerprint and adapter, the KV for the probe that the model first computed.
        self._probe_kv = cachetools.LRUCache[tuple[str, str | None], KVBuffers](MAX_PROBED_IDENTITIES)

    def check(self, model: PreTrainedModel) -> CheckedModel:
        """Identify the model, or raise `Bypass`. If it is new, run the self-test and record its KV for the probe."""
        identity = self.identifier.identify(model)
        probe_key = identity.fingerprint, identity.adapter
        with self._lock, hidden_from_hooks(model):
            traits = self._traits_of(model, identity)
            if self._probe_kv.get(probe_key) is None:
                self._probe_kv[probe_key] = compute_probe_kv(model, traits)
        return CheckedModel(model, identity, traits)

    def check_unchanged(self, checked: CheckedModel) -> None:
        """Raise `Bypass` unless the model still has its identity, and computes what it did when it first had it."""
        model = checked.model
        identity = checked.identity
        check_hooks(model)
        if self.identifier.identify(model) != identity:
            raise Bypass("model_changed", "the model changed during the request")
        with self._lock, hidden_from_hooks(model):
            recorded_kv = self._probe_kv[identity.fingerprint, identity.adapter]
            if not is_same_kv(recorded_kv, compute_probe_kv(model, checked.traits)):
                raise Bypass("patched", "the model computes other KV than it did with the same weights and code")

    def blender_for(self, checked: CheckedModel) -> Blender:
        """Return the model's blender, or raise `NotBlended` if the model cannot blend."""
        with self._lock, hidden_from_hooks(checked.model):
            if self._blender is None or self._blender.traits is not checked.traits:
                self._blender = _try_make_blender(checked)
            outcome = self._blender
        if outcome.failure:
            raise NotBlended(outcome.failure.name, outcome.failure.detail)
        assert outcome.blender
        return outcome.blender

    def close(self) -> None:
        """End the threads that digest the weights."""
        self.identifier.close()

    def _traits_of(self, model: PreTrainedModel, identity: ModelIdentity) -> ModelTraits:
        """Return the self-test's result, or raise its `Bypass`. It runs again only if the result could differ."""
        adapter_in_training = identity.adapter if identity.is_training else None  # it may have dropout of its own
        replaced_forward = vars(model).get("forward")
        model_state = identity.fingerprint, identity.is_training, adapter_in_training, model.device, replaced_forward
        if self._self_test is None or self._self_test.model_state != model_state:
            try:
                self._self_test = _SelfTestOutcome(model_state, traits=run_self_test(model, identity))
            except Bypass as failure:
                self._self_test = _SelfTestOutcome(model_state, failure=_without_traceback(failure))
        if self._self_test.failure:
            raise _without_traceback(self._self_test.failure)
        assert self._self_test.traits
        return self._self_test.traits


def _try_make_blender(checked: CheckedModel) -> _BlenderOutcome:
    try:
        return _BlenderOutcome(checked.traits, blender=make_blender(checked.model, checked.traits))
    except NotBlended as failure:
        log.warning("only exact prefixes are reused (%s)", failure)
        return _BlenderOutcome(checked.traits, failure=failure.miss_reason)


def _without_traceback(bypass: Bypass) -> Bypass:
    """Return a copy of a bypass. One that is kept must have no traceback, which would keep a call's tensors alive."""
    return Bypass(bypass.miss_reason.name, str(bypass))
