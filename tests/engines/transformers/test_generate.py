"""`generate` and `warm` give what the plain model gives, and a call that cannot be served says why."""

import copy
import time

import pytest
import torch
import transformers
from transformers import GenerationConfig

import kvloom
from kvloom.client.copy.copier import Copier
from kvloom.engines.transformers import CachedModel
from kvloom.engines.transformers.forward_pass import CACHE_ARGUMENT
from kvloom.store.tiers.disk import DiskTier

from support import records, wait_until
from tiny import ARCHITECTURES, MIXED, check, ids, left_padded, run, tiny


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_reuses_a_prefix_and_gives_the_same_logits(wrap, kind):
    cached = wrap(tiny(kind, **ARCHITECTURES[kind]))
    assert (check(cached, ids(100)), cached.last.reason) == (0, None)
    assert check(cached, ids(100)) == 96
    assert check(cached, torch.cat([ids(70), ids(60, seed=1)], 1)) == 64
    assert check(cached, torch.cat([ids(70), ids(61, seed=1)], 1)) == 128
    assert check(cached, **left_padded(ids(100), ids(83), ids(40, seed=2))) > 0


def test_the_check_fails_when_loaded_kv_is_wrong(cached, monkeypatch):
    check(cached, ids(100))
    copy_right = Copier.run

    def copy_wrong(self, plan):
        copy_right(self, plan)
        plan.pages.values[1][0, 40] = 0  # one token of one layer

    monkeypatch.setattr(Copier, "run", copy_wrong)
    with pytest.raises(AssertionError, match="not close"):
        check(cached, ids(100))


def test_a_hit_is_not_computed_again_but_for_the_last_token(cached):
    assert cached.warm(ids(96)[0].tolist()) == 96
    computed = []
    cached.model.model.embed_tokens.register_forward_pre_hook(lambda _, args: computed.append(args[0].numel()))
    cached.generate(ids(96), max_new_tokens=2)
    assert computed == [1, 1]
    last = cached.last
    assert (last.exact_tokens, last.blended_tokens, last.recomputed_tokens, last.tiers) == (95, 0, 0, {"memory": 95})
    assert check(cached, ids(96)) == 95


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("tail", [False, True])
def test_a_chats_next_turn_reuses_the_generated_tokens(wrap, kind, tail):
    cached = wrap(tiny(kind, **ARCHITECTURES[kind]), chunk_size=64, tail=tail)
    chat = ids(50)
    for turn in range(1, 4):
        answered = cached.generate(chat, max_new_tokens=300 if turn == 2 else 40, suppress_tokens=[0])
        chat = torch.cat([answered, ids(30, seed=turn)], 1)
        assert check(cached, chat, max_new_tokens=1) >= answered.shape[1] - (16 if tail else 64)


@pytest.mark.parametrize("length", [62, 78, 80, 90])
def test_a_rewritten_last_turn_hits_to_within_a_tails_step(wrap, length):
    cached = wrap(tiny(), chunk_size=64, tail=True)
    cached.generate(torch.cat([ids(length), ids(4, seed=1)], 1), max_new_tokens=20)
    assert check(cached, torch.cat([ids(length), ids(30, seed=2)], 1)) == length - length % 16


def test_what_follows_an_end_token_is_not_stored(wrap):
    cached = wrap(tiny(), chunk_size=256, tail=True)
    batch = left_padded(ids(40), ids(40, seed=1))
    end = int(cached.model.generate(ids(40), max_new_tokens=10)[0, -1])
    answered = cached.generate(**batch, max_new_tokens=40, eos_token_id=end)
    assert answered[0, 50:].eq(0).all()
    assert answered.shape[1] > 66
    assert check(cached, torch.cat([answered[:1, :50], ids(30, seed=2)], 1)) == 48


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.5},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"guidance_scale": 2.0},
    ],
    ids=str,
)
def test_each_way_to_decode_gives_what_it_gives_uncached(wrap, kind, options):
    cached = wrap(tiny(kind, **ARCHITECTURES[kind]))
    batch = left_padded(ids(70), ids(50, seed=1))
    assert check(cached, **batch, **options, max_new_tokens=20) == 0
    assert check(cached, **batch, **options) >= 64 + 32
    longer = run(cached.model, ids(70), **options, max_new_tokens=20).sequences[-1:]
    assert check(cached, longer) >= 64  # whatever was stored of the answers is right


