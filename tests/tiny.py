"""Small transformers models with random weights, and the check that a cached call equals an uncached one."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 200
# Weights this large make every token of the prompt count in the logits.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.15}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20, "head_dim": 8}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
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
    torch.manual_seed(seed)
    sizes = {name: value for name, value in (SIZES | config).items() if value is not ...}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).eval()


def ids(length, seed=0):
    """One row. Those of one seed are prefixes of each other."""
    return torch.randint(3, VOCABULARY - 10, (1, 2000), generator=torch.Generator().manual_seed(seed))[:, :length]


def left_padded(*rows):
    padded = torch.nn.utils.rnn.pad_sequence([row[0] for row in rows], batch_first=True, padding_side="left")
    return {"input_ids": padded, "attention_mask": (padded != 0).long()}


def run(model, *args, **kwargs):
    torch.manual_seed(1)
    return model.generate(
        *args, **{"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True} | kwargs
    )


def check(cached, *args, **kwargs):
    """The tokens reused. It checks that tokens and logits are those of the plain model."""
    got = run(cached, *args, **kwargs)
    wanted = run(cached.model, *args, **{name: value for name, value in kwargs.items() if name not in ("salt", "tags")})
    torch.testing.assert_close(got.logits, wanted.logits, atol=2e-4, rtol=2e-4)
    assert torch.equal(got.sequences, wanted.sequences)
    assert not cached.stats()["faults"] and "error" not in cached.stats()["bypasses"], cached.last
    return cached.last.exact_tokens
