"""Code and attributes that change a model's KV while its weights and its configuration stay the same."""

import dataclasses
import functools

import accelerate
import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

from kvloom.engines.transformers import self_test
from kvloom.engines.transformers.inspection import introspection
from kvloom.engines.transformers.inspection.identity import ModelIdentifier
from kvloom.engines.transformers.inspection.model_code import ModelCode
from kvloom.engines.transformers.inspection.module_attributes import StockDifferences, StockModel
from kvloom.engines.transformers.inspection.value_describer import ValueDescriber

from tiny import ARCHITECTURES, check, ids, tiny

pytestmark = pytest.mark.usefixtures("unchecked_hits")
PROMPT = ids(70)


def hits_of_two_calls(cached):
    return [check(cached, PROMPT) for _ in range(2)]


def doubling_late_positions(function):
    """Return a patch that borrows its target's name, and that no pass of a few tokens shows."""

    @functools.wraps(function)
    def patched(*args, **kwargs):
        result = function(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        has_heads_before_tokens = first.shape[1] < 20 < first.shape[2]
        late_positions = first[:, :, 40:60] if has_heads_before_tokens else first[:, 40:60]
        late_positions.mul_(2)
        return result

    return patched


def double_late_positions_of(patch, owner, name):
    patch.setattr(owner, name, doubling_late_positions(getattr(owner, name)))


def rotate_nothing(x):
    return x


def drop_causal_mask(**inputs):
    masking_utils.create_causal_mask(**inputs)


PATCHES = {
    "helper": lambda patch: double_late_positions_of(patch, modeling_llama, "apply_rotary_pos_emb"),
    "helper's helper": lambda patch: double_late_positions_of(patch, modeling_llama, "rotate_half"),
    "another model's helper": lambda patch: patch.setattr(modeling_llama, "rotate_half", modeling_cohere.rotate_half),
    "helper's code": lambda patch: patch.setattr(modeling_llama.rotate_half, "__code__", rotate_nothing.__code__),
    "imported helper": lambda patch: patch.setattr(modeling_llama, "create_causal_mask", drop_causal_mask),
    "method": lambda patch: double_late_positions_of(patch, modeling_llama.LlamaMLP, "forward"),
    "attention registry": lambda patch: patch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", doubling_late_positions(ALL_ATTENTION_FUNCTIONS["sdpa"])
    ),
    "torch function": lambda patch: double_late_positions_of(patch, nn.functional, "scaled_dot_product_attention"),
    "torch module": lambda patch: double_late_positions_of(patch, nn.Embedding, "forward"),
}
SWAPS = {
    "function": lambda patch: patch.setattr(nn.functional, "silu", nn.functional.gelu),
    "operator": lambda patch: patch.setattr(torch, "rsqrt", torch.reciprocal),
    "bound operator": lambda patch: patch.setattr(torch, "rsqrt", functools.partial(torch.pow, exponent=-1)),
    "tensor method": lambda patch: patch.setattr(torch.Tensor, "cos", torch.Tensor.sin),
    "arithmetic": lambda patch: patch.setattr(torch.Tensor, "__neg__", torch.Tensor.abs),
}