def test_a_generation_config_and_a_plain_result_work_as_they_do_uncached(cached):
    config = GenerationConfig(max_new_tokens=3, num_beams=2)
    for _ in range(2):
        assert torch.equal(cached.generate(ids(40), config), cached.model.generate(ids(40), config))
    assert cached.last.exact_tokens == 32


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_rows_share_kv_whatever_their_padding_and_a_cold_row_costs_the_others_nothing(wrap, kind):
    cached = wrap(tiny(kind, **ARCHITECTURES[kind]))
    check(cached, **left_padded(ids(304), ids(208, seed=1)))
    assert check(cached, ids(208, seed=1)) == 207
    assert check(cached, **left_padded(ids(288), ids(400, seed=2), ids(192, seed=1))) == 287 + 191
    assert check(cached, ids(400, seed=2)) == 399


def test_padding_is_inferred_where_generate_infers_it(cached):
    batch = left_padded(ids(70), ids(50, seed=1))["input_ids"]
    check(cached, batch)
    assert check(cached, ids(50, seed=1)) == 48
    assert check(cached, batch[1:], attention_mask=torch.ones_like(batch[1:])) == 0  # its zeros are now tokens


def test_a_sliding_model_recomputes_from_any_lost_record(wrap, tmp_path):
    model = tiny("gemma2", **MIXED)
    with wrap(model, disk=tmp_path) as cached:
        cached.warm(ids(100))
    reused = set()
    for record in records(tmp_path):
        record.write_bytes(record.read_bytes()[:-4] + b"flaw")
        with wrap(model, disk=tmp_path) as cached:
            got = run(cached, ids(100))
            torch.testing.assert_close(got.logits, run(model, ids(100)).logits, atol=2e-4, rtol=2e-4)
            reused.add(cached.last.exact_tokens)
    assert reused == {0, 16, 32, 48, 64, 80, 96}


def test_the_returned_cache_can_be_used_further(cached):
    cached.warm(ids(64))
    first = run(cached, ids(70))
    chat = torch.cat([first.sequences, ids(5, seed=1)], 1)
    resumed = run(cached.model, chat, **{CACHE_ARGUMENT: copy.deepcopy(getattr(first, CACHE_ARGUMENT))})
    assert torch.equal(resumed.sequences, run(cached.model, chat).sequences)


def test_half_precision_and_inference_mode_are_served(wrap):
    cached = wrap(tiny().bfloat16())
    with torch.inference_mode():
        cold, warm = (run(cached, ids(70)) for _ in range(2))
    assert cached.last.exact_tokens == 64
    torch.testing.assert_close(cold.logits[0], warm.logits[0], atol=0.05, rtol=0.05)


def test_tenants_share_nothing(cached):
    cached.warm(ids(70), salt="A")
    for other_tenant in ({"salt": "B"}, {}, {"salt": "A", "tags": {"a": "b"}}):
        assert check(cached, ids(70), **other_tenant) == 0
    assert check(cached, ids(70), salt="A") == 64


def test_without_a_daemon_the_answer_is_the_same(socket_path):
    model = tiny()
    with CachedModel(model, address=socket_path) as cached:
        assert torch.equal(run(cached, ids(300)).sequences, run(model, ids(300)).sequences)
        assert cached.stats()["faults"]["unavailable"]
        assert cached.last.reason == "fault: the lookup failed (unavailable)"


def test_bad_input_raises_what_the_model_raises(cached):
    with pytest.raises(ValueError, match="max_new_tokenz"):
        cached.generate(ids(40), max_new_tokenz=3)
    with pytest.raises(ValueError, match="salt"):
        cached.generate(ids(40), salt=7)
    with pytest.raises(ValueError, match="did you mean 'disk'"):
        CachedModel(cached.model, dsik="x")
    with pytest.raises(ValueError, match="must be a transformers model"):
        CachedModel("gpt2")
    assert cached.warm([]) == 0
    for tokens, cause in (
        ([5, -1], "-1 is out of range"),
        ([200], "0 to 199"),
        ([1.5], "token ids"),
        ("a", "token ids"),
    ):
        with pytest.raises(ValueError, match=cause):
            cached.warm(tokens)
    with pytest.raises(ValueError, match="slat"):
        cached.warm(ids(40), slat="A")


def with_a_hole(mask):
    mask[:, 30] = 0
    return mask


UNSERVED = {
    "inputs_embeds": lambda model: {"inputs_embeds": model.model.embed_tokens(ids(70, seed=1)).detach()},
    "position_ids": lambda _: {"position_ids": 2 * torch.arange(70)[None]},
    "attention_mask": lambda _: {"attention_mask": with_a_hole(torch.ones_like(ids(70)))},
    "output_hidden_states": lambda _: {"output_hidden_states": True},
    "cache_implementation": lambda _: {"cache_implementation": "static"},
    "use_cache": lambda _: {"use_cache": False},
    "assisted": lambda _: {"prompt_lookup_num_tokens": 3},
}


