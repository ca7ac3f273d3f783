"""A model and its PEFT adapters are known by their content in memory, so any change to them misses."""

import copy
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, LogitsProcessor

from kvloom.engines.identity import row_and_column_sums

from tiny import check, ids, run, tiny

pytestmark = pytest.mark.usefixtures("unchecked_hits")
PROMPT = ids(70)


def attention(model):
    return model.model.layers[0].self_attn


def transpose(weight):
    weight.data = weight.data.T


CHANGES = {
    "one weight, unversioned": lambda model: attention(model).k_proj.weight.data[3, 5].add_(1),
    "through numpy": lambda model: attention(model).v_proj.weight.detach().numpy().__imul__(2),
    "most of a weight": lambda model: attention(model).q_proj.weight.data[:, 1:].zero_(),
    "transposed": lambda model: transpose(attention(model).q_proj.weight),
    "state dict": lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
    "rope buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "attribute": lambda model: setattr(attention(model), "scaling", 1.0),
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "function": lambda model: setattr(model.model.layers[0].mlp.act_fn, "act", torch.tanh),
    "configuration": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_model_changed_in_memory_misses_and_then_hits_as_itself(wrap, change):
    cached = wrap(tiny(hidden_act="gelu"))
    cached.warm(PROMPT)
    change(cached.model)
    assert [check(cached, PROMPT) for _ in range(2)] == [0, 64]


def test_with_a_stale_fingerprint_the_answer_would_be_wrong(cached, monkeypatch):
    cached.warm(PROMPT)
    stale = cached._checker.identifier.identify(cached.model)
    monkeypatch.setattr(cached._checker.identifier, "identify", lambda *_: stale)
    CHANGES["one weight, unversioned"](cached.model)
    with pytest.raises(AssertionError, match="not close"):
        check(cached, PROMPT)


def test_new_weights_at_the_same_path_miss_and_the_same_weights_elsewhere_hit(wrap, tmp_path):
    def reused(model):
        with wrap(model, disk=tmp_path / "kv") as cached:
            return check(cached, PROMPT)

    built = tiny()
    built.save_pretrained(tmp_path / "model")
    assert reused(AutoModelForCausalLM.from_pretrained(tmp_path / "model")) == 0
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    tiny(seed=1).save_pretrained(tmp_path / "model")
    assert reused(AutoModelForCausalLM.from_pretrained(tmp_path / "model")) == 0
    assert reused(AutoModelForCausalLM.from_pretrained(tmp_path / "copy")) == reused(built) == 64
    assert reused(tiny(rope_parameters={"rope_type": "default", "rope_theta": 500.0})) == 0


def test_a_model_shares_kv_with_its_own_saved_copy_but_not_once_that_is_edited(wrap, tmp_path):
    built = tiny(seed=5)
    with wrap(built, disk=tmp_path / "kv") as cached:
        cached.warm(PROMPT)
    built.save_pretrained(tmp_path / "model")
    loaded, edited = (AutoModelForCausalLM.from_pretrained(tmp_path / "model") for _ in range(2))
    attention(edited).k_proj.weight.data.mul_(2)
    with wrap(loaded, disk=tmp_path / "kv") as cached:
        assert check(cached, PROMPT) == 64
        cached.warm(ids(70, seed=1))
    assert check(wrap(edited, disk=tmp_path / "kv"), ids(70, seed=1)) == 0


@pytest.mark.parametrize("back_again", [False, True])
def test_weights_swapped_during_a_request_store_nothing(cached, back_again):
    old = copy.deepcopy(cached.model.state_dict())
    new = tiny(seed=1).state_dict()

    class Swap(LogitsProcessor):
        def __call__(self, input_ids, scores):
            cached.model.load_state_dict(old if back_again and input_ids.shape[1] > 85 else new)
            return scores

    cached.generate(PROMPT, max_new_tokens=30, logits_processor=[Swap()])
    assert cached.last.reason.startswith("model_changed")
    assert not cached.stats()["entries"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_checksum_for_tensors_on_a_device_sees_edits(dtype):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = weight.clone()
    nudged[7, 9] *= 1.01
    edits = [weight, nudged, -weight, 2 * weight, weight.flip(0), weight.flip(1), weight.T.contiguous()]
    edits.append(weight * torch.tensor([1, 1, 1, -1] * 16).to(dtype))
    assert len({tuple(row_and_column_sums(edit).tolist()) for edit in [*edits, weight.clone()]}) == len(edits)


def test_a_replaced_forward_method_and_unreadable_weights_run_uncached(wrap):
    quantised = torch.ao.quantization.quantize_dynamic(tiny(), {torch.nn.Linear})
    patched = tiny()
    patched.model.layers[0].mlp.forward = lambda x: x
    for model, reason in ((patched, "hooks"), (quantised, "weights")):
        cached = wrap(model)
        assert check(cached, PROMPT) == check(cached, PROMPT) == 0
        assert cached.last.reason.startswith(reason)


def lora(**options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False, **options
    )


def test_each_adapter_has_its_own_kv_by_content_and_the_base_model_keeps_its_own(wrap, tmp_path):
    with wrap(tiny(), disk=tmp_path) as plain:
        plain.warm(PROMPT)
    model = peft.get_peft_model(tiny(), lora(), "a")
    model.add_adapter("b", lora())
    cached = wrap(model.eval(), disk=tmp_path)

    def hits_of_two_calls():
        return [check(cached, PROMPT) for _ in range(2)]

    assert hits_of_two_calls() == [0, 64]
    model.set_adapter("b")
    assert hits_of_two_calls() == [0, 64]
    with model.disable_adapter():
        assert hits_of_two_calls() == [64, 64]
    model.base_model.set_adapter(["a", "b"])
    assert hits_of_two_calls() == [0, 64]
    weights = copy.deepcopy(peft.get_peft_model_state_dict(model, adapter_name="a"))
    peft.set_peft_model_state_dict(model, {name: 2 * weight for name, weight in weights.items()}, "a")
    model.set_adapter("a")
    assert hits_of_two_calls() == [0, 64]  # new weights under the old name
    peft.set_peft_model_state_dict(model, weights, "b")
    model.set_adapter("b")
    assert hits_of_two_calls() == [64, 64]  # the old weights under another name
    attention(model.get_base_model()).k_proj.set_scale("b", 0.5)
    assert hits_of_two_calls() == [0, 64]
    model.merge_adapter()
    assert hits_of_two_calls() == [0, 64]
    with model.disable_adapter():
        assert check(cached, PROMPT) == 0
        assert cached.last.reason.startswith("adapter")


ADAPTERS = {
    "dora": lambda: lora(use_dora=True),
    "saved modules": lambda: lora(modules_to_save=["embed_tokens"]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM", target_modules=["k_proj"], feedforward_modules=[]),
    "loha": lambda: peft.LoHaConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_weights=False),
    "lokr": lambda: peft.LoKrConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_weights=False),
}


@pytest.mark.parametrize("config", ADAPTERS.values(), ids=ADAPTERS)
def test_every_weight_of_an_adapter_counts(wrap, config):
    cached = wrap(peft.get_peft_model(tiny(), config()).eval())
    cached.warm(PROMPT)
    for weight in [weight for weight in cached.model.parameters() if weight.requires_grad]:
        weight.data.mul_(1.5)
        assert [check(cached, PROMPT) for _ in range(2)] == [0, 64]


def test_an_adapter_that_transformers_itself_added_counts(cached):
    cached.warm(PROMPT)
    cached.model.add_adapter(lora())
    assert [check(cached, PROMPT) for _ in range(2)] == [0, 64]
    cached.model.disable_adapters()
    assert check(cached, PROMPT) == 64


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        lambda: lora(alora_invocation_tokens=PROMPT[0, 40:42].tolist()),
        lambda: lora(trainable_token_indices=[5]),
    ],
)
def test_an_adapter_that_does_more_than_change_weights_runs_uncached(wrap, config):
    cached = wrap(peft.get_peft_model(tiny(), config()).eval())
    for _ in range(2):
        assert torch.equal(run(cached, input_ids=PROMPT).sequences, run(cached.model, input_ids=PROMPT).sequences)
    assert cached.last.reason.startswith("adapter")
