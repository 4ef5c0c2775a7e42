"""Tiny configs for each native family, as changes to `tiny.CONFIG`."""

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 500.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 4], "long_factor": [9.0] * 4}
GEMMA = {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 9, "num_hidden_layers": 3}
GEMMA |= {"sliding_window_pattern": 2, "query_pre_attn_scalar": 30}
GEMMA_ROPE = {"rope_theta": 500.0, "rope_local_base_freq": 30.0}
GEMMA_ROPE |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
SMOLLM3 = {"model_type": "smollm3", "pad_token_id": 0, "no_rope_layer_interval": 2}
PHI3 = {"model_type": "phi3", "pad_token_id": 0}
GRANITE = {"model_type": "granite", "embedding_multiplier": 3.0, "attention_multiplier": 0.1}
GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 0.8}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 36}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
MINISTRAL_ROPE = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16}
MINISTRAL_ROPE |= {
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
    "rope_theta": 500.0,
}
QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 32, "num_hidden_layers": 4}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "full_attention_interval": 3}
QWEN3_5 |= {"linear_key_head_dim": 10, "linear_value_head_dim": 20}
QWEN3_5 |= {
    "rope_parameters": {
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    }
}
LFM2 = {"model_type": "lfm2", "num_hidden_layers": 3, "block_multiple_of": 24}
LFM2 |= {"layer_types": ["conv", "full_attention", "conv"]}
LFM3 = {"model_type": "lfm3", "num_hidden_layers": 5, "head_dim": 16, "sliding_window": 9}
LFM3 |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
GEMMA4 = {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 24, "sliding_window": 9}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 4.0}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 258}
GEMMA4_WIDE_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MIXTURES_AND_HYBRIDS = {
    "mixtral": {"model_type": "mixtral", "sliding_window": 9, **LOCAL_EXPERTS},
    "granitemoe": GRANITE | {"model_type": "granitemoe", **LOCAL_EXPERTS},
    "qwen3-moe": {"model_type": "qwen3_moe", "head_dim": 24, "norm_topk_prob": True, **EXPERTS},
    "qwen3-moe-partly-dense": {"model_type": "qwen3_moe", "mlp_only_layers": [1], **EXPERTS},
    "gpt-oss": {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 9, **LOCAL_EXPERTS}
    | {"swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False, "rope_theta": 500.0}},
    "qwen3.5": QWEN3_5,
    "qwen3.5-moe": QWEN3_5
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 44},
    "lfm2": LFM2,
    "lfm2-biases": LFM2 | {"conv_bias": True, "conv_L_cache": 5, "norm_eps": 0.01},
    "lfm2-moe": LFM2
    | EXPERTS
    | {"model_type": "lfm2_moe", "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": LFM3,
    "gemma4": GEMMA4 | GEMMA4_WIDE_KEYS,
    "gemma4-small": GEMMA4
    | {"num_hidden_layers": 6, "layer_types": GEMMA4["layer_types"] * 3, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 12, "use_double_wide_mlp": True},
    "gemma4-moe": GEMMA4
    | GEMMA4_WIDE_KEYS
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 36},
    "gemma4-unified": GEMMA4 | GEMMA4_WIDE_KEYS | {"model_type": "gemma4_unified_text"},
}
CASES = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True, "num_key_value_heads": 6},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "llama3-rope": {"rope_parameters": LLAMA3},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 16},
    "mistral-window": {"model_type": "mistral", "sliding_window": 8},
    "qwen2": {"model_type": "qwen2", "sliding_window": 9},
    "qwen2-window": {"model_type": "qwen2", **SLIDING},
    "qwen2-yarn": {"model_type": "qwen2", "rope_parameters": YARN},
    "qwen3": {"model_type": "qwen3", "head_dim": 24},
    "qwen3-biases": {"model_type": "qwen3", "head_dim": 32, "attention_bias": True, **SLIDING},
    "gemma3": GEMMA,
    "gemma3-ropes": GEMMA | GEMMA_ROPE,
    "phi3": PHI3 | {"sliding_window": 9},
    "phi3-longrope": PHI3
    | {"partial_rotary_factor": 0.67, "original_max_position_embeddings": 256}
    | {"rope_parameters": LONGROPE},
    "granite": GRANITE,
    "granite-biases": GRANITE
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granite-defaults": {"model_type": "granite"},
    "lfm3-plain": LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False},
    "lfm3-biases": LFM3 | {"attention_bias": True, "conv_bias": True, "tie_word_embeddings": False},
    "smollm3": SMOLLM3,
    "smollm3-window": SMOLLM3 | {"use_sliding_window": True, "sliding_window": 9},
    "ministral3": {"model_type": "ministral3", "head_dim": 16, "rope_parameters": MINISTRAL_ROPE},
    **MIXTURES_AND_HYBRIDS,
}
