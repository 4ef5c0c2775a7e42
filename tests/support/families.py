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
    "smollm3": SMOLLM3,
    "smollm3-window": SMOLLM3 | {"use_sliding_window": True, "sliding_window": 9},
}
