"""Granite with experts in place of each MLP."""

from dataclasses import replace
from functools import partial

from draftline.models.families import granite

FAMILY = replace(
    granite.FAMILY,
    model_types=("granitemoe",),
    architectures=("GraniteMoeForCausalLM",),
    defaults={**granite.FAMILY.defaults, "num_experts": 8, "num_experts_per_tok": 2},
    build=partial(granite.build, has_experts=True),
)