@pytest.mark.parametrize("apply", SWAPS.values(), ids=SWAPS)
def test_one_of_torchs_functions_in_the_place_of_another_before_wrapping_stores_nothing(wrap, apply, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        apply(patch)
        with wrap(tiny(), disk=tmp_path) as swapped:
            assert hits_of_two_calls(swapped) == [0, 0]
            assert swapped.last.reason.startswith("patched")
    assert hits_of_two_calls(wrap(tiny(), disk=tmp_path)) == [0, 64]


@pytest.mark.parametrize("apply", PATCHES.values(), ids=PATCHES)
def test_a_patch_after_wrapping_neither_loads_nor_stores(cached, apply, monkeypatch):
    cached.warm(PROMPT)
    with monkeypatch.context() as patch:
        apply(patch)
        assert check(cached, PROMPT) == check(cached, ids(70, seed=1)) == 0
        assert cached.last.reason.startswith("patched")
    assert (check(cached, PROMPT), check(cached, ids(70, seed=1))) == (64, 0)


def test_a_plain_model_and_a_patched_one_take_turns_at_one_disk(wrap, tmp_path, monkeypatch):
    tiny(seed=20).save_pretrained(tmp_path / "model")

    def reused(patched):
        with monkeypatch.context() as patch:
            if patched:
                PATCHES["helper"](patch)
            with wrap(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), disk=tmp_path / "kv") as cached:
                return check(cached, PROMPT)

    assert [reused(patched) for patched in (True, False, True, False)] == [0, 0, 0, 64]
    monkeypatch.setattr(ModelCode, "check_unpatched", lambda *_: None)
    monkeypatch.setattr(ModelCode, "is_published", True)
    monkeypatch.setattr(ValueDescriber, "describe_own_code", lambda *_: [])
    with pytest.raises(AssertionError, match="not close"):
        reused(patched=True)


def test_a_patch_that_the_forward_pass_cannot_reach_costs_no_hit(cached, monkeypatch):
    cached.warm(PROMPT)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "unused", rotate_nothing)
    monkeypatch.setattr(torch, "load", rotate_nothing)
    monkeypatch.setattr(nn.Linear, "reset_parameters", rotate_nothing)
    monkeypatch.setattr(modeling_cohere, "rotate_half", rotate_nothing)
    assert check(cached, PROMPT) == 64


def test_the_code_is_found_once_and_not_on_every_call(cached):
    found = cached._checker.identifier._code
    assert hits_of_two_calls(cached) == [0, 64]
    assert cached._checker.identifier._code is found


def test_a_file_of_transformers_that_was_edited_gives_another_identity(wrap, tmp_path, monkeypatch):
    model = tiny()
    with wrap(model, disk=tmp_path) as plain:
        plain.warm(PROMPT)
    released = introspection._released_digests() | {"transformers/models/llama/modeling_llama.py": "other content"}
    monkeypatch.setattr(introspection, "_released_digests", lambda: released)
    with_empty_cache = functools.cache(introspection._differs_from_release.__wrapped__)
    monkeypatch.setattr(introspection, "_differs_from_release", with_empty_cache)
    assert hits_of_two_calls(wrap(model, disk=tmp_path)) == [0, 64]


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.silu:
            function = doubling_late_positions(function)
        return function(*args, **kwargs or {})


class AccelerateHook(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return doubling_late_positions(lambda: output)()


def mlp(model):
    return model.model.layers[0].mlp


def shift_one_token(model):
    forward = model.forward
    model.forward = functools.wraps(forward)(
        lambda input_ids, **rest: forward(input_ids + (input_ids == PROMPT[0, 30]), **rest)
    )


ON_THE_INSTANCE = {
    "a module's forward": lambda model: setattr(mlp(model), "forward", doubling_late_positions(mlp(model).forward)),
    "the model's forward": shift_one_token,
    "a function": lambda model: setattr(mlp(model).act_fn, "act", doubling_late_positions(nn.functional.gelu)),
    "a hook of accelerate's": lambda model: accelerate.hooks.add_hook_to_module(mlp(model), AccelerateHook()),
}


@pytest.mark.parametrize("apply", ON_THE_INSTANCE.values(), ids=ON_THE_INSTANCE)
def test_code_that_is_put_on_a_module_runs_uncached(wrap, apply):
    cached = wrap(tiny(hidden_act="gelu"))
    cached.warm(PROMPT)
    apply(cached.model)
    assert hits_of_two_calls(cached) == [0, 0]
    assert cached.last.reason.startswith(("hooks", "patched"))


def test_a_torch_mode_runs_uncached_but_a_default_device_and_accelerate_are_served(cached):
    cached.warm(PROMPT)
    with Doubling():
        assert check(cached, PROMPT) == 0
    for module in (cached.model, mlp(cached.model)):
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.AlignDevicesHook("cpu"))
    with torch.device("cpu"):
        assert check(cached, PROMPT) == 64


