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
    unsupported: dict = field(default_factory=dict)  # by GPU: why vLLM itself does not run it there

    def with_flags(self, setup, **flags):
        return replace(self, setup=setup, flags=self.flags | flags)

    def with_config(self, **config):
        return replace(self, config=self.config | config)

    def with_mtp(self):
        return self.with_flags("MTP", speculative_config={"method": "mtp", "num_speculative_tokens": 2})

    def with_drafter(self, method, drafter, num_speculative_tokens):
        speculation = {"method": method, "model": drafter.config, "num_speculative_tokens": num_speculative_tokens}
        return self.with_flags(drafter.family, speculative_config=speculation)

    def with_vision(self, architecture, model_type):
        """Return the case whose language model is this one."""
        text_config = {key: value for key, value in self.config.items() if key not in ("architectures", "model_type")}
        config = {"architectures": [architecture], "model_type": model_type}
        return replace(self, setup="with vision", config=config | {"text_config": text_config, "vision_config": {}})


def case(family, architecture, model_type, layers, **config):
    common = {"num_hidden_layers": layers, "max_position_embeddings": 131_072}
    return Case(family, {"architectures": [architecture], "model_type": model_type} | common | config)


LLAMA3 = case("Llama 3", "LlamaForCausalLM", "llama", 4, num_key_value_heads=8)
QWEN3 = case("Qwen3", "Qwen3ForCausalLM", "qwen3", 4, num_key_value_heads=8)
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
DEEPSEEK_V41 = case("DeepSeek V4.1", "DeepseekV41ForCausalLM", "deepseek_v41", 6).with_config(
    vocab_size=129_280,
    hidden_size=5120,
    hidden_act="silu",
    rms_norm_eps=1e-20,
    num_attention_heads=64,
    num_key_value_heads=1,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=1280,
    o_lora_rank=1024,
    o_groups=8,
    rope_theta=10_000,
    compress_rope_theta=160_000,
    sliding_window=128,
    compress_ratios=[0, 2, 2, 1, 1, 1],
    kv_source_layer_ids=[1, 3],
    index_source_layer_ids=[1, 3, 5],
    index_head_dim=128,
    index_n_heads=32,
    index_topk=512,
    hc_eps=1e-6,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    moe_intermediate_size=2304,
    n_routed_experts=384,
    n_shared_experts=1,
    num_experts_per_tok=6,
    norm_topk_prob=True,
    swiglu_limit=10.0,
    quantization_config=DEEPSEEK_V4.config["quantization_config"]
    | {"weight_block_size": [32, 32], "expert_dtype": "fp4"},
)
GLM5_NEXT = case("GLM-5-Next", "Glm5NextForCausalLM", "glm5_next_text", 8).with_config(
    linear_num_heads=16,  # with all 64 on one B200, a block is longer than the tests' prompts
    index_kpool=4,
    indexer_rope_interleave=True,
    mhc=True,
    mla_use_nope=True,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
)
QWEN4_EXP = case("Qwen4-Exp", "Qwen4ExpForCausalLM", "qwen4_exp_text", 8).with_config(
    ple_layer_ids=[2],
    ngram_vocab_size_base=1000,
    eos_token_id=2,
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    indexer_budget=2048,
    indexer_compress_ratio=4,
    partial_rotary_factor=0.25,
    output_gate_type="sigmoid",
)
KIMI_K31 = KIMI_LINEAR.with_config(
    q_lora_rank=1536,
    dsa_config={
        "dsa_layers": [4, 8],
        "index_head_dim": 128,
        "index_num_heads": 32,
        "index_k_norm_type": "layernorm",
        "indexer_use_fp8": True,
    },
).with_vision("KimiK31ForConditionalGeneration", "kimi_k31")
STEP5 = case("Step 5", "Step5ForCausalLM", "step5", 4).with_config(
    max_seq_len=131_072,
    num_attention_heads=64,
    num_attention_groups=4,
    head_dim=192,
    layer_types=["sliding_attention"] * 3 + ["full_attention"],
    sliding_window=512,
    sparse_config={"enabled": True},
    use_head_wise_attn_gate=True,
    use_moe_router_bias=True,
    moe_router_activation="sigmoid",
    moe_router_scaling_factor=3.0,
    need_fp32_gate=True,
)
HY_V4_FLASH = case("HY V4 Flash", "HYV4FlashForCausalLM", "hy_v4_flash", 4).with_config(
    layer_types=["sliding_attention", "indexed_attention"] * 2
)
INKLING = case("Inkling", "InklingForCausalLM", "inkling_text", 6).with_config(
    local_layer_ids=[0, 1, 2, 3, 4],
    use_embed_norm=True,
    q_bias=False,
    o_bias=False,
    gate_activation="sigmoid",
    norm_after_topk=True,
    use_gate_bias=True,
    use_global_scale=True,
    final_logit_softcapping=None,
)
# The configuration classes of these two are remote code, so the nearest of transformers' stands in.
RING = case("Ring 2.5", "BailingMoeV2_5ForCausalLM", "bailing_hybrid", 6).with_config(
    head_dim=128, group_norm_size=8, use_bias=False, use_qkv_bias=False, linear_silu=False
)
OPENPANGU = case("openPangu Pro MoE V2", "PanguProMoEV2ForCausalLM", "llama", 4).with_config(
    num_key_value_heads=4,
    qk_nope_dim=128,
    qk_rope_dim=64,
    v_channels=128,
    param_sink_number=128,
    param_sink_with_value=True,
    first_k_dense_replace=1,
    moe_intermediate_size=1024,
    n_routed_experts=8,
    n_shared_experts=1,
    num_experts_per_tok=2,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
)
MAMBA2 = case("Mamba2", "Mamba2ForCausalLM", "mamba2", 4)
TURBOQUANT = replace(
    LLAMA3.with_config(num_hidden_layers=6),  # vLLM does not quantise the first two layers and the last two
    unsupported={"b200": "vLLM has no KV cache layout for both FlashInfer and TurboQuant"},
)
EAGLE3 = case("EAGLE3", "LlamaForCausalLMEagle3", "llama", 1, num_key_value_heads=8, draft_vocab_size=32_000)
DFLASH = case("DFlash", "DFlashDraftModel", "qwen3", 2).with_config(
    num_key_value_heads=8,
    dflash_config={"mask_token_id": 1, "target_layer_ids": [0, 2], "use_swa": True, "swa_window_size": 1024},
)

