"""Tiny random heads in each published layout, and their arithmetic done plainly in NumPy."""

import numpy as np
import torch
from safetensors.numpy import save_file

from support.tiny import CONFIG, VOCAB, write_json

H, INNER, HEADS, KV_HEADS, DIM, REDUCED = CONFIG["hidden_size"], 90, 4, 2, 18, 100
TARGET_LAYERS = 8
LAYER = CONFIG | {
    "num_hidden_layers": 1,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
}
KEPT = np.sort(np.random.default_rng(1).permutation(VOCAB)[:REDUCED])


def _random(shapes):
    random = np.random.default_rng(len(shapes))

    def one(name, shape):
        values = random.normal(size=shape)
        if len(shape) == 2:
            return values * 1.5 / shape[1] ** 0.5
        return values / 3 if name.endswith("bias") else 1 + values / 4

    return {name: one(name, shape).astype(np.float32) for name, shape in shapes.items()}


def _write(folder, config, tensors, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    if name.endswith(".safetensors"):
        save_file(tensors, folder / name)
    else:
        torch.save(
            {key: torch.from_numpy(tensor) for key, tensor in tensors.items()}, folder / name
        )


def _layer_shapes(prefix, width, bias=False):
    shapes = {"post_attention_layernorm.weight": (H,), "self_attn.o_proj.weight": (H, HEADS * DIM)}
    for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
        shapes[f"self_attn.{name}_proj.weight"] = (heads * DIM, width)
        shapes |= {f"self_attn.{name}_proj.bias": (heads * DIM,)} if bias else {}
    shapes |= {f"mlp.{name}_proj.weight": (INNER, H) for name in ("gate", "up")}
    shapes["mlp.down_proj.weight"] = (H, INNER)
    return {prefix + name: shape for name, shape in shapes.items()}


def norm(x, weight):
    return x if weight is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def silu(x):
    return x / (1 + np.exp(-x))


def spread(logits, ids):
    full = np.full(VOCAB, -1e9)
    full[ids] = logits
    return full


def _decoder_layer(w, prefix, inputs, residual, theta):
    def linear(name, x):
        return x @ w[f"{prefix}{name}_proj.weight"].T + w.get(f"{prefix}{name}_proj.bias", 0)

    def turn(x):
        angles = np.arange(len(x))[:, None, None] * theta ** (-np.arange(0, DIM, 2) / DIM)
        turned = (x[..., : DIM // 2] + 1j * x[..., DIM // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    q, k, v = (linear(f"self_attn.{part}", inputs).reshape(len(inputs), -1, DIM) for part in "qkv")
    q = turn(norm(q, w.get(f"{prefix}self_attn.q_norm.weight")))
    k = turn(norm(k, w.get(f"{prefix}self_attn.k_norm.weight")))
    k, v = (np.repeat(states, HEADS // KV_HEADS, axis=1) for states in (k, v))
    weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k) / DIM**0.5))
    attended = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
    x = residual + linear("self_attn.o", attended.reshape(len(inputs), -1))
    inputs = norm(x, w[f"{prefix}post_attention_layernorm.weight"])
    return x + linear("mlp.down", silu(linear("mlp.gate", inputs)) * linear("mlp.up", inputs))


# Each writer returns logits(the target's weights, its states by layer, tokens, path).


def eagle1(folder, file="model.safetensors", **config):
    shapes = {"embed_tokens.weight": (VOCAB, H), "fc.weight": (H, 2 * H)}
    shapes |= {"fc.bias": (H,)} if config.get("bias", True) else {}
    w = _random(shapes | _layer_shapes("layers.0.", H, config.get("qkv_bias")))
    w["fc.weight"] /= 4  # it has no norm to keep its steps from growing
    _write(folder, LAYER | config, w, file)

    def logits(target, states, tokens, path):
        features, tokens = states[-1], [*tokens[1:], *path]
        for _ in range(len(path) + 1):
            joined = np.hstack([w["embed_tokens.weight"][tokens[: len(features)]], features])
            x = joined @ w["fc.weight"].T + w.get("fc.bias", 0)
            out = _decoder_layer(w, "layers.0.", x, x, config.get("rope_theta", 1e4))[-1]
            features = np.vstack([features, out])
        return target["lm_head.weight"] @ out

    return logits


def eagle3(folder, speculators=None, embedding=False, file="model.safetensors"):
    """`speculators` holds that layout's flags, and None gives the official one."""
    flags, prefix = speculators or {}, "midlayer." if speculators is None else "layers.0."
    layers = flags.get("eagle_aux_hidden_state_layer_ids", (2, TARGET_LAYERS // 2, 5))
    layer = LAYER | {"rope_theta": 500.0} | flags.get("transformer_layer_config", {})
    shapes = {"fc.weight": (H, len(layers) * H), "lm_head.weight": (REDUCED, H)}
    norms = ["norm", f"{prefix}hidden_norm", f"{prefix}input_layernorm"]
    norms += [f"fc_norm.{index}" for index in range(len(layers)) if flags.get("fc_norm")]
    shapes |= {f"{norm_name}.weight": (H,) for norm_name in norms} | _layer_shapes(prefix, 2 * H)
    shapes |= {"input_norm.weight": (len(layers) * H,)} if flags.get("norm_before_fc") else {}
    shapes |= {"embed_tokens.weight": (VOCAB, H)} if embedding else {}
    if layer["model_type"] == "qwen3":
        shapes |= {f"{prefix}self_attn.{part}_norm.weight": (DIM,) for part in "qk"}
    w = _random(shapes)
    w |= {"d2t": KEPT - np.arange(REDUCED), "t2d": np.isin(np.arange(VOCAB), KEPT)}
    config = layer | {"architectures": ["LlamaForCausalLM"]}
    if speculators is not None:
        config = flags | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    _write(folder, config | {"draft_vocab_size": REDUCED}, w, file)

    def logits(target, states, tokens, path):
        parts = [
            norm(states[layer], w.get(f"fc_norm.{at}.weight")) for at, layer in enumerate(layers)
        ]
        h = norm(np.hstack(parts), w.get("input_norm.weight")) @ w["fc.weight"].T
        table = w.get("embed_tokens.weight", target["model.embed_tokens.weight"])
        for _ in range(len(path) + 1):
            embedded = table[[*tokens[1:], *path][: len(h)]]
            normed = norm(h, w[f"{prefix}hidden_norm.weight"])
            inputs = np.hstack([norm(embedded, w[f"{prefix}input_layernorm.weight"]), normed])
            residual = normed if flags.get("norm_before_residual") else h
            out = _decoder_layer(w, prefix, inputs, residual, 500.0)[-1]
            final = norm(out, w["norm.weight"])
            h = np.vstack([h, final if flags.get("norm_output") else out])
        return spread(w["lm_head.weight"] @ final, KEPT)

    return logits


def exit_adapter(folder, layer=2):
    """Its `states` must be the target's for every token, and for the path too."""
    shapes = {"fc.weight": (H, H), "lm_head.weight": (REDUCED, H)} | _layer_shapes(
        "layers.0.", 2 * H
    )
    norms = "norm", "layers.0.hidden_norm", "layers.0.input_layernorm"
    w = _random(shapes | {f"{name}.weight": (H,) for name in norms})
    config = {
        "model_type": "draftline_exit",
        "exit_layer": layer,
        "transformer_layer_config": LAYER,
    }
    _write(folder, config | {"draft_vocab_size": REDUCED}, w | {"d2t": KEPT - np.arange(REDUCED)})

    def logits(target, states, tokens, path):
        h, embedded = (
            states[layer] @ w["fc.weight"].T,
            target["model.embed_tokens.weight"][[*tokens, *path]],
        )
        inputs = [
            norm(embedded, w["layers.0.input_layernorm.weight"]),
            norm(h, w["layers.0.hidden_norm.weight"]),
        ]
        out = _decoder_layer(w, "layers.0.", np.hstack(inputs), h, 1e4)[-1]
        return spread(w["lm_head.weight"] @ norm(out, w["norm.weight"]), KEPT)

    return logits


def medusa(folder, file="medusa_lm_head.safetensors", prefix="", outputs=True):
    shapes = {f"{i}.2.weight": (VOCAB, H) for i in range(4) if outputs}
    for block in (f"{i}.{j}.linear" for i in range(4) for j in range(2)):
        shapes |= {f"{block}.weight": (H, H), f"{block}.bias": (H,)}
    w = _random(shapes)
    config = {"medusa_num_heads": 2, "medusa_num_layers": 2, "base_model_name_or_path": "tiny"}
    _write(folder, config, {prefix + name: tensor for name, tensor in w.items()}, file)

    def logits(target, states, tokens, path):
        x, i = states[-1][-1], len(path)
        for j in range(2):
            x = x + silu(w[f"{i}.{j}.linear.weight"] @ x + w[f"{i}.{j}.linear.bias"])
        return w.get(f"{i}.2.weight", target["lm_head.weight"]) @ x

    return logits


def vllm_medusa(folder, **flags):
    size = flags.get("truncated_vocab_size", VOCAB)
    outputs = range(1 if flags.get("original_lm_head") else 4)
    shapes = {f"lm_heads.{i}.weight": (size, H) for i in outputs}
    for i in range(4):
        shapes[f"blocks.{i}.layers.0.weight"] = (H, H)
        shapes |= {f"blocks.{i}.layers.0.bias": (H,)} if flags.get("medusa_fc_bias") else {}
    w = _random(shapes) | ({"token_map": KEPT} if size == REDUCED else {})
    config = {"model_type": "medusa", "hidden_size": H, "vocab_size": VOCAB}
    _write(folder, config | {"num_heads": 4, "num_hidden_layers": 1} | flags, w)

    def logits(target, states, tokens, path):
        x, block = states[-1][-1], f"blocks.{len(path)}.layers.0"
        x = x + silu(w[f"{block}.weight"] @ x + w.get(f"{block}.bias", 0))
        output = w.get(f"lm_heads.{len(path)}.weight", w["lm_heads.0.weight"])
        return spread(output @ x, w.get("token_map", np.arange(VOCAB)))

    return logits
