"""Small transformers models with random weights, and the check that a cached call equals an uncached one."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 200
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "initializer_range": 0.15,  # weights this large make every token of the prompt count in the logits
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20, "head_dim": 8}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
# By model type, what its configuration needs besides `SIZES`.
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": {},
    "gpt_neox": {},
    "gpt_bigcode": {"num_key_value_heads": ...},
    "falcon": {},
    "phi3": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mixtral": {"num_local_experts": 4},
    "mistral": {"sliding_window": 20},
    "gemma2": MIXED,
    "gemma3_text": MIXED,
    "gpt_oss": MIXED | {"num_local_experts": 4},
    "deepseek_v3": MLA | {"num_key_value_heads": 4},
}


def tiny(kind="llama", seed=0, **config):
    """Return a model of this type. `config` replaces values of `SIZES`, and `...` leaves one out."""
    torch.manual_seed(seed)
    sizes = {name: value for name, value in (SIZES | config).items() if value is not ...}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).eval()


def ids(length, seed=0):
    """Return one row of token ids, with no special ones. The rows of one seed are prefixes of each other."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY - 10, (1, 2000), generator=generator)[:, :length]


def left_padded(*rows):
    """Return the arguments of `generate` for a batch of these rows."""
    padded = torch.nn.utils.rnn.pad_sequence([row[0] for row in rows], batch_first=True, padding_side="left")
    return {"input_ids": padded, "attention_mask": (padded != 0).long()}


def run(model, *args, **kwargs):
    """Generate a few tokens with a fixed seed, and return them with their logits."""
    torch.manual_seed(1)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True} | kwargs
    return model.generate(*args, **options)


def check(cached, *args, **kwargs):
    """Assert that a `CachedModel` gives the plain model's tokens and logits, and return the tokens that it reused."""
    plain_kwargs = {name: value for name, value in kwargs.items() if name not in ("salt", "tags")}
    actual = run(cached, *args, **kwargs)
    expected = run(cached.model, *args, **plain_kwargs)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=2e-4)
    assert torch.equal(actual.sequences, expected.sequences)
    stats = cached.stats()
    assert not stats["faults"], cached.last
    assert "error" not in stats["bypasses"], cached.last
    return cached.last.exact_tokens
