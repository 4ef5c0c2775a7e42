"""Gemma 4 with no encoder for images. Its text model is dense, with no per-layer embeddings."""

from dataclasses import replace

from draftline.models.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    model_types=("gemma4_unified", "gemma4_unified_text"),
    architectures=("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
    defaults={
        **gemma4.FAMILY.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
)