@dataclasses.dataclass
class Options:
    gain: float = 0.0


GAINS = {"global": 0.0}


class Defaults:
    gain = 0.0


class Inherited(Defaults):
    pass


class Constants:
    gain = 0.0


class Biased(nn.Module):
    """It adds to the embedding of one token, which the self-test does not have."""

    shared = 0.0

    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.tensor = torch.zeros(1)
        self.array = np.zeros(1)
        self.items = [0.0, {"tensor": torch.zeros(1)}]
        self.options = Options()
        self._private = 0.0
        self.function = lambda: 0.0
        self.inherited = Inherited()
        self.constants = Constants
        self.numbered_0 = torch.zeros(1)

    @property
    def weight(self):
        return self.embedding.weight

    def forward(self, tokens):
        self._last_tokens = tokens  # which nothing reads
        bias = self.tensor + self.array.item() + self.items[0] + self.items[1]["tensor"] + self.options.gain
        bias = bias + self._private + self.function() + self.shared + GAINS["global"]
        bias = bias + self.inherited.gain + self.constants.gain + sum(getattr(self, f"numbered_{n}") for n in [0])
        return self.embedding(tokens) + bias * (tokens == int(PROMPT[0, 30]))[..., None]


def biased():
    model = tiny()
    model.model.embed_tokens = Biased(model.model.embed_tokens)
    return model


EDITS = {
    "tensor": lambda module, _: module.tensor.data.add_(1),
    "array": lambda module, _: module.array.fill(1),
    "list": lambda module, _: module.items.__setitem__(0, 1.0),
    "tensor in a list": lambda module, _: module.items[1]["tensor"].numpy().fill(1),
    "object": lambda module, _: setattr(module.options, "gain", 1.0),
    "private": lambda module, _: setattr(module, "_private", 1.0),
    "function": lambda module, _: setattr(module, "function", lambda: 1.0),
    "class attribute": lambda _, patch: patch.setattr(Biased, "shared", 1.0),
    "global": lambda _, patch: patch.setitem(GAINS, "global", 1.0),
    "an object's class attribute": lambda _, patch: patch.setattr(Defaults, "gain", 1.0),
    "a class of constants": lambda _, patch: patch.setattr(Constants, "gain", 1.0),
    "a numbered name": lambda module, _: module.numbered_0.add_(1),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_whatever_a_module_of_ones_own_reads_is_part_of_the_identity(wrap, edit, monkeypatch):
    cached = wrap(biased())
    assert hits_of_two_calls(cached) == [0, 64]
    edit(cached.model.model.embed_tokens, monkeypatch)
    assert hits_of_two_calls(cached) == [0, 64]


class Switched(nn.Embedding):
    def forward(self, tokens):
        (model,) = self.models
        return super().forward(tokens) + model.is_steered * model.steering * (tokens == int(PROMPT[0, 30]))[..., None]


@pytest.mark.parametrize(("name", "value"), [("is_steered", False), ("steering", torch.zeros(1))])
def test_what_a_module_of_ones_own_reads_from_the_model_is_part_of_the_identity(wrap, name, value):
    model = tiny()
    model.is_steered = True
    model.steering = torch.ones(1)
    model.model.embed_tokens = Switched(*model.model.embed_tokens.weight.shape)
    model.model.embed_tokens.models = [model]
    cached = wrap(model)
    assert hits_of_two_calls(cached) == [0, 64]
    setattr(model, name, value)
    assert hits_of_two_calls(cached) == [0, 64]


@pytest.fixture
def as_first_release(monkeypatch):
    """Return a function that runs `work` with the first release's fingerprints, which omit code and attributes."""

    def as_first_release(work):
        with monkeypatch.context() as patch:
            patch.setattr(ValueDescriber, "describe_own_code", lambda *_: [])
            no_differences = StockDifferences({}, has_edited_stock_module=False, has_custom_module=False)
            patch.setattr(StockModel, "compare", lambda *_: no_differences)
            return work()

    return as_first_release


def test_without_attributes_in_the_identity_the_answer_would_be_wrong(wrap, as_first_release):
    cached = wrap(biased())
    as_first_release(lambda: cached.warm(PROMPT))
    cached.model.model.embed_tokens._private = 1.0
    with pytest.raises(AssertionError, match="not close"):
        as_first_release(lambda: check(cached, PROMPT))


class SteersLongPasses(nn.Embedding):
    def forward(self, tokens):
        embedded = super().forward(tokens)
        if tokens.shape[1] > 20:
            embedded[:, :5] += 1
        return embedded


def test_a_module_that_steers_the_start_of_each_long_pass_runs_uncached(wrap, monkeypatch):
    def reused():
        cached = wrap(model)
        return [check(cached, PROMPT), check(cached, ids(120))]

    model = tiny()
    model.model.embed_tokens = SteersLongPasses(*model.model.embed_tokens.weight.shape)
    assert reused() == [0, 0]
    monkeypatch.setattr(self_test, "_check_long_passes", lambda *_: None)
    with pytest.raises(AssertionError, match="not close"):
        reused()


class OwnLlama(modeling_llama.LlamaForCausalLM):
    pass


ORDINARY_USES = {
    "hidden states": lambda model: model(PROMPT, output_hidden_states=True),
    "a device map": lambda model: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True),
}