CASES = {
    "llama3": LLAMA3,
    "llama3-fp8": LLAMA3.with_flags("FP8 KV", kv_cache_dtype="fp8"),
    "llama3-nvfp4": LLAMA3.with_flags("NVFP4 KV", kv_cache_dtype="nvfp4"),
    "llama3-per-token": LLAMA3.with_flags("FP8 KV, scaled per token and head", kv_cache_dtype="fp8_per_token_head"),
    "llama3-turboquant": TURBOQUANT.with_flags("TurboQuant KV", kv_cache_dtype="turboquant_k8v4"),
    "llama3-eagle3": LLAMA3.with_drafter("eagle3", EAGLE3, 3),
    "llama4": case("Llama 4", "Llama4ForCausalLM", "llama4_text", 4),
    "qwen3": QWEN3,
    "qwen3-dflash": QWEN3.with_drafter("dflash", DFLASH, 7),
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
    "deepseek-v4.1": DEEPSEEK_V41,
    "glm5-next": GLM5_NEXT,
    "qwen4-exp": QWEN4_EXP,
    "kimi-k3.1": replace(KIMI_K31, family="Kimi K3.1"),
    "step5": STEP5,
    "hy-v4-flash": HY_V4_FLASH,
    "inkling": INKLING,
    "inkling-mtp": INKLING.with_config(mtp_config={"num_nextn_predict_layers": 3}).with_flags(
        "MTP with three modules", speculative_config={"method": "mtp", "num_speculative_tokens": 3}
    ),
    "ring-2.5": RING,
    "openpangu": OPENPANGU,
    "mamba2": MAMBA2.with_flags("prefix caching on", enable_prefix_caching=True),
}
