"""Mistral: Llama with no biases, and a sliding window on every layer. Mistral 3 takes images too,
and holds a language model that is of this family unless its config names another."""

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import ModelSpec


def build(decoder: Decoder) -> ModelSpec:
    windows, rope = decoder.windows([True] * decoder.depth), decoder.rope()
    return decoder.model(
        decoder.layer(index, decoder.attention(index, rope, window), decoder.mlp(index))
        for index, window in enumerate(windows)
    )


FAMILY = Family(
    model_types=("mistral", "mistral3"),
    architectures=("MistralForCausalLM", "Mistral3ForConditionalGeneration"),
    defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    build=build,
    tied_with_images=True,
)
