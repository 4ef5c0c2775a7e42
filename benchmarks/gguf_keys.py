"""Writes a model's config as the keys that llama.cpp reads."""

import gguf
import numpy as np

from draftline.models.spec import Attention, DeltaNet, Mlp, Moe, ShortConvolution, parts_of


def add_config(writer, config, spec):
    mixers = [layer.mixer.sublayer for layer in spec.layers]
    attention = [*parts_of(spec, Attention)][-1]
    widths = [next(parts_of(layer, Mlp)).down.weights[0].shape[-1] for layer in spec.layers]
    kv_heads = [getattr(mixer, "kv_heads", 0) for mixer in mixers]
    writer.add_block_count(len(spec.layers))
    writer.add_context_length(config.get("max_position_embeddings"))
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(widths if writer.arch == "gemma4" else widths[0])
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(
        kv_heads if writer.arch.startswith(("gemma4", "lfm")) else attention.kv_heads
    )
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_layer_norm_rms_eps(spec.final_norm.epsilon)
    rotating = [mixer for mixer in mixers[::-1] if getattr(mixer, "rope", None)]
    rope = min(rotating, key=lambda mixer: mixer.window).rope
    writer.add_rope_dimension_count(2 * len(rope.frequencies))
    parameters = config.get("rope_parameters") or {"rope_theta": config.get("rope_theta", 1e4)}
    parameters = parameters | config.get("rope_scaling", {})
    if writer.arch in ("gemma3", "gemma4", "phi3", "gpt-oss"):
        writer.add_sliding_window(mixers[0].window)
    if writer.arch == "lfm3":
        writer.add_sliding_window(config.get("sliding_window"))
        writer.add_sliding_window_pattern([bool(getattr(mixer, "window", 0)) for mixer in mixers])
    if writer.arch in ("gemma3", "gemma4", "lfm3"):
        writer.add_rope_freq_base_swa(parameters["sliding_attention"]["rope_theta"])
        parameters = parameters["full_attention"]
    if writer.arch == "gemma4":
        add_gemma4(writer, config, spec, mixers)
    if writer.arch.startswith("granite"):
        writer.add_embedding_scale(spec.input.scale)
        writer.add_attention_scale(attention.scale)
        writer.add_residual_scale(spec.layers[0].mixer.scale)
        writer.add_logit_scale(1 / spec.logit_scale)
    if writer.arch.startswith(("qwen35", "qwen3vl")):
        writer.add_rope_dimension_sections([*parameters["mrope_section"], 0])
    if attention.scale_growth:
        writer.add_attn_temperature_scale(attention.scale_growth)
    add_rope(writer, parameters, rope)
    add_recurrence(writer, mixers)
    if moe := next(parts_of(spec, Moe), None):
        add_experts(writer, config, moe)


def add_rope(writer, parameters, rope):
    writer.add_rope_freq_base(theta := parameters["rope_theta"])
    kind, pairs = parameters.get("rope_type"), len(rope.frequencies)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(parameters["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(parameters["original_max_position_embeddings"])
    if "mscale_all_dim" in parameters:
        writer.add_rope_scaling_yarn_log_mul(parameters["mscale_all_dim"])
    if kind in ("llama3", "proportional"):
        divisors = theta ** -(np.arange(pairs) / pairs) / np.maximum(rope.frequencies, 1e-30)
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(rope.scale)
        for length in ("short", "long"):
            factors = np.array(parameters[f"{length}_factor"], np.float32)
            writer.add_tensor(f"rope_factors_{length}.weight", factors)


def add_recurrence(writer, mixers):
    if isinstance(net := mixers[0], DeltaNet):
        writer.add_ssm_conv_kernel(net.convolution.shape[-1])
        writer.add_ssm_state_size(net.key_dim)
        writer.add_ssm_group_count(net.key_heads)
        writer.add_ssm_time_step_rank(net.value_heads)
        writer.add_ssm_inner_size(net.value_heads * net.value_dim)
        writer.add_full_attention_interval([*map(type, mixers)].index(Attention) + 1)
    if mixer := next(parts_of(tuple(mixers), ShortConvolution), None):
        writer.add_shortconv_l_cache(mixer.convolution.shape[-1])


def add_experts(writer, config, moe):
    writer.add_expert_count(moe.count)
    writer.add_expert_used_count(moe.top_k)
    writer.add_expert_feed_forward_length(moe.experts.down.weights[0].shape[-1])
    if writer.arch == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(config.get("shared_expert_intermediate_size"))
    if writer.arch == "lfm2moe":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_leading_dense_block_count(config.get("num_dense_layers"))


def add_gemma4(writer, config, spec, mixers):
    writer.add_sliding_window_pattern([bool(mixer.window) for mixer in mixers])
    writer.add_key_length_swa(mixers[0].head_dim)
    writer.add_value_length_swa(mixers[0].head_dim)
    writer.add_rope_dimension_count_swa(mixers[0].head_dim)
    writer.add_shared_kv_layers(config.get("num_kv_shared_layers", 0))
    writer.add_embedding_length_per_layer_input(config.get("hidden_size_per_layer_input"))
    writer.add_final_logit_softcapping(float(spec.logit_cap))