@pytest.mark.parametrize("use", ORDINARY_USES.values(), ids=ORDINARY_USES)
def test_what_the_libraries_note_on_a_model_of_ones_own_class_costs_no_hit(wrap, use):
    cached = wrap(OwnLlama(tiny().config).eval())
    cached.warm(PROMPT)
    use(cached.model)
    assert check(cached, PROMPT) == 64


def untrack_a_weight(model):
    projection = model.transformer.h[0].mlp.c_fc
    weight = projection.weight.detach()
    del projection.weight
    projection.weight = weight


def test_a_plain_tensor_on_a_stock_module_is_part_of_the_identity(wrap):
    model = tiny("gpt2")
    cached = wrap(model)
    untrack_a_weight(model)
    assert hits_of_two_calls(cached) == [0, 64]
    model.transformer.h[0].mlp.c_fc.weight.mul_(2)
    assert hits_of_two_calls(cached) == [0, 64]


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 0.0

    def doubled(self):
        return 2 * self.gain


@pytest.mark.parametrize(
    "value",
    [object(), Slotted(), torch.finfo(torch.half), nn.attention.SDPBackend.MATH],
    ids=["sentinel", "slots", "finfo", "backend"],
)
def test_an_ordinary_value_is_served(wrap, value):
    cached = wrap(biased())
    cached.model.model.embed_tokens.items.append(value)
    assert hits_of_two_calls(cached) == [0, 64]


def test_an_attribute_that_cannot_be_read_runs_uncached(wrap):
    cached = wrap(biased())
    cached.model.model.embed_tokens.items.append(iter([]))
    assert hits_of_two_calls(cached) == [0, 0]
    assert "embed_tokens/items" in cached.last.reason


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_stock_model_keeps_the_fingerprint_of_the_first_release(kind, as_first_release, tmp_path, cleanup):
    tiny(kind, **ARCHITECTURES[kind]).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    identifier = ModelIdentifier()
    cleanup.callback(identifier.close)
    assert identifier.identify(model) == as_first_release(lambda: identifier.identify(model))


def test_what_the_first_release_stored_for_a_model_with_code_of_its_own_is_read_and_not_added_to(
    wrap, as_first_release
):
    model = tiny("mistral", sliding_window=20)
    model.model.embed_tokens = Biased(model.model.embed_tokens)
    cached = wrap(model)
    as_first_release(lambda: cached.warm(PROMPT))
    assert [check(cached, ids(length)) for length in (70, 100, 100, 40)] == [64, 64, 96, 32]
    assert as_first_release(lambda: check(cached, ids(100))) == 64