@pytest.mark.parametrize("name", UNSERVED)
def test_a_call_that_cannot_be_served_exactly_runs_uncached_with_a_reason(cached, name):
    cached.warm(ids(70))
    assert check(cached, ids(70), **UNSERVED[name](cached.model)) == 0
    assert name in cached.last.reason
    assert sum(cached.stats()["bypasses"].values()) == 1
    assert (check(cached, ids(70)), cached.last.reason) == (64, None)


def test_a_callers_own_cache_and_autocast_run_uncached(cached):
    cached.warm(ids(70))
    run(cached, ids(70), **{CACHE_ARGUMENT: transformers.DynamicCache()})
    assert CACHE_ARGUMENT in cached.last.reason
    with torch.autocast("cpu"):
        assert check(cached, ids(70)) == 0


UNSERVED_MODELS = {
    "encoder-decoder": lambda: transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.T5Config(vocab_size=200, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)
    ).eval(),
    "recurrent": lambda: tiny("mamba"),
    "hybrid": lambda: tiny("lfm2", layer_types=["conv", "full_attention"]),
    "looks ahead": lambda: tiny("gemma3_text", **MIXED, use_bidirectional_attention=True),
    "looks ahead, faintly": lambda: tiny(is_causal=False, initializer_range=0.02).bfloat16(),
    "dropout": lambda: tiny("gpt2").train(),
}


@pytest.mark.parametrize("build", UNSERVED_MODELS.values(), ids=UNSERVED_MODELS)
def test_a_model_that_cannot_be_resumed_runs_uncached_with_a_reason(wrap, build):
    cached = wrap(build())
    assert check(cached, ids(70)) == check(cached, ids(70)) == cached.warm(ids(70)) == 0
    assert cached.last.reason
    assert not cached.stats()["entries"]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
            "original_max_position_embeddings": 80,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_that_changes_with_length_is_served_only_below_its_threshold(wrap, rope):
    max_positions = 80 if rope["rope_type"] == "dynamic" else 320
    cached = wrap(tiny(max_position_embeddings=max_positions, rope_parameters={"rope_theta": 1e4, **rope}))
    assert [check(cached, ids(50)) for _ in range(2)] == [0, 48]
    untouched = copy.deepcopy(cached.model)  # a long request changes the model's own frequencies
    torch.testing.assert_close(run(cached, ids(120)).logits, run(untouched, ids(120)).logits)
    assert cached.last.reason.startswith("rope")
    check(cached, ids(50), max_new_tokens=60)
    check(cached, ids(50))
    assert check(cached, ids(50)) >= 48


def test_an_exact_call_gets_no_lossy_kv(wrap, tmp_path):
    model = tiny()
    with wrap(model, codec="int4", disk=tmp_path) as first:
        first.warm(ids(100))
    cached = wrap(model, codec="int4", disk=tmp_path)
    with pytest.raises(AssertionError, match="not close"):
        check(cached, ids(100))
    for reused in (0, 96):
        logits = run(cached, ids(100), exact=True).logits
        torch.testing.assert_close(logits, run(model, ids(100)).logits, atol=2e-4, rtol=0)
        assert cached.last.exact_tokens == reused


def test_a_hit_on_a_disk_that_is_slower_than_prefill_is_computed_and_says_so(wrap, tmp_path, monkeypatch):
    model = tiny()
    with wrap(model, disk=tmp_path) as first:
        first.warm(ids(40, seed=1))
        first.warm(ids(900, seed=2))
    read = DiskTier.read

    def read_slowly(*args):
        time.sleep(0.5)
        return read(*args)

    monkeypatch.setattr(DiskTier, "read", read_slowly)
    cached = wrap(model, disk=tmp_path)
    assert [check(cached, prompt) for prompt in (ids(900), ids(40, seed=1), ids(900, seed=2))] == [0, 32, 0]
    assert cached.last.reason.startswith("too_slow")
    assert cached.stats()["disk_too_slow"]


def test_each_call_is_explained_once_and_a_ttl_expires_what_it_stored():
    with CachedModel(tiny(), memory="16MiB", chunk_size=32) as cached:
        admin = kvloom.Admin(cached.client.address)
        for options in ({}, {}, {"salt": "b", "ttl": 1}, {"use_cache": False}):
            cached.generate(ids(65), max_new_tokens=1, **options)
        assert cached.stats()["traffic"]["bypasses"] == {"arguments": 1}
        reasons = [request["reason"] for request in admin.requests()["requests"]]
        assert reasons == ["arguments", "other_salt", None, "never_stored"]
        wait_until(lambda: admin.explain(ids(65)[0], salt="b")["reason"] == "expired")
        assert admin.explain(ids(65)[0])["reason"] is None
