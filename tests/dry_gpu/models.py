"""The model set-ups that are tested. To add one, add a line to CASES.

A case is a model's `config.json` with few layers, and flags of `vllm serve`. It says nothing about the KV cache. What
is not given is the default of transformers' configuration class, or of vLLM's if it has one.
"""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Case:
    family: str
    config: dict
    setup: str = "defaults"
    flags: dict = field(default_factory=dict)

    def with_flags(self, setup, **flags):
        return replace(self, setup=setup, flags=self.flags | flags)

    def with_config(self, **config):
        return replace(self, config=self.config | config)

    def with_mtp(self):
        return self.with_flags("MTP", speculative_config={"method": "mtp", "num_speculative_tokens": 2})

    def with_vision(self, architecture, model_type):
        """Return the case whose language model is this one."""
        text_config = {key: value for key, value in self.config.items() if key not in ("architectures", "model_type")}
        config = {"architectures": [architecture], "model_type": model_type}
        return replace(self, setup="with vision", config=config | {"text_config": text_config, "vision_config": {}})


def case(family, architecture, model_type, layers, **config):
    common = {"num_hidden_layers": layers, "max_position_embeddings": 131_072}
    return Case(family, {"architectures": [architecture], "model_type": model_type} | common | config)


LLAMA3 = case("Llama 3", "LlamaForCausalLM", "llama", 4, num_key_value_heads=8)
GEMMA3 = case("Gemma 3", "Gemma3ForCausalLM", "gemma3_text", 6, sliding_window=1024)
GEMMA4_E4B = case("Gemma 4", "Gemma4ForCausalLM", "gemma4_text", 12, num_key_value_heads=2, num_kv_shared_layers=6)
GEMMA4 = case("Gemma 4", "Gemma4ForCausalLM", "gemma4_text", 6).with_config(
    num_attention_heads=16,
    num_key_value_heads=8,
    num_global_key_value_heads=2,
    sliding_window=1024,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    use_bidirectional_attention="vision",
)
DEEPSEEK_V3 = case("DeepSeek V3", "DeepseekV3ForCausalLM", "deepseek_v3", 4)
DEEPSEEK_V32 = case("DeepSeek V3.2", "DeepseekV32ForCausalLM", "deepseek_v32", 4)
DEEPSEEK_V4 = case("DeepSeek V4", "DeepseekV4ForCausalLM", "deepseek_v4", 6).with_config(
    quantization_config={
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "scale_fmt": "ue8m0",
    }
)
QWEN3_NEXT = case("Qwen3-Next", "Qwen3NextForCausalLM", "qwen3_next", 8)
QWEN35 = case("Qwen3.5", "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", 8).with_config(
    mamba_ssm_dtype="float32", mtp_num_hidden_layers=1
)
NEMOTRON_H = case("Nemotron-H", "NemotronHForCausalLM", "nemotron_h", 10).with_config(
    layers_block_type=["linear_attention", "moe", "linear_attention", "full_attention", "moe"] * 2,
    num_key_value_heads=2,
    mamba_num_heads=64,
)
KIMI_LINEAR = case("Kimi Linear", "KimiLinearForCausalLM", "kimi_linear", 8).with_config(
    hidden_size=2304,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    mla_use_nope=True,
    linear_attn_config={
        "kda_layers": [1, 2, 3, 5, 6, 7],
        "full_attn_layers": [4, 8],
        "head_dim": 128,
        "num_heads": 32,
        "short_conv_kernel_size": 4,
    },
)
MINIMAX_M3 = case("MiniMax M3", "MiniMaxM3SparseForCausalLM", "minimax_m3_vl_text", 4).with_config(
    layer_types=["full_attention"] + ["minimax_m3_sparse"] * 3
)
MIMO_V2 = case("MiMo V2", "MiMoV2FlashForCausalLM", "mimo_v2_flash", 6).with_config(
    hybrid_layer_pattern=[0, 1, 1, 1, 1, 0],
    moe_layer_freq=[0, 1, 1, 1, 1, 1],
    layernorm_epsilon=1e-5,
    swa_num_attention_heads=64,
    swa_num_key_value_heads=8,
    swa_head_dim=192,
    swa_v_head_dim=128,
    sliding_window_size=128,
    sliding_window=128,
    add_swa_attention_sink_bias=True,
)

CASES = {
    "llama3": LLAMA3,
    "llama3-fp8": LLAMA3.with_flags("FP8 KV", kv_cache_dtype="fp8"),
    "llama3-nvfp4": LLAMA3.with_flags("NVFP4 KV", kv_cache_dtype="nvfp4"),
    "llama4": case("Llama 4", "Llama4ForCausalLM", "llama4_text", 4),
    "qwen3": case("Qwen3", "Qwen3ForCausalLM", "qwen3", 4, num_key_value_heads=8),
    "qwen3-moe": case("Qwen3 MoE", "Qwen3MoeForCausalLM", "qwen3_moe", 4, head_dim=128),
    "gpt-oss": case("gpt-oss", "GptOssForCausalLM", "gpt_oss", 4),
    "gemma3-text": GEMMA3,
    "gemma3": GEMMA3.with_vision("Gemma3ForConditionalGeneration", "gemma3"),
    "gemma4-e4b-text": replace(GEMMA4_E4B, setup="E4B, whose layers share KV"),
    "gemma4": GEMMA4.with_vision("Gemma4ForConditionalGeneration", "gemma4"),
    "deepseek-v3": DEEPSEEK_V3,
    "deepseek-v3-mtp": DEEPSEEK_V3.with_mtp(),
    "deepseek-v3.2": DEEPSEEK_V32,
    "deepseek-v3.2-fp8": DEEPSEEK_V32.with_flags("FP8 KV", kv_cache_dtype="fp8"),
    "deepseek-v4": DEEPSEEK_V4,
    "glm5": case("GLM-5", "GlmMoeDsaForCausalLM", "glm_moe_dsa", 4),
    "qwen3-next": QWEN3_NEXT,
    "qwen3-next-mtp": QWEN3_NEXT.with_config(num_nextn_predict_layers=1).with_mtp(),
    "qwen3.5": QWEN35,
    "qwen3.5-mtp": QWEN35.with_mtp(),
    "nemotron-h": NEMOTRON_H,
    "kimi-linear": KIMI_LINEAR,
    "minimax-m2": case("MiniMax M2", "MiniMaxM2ForCausalLM", "minimax_m2", 4, rotary_dim=64, scoring_func="sigmoid"),
    "minimax-m3": MINIMAX_M3.with_flags("blocks of 128", block_size=128),
    "mimo-v2": MIMO_V2,
}
