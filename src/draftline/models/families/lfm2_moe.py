"""LFM2 with experts after its first few layers. Their scores are sigmoids."""

from dataclasses import replace
from functools import partial

from draftline.models.decoder import Decoder, Family
from draftline.models.families import lfm2
from draftline.models.spec import Mlp, Moe


def _feed_forward(decoder: Decoder, index: int) -> Mlp | Moe:
    config = decoder.config
    if index < config.count("num_dense_layers", lowest=0):
        return lfm2.mlp(decoder, index, config.count("intermediate_size"))
    experts = decoder.moe(index)
    bias = decoder.weight(index, "feed_forward.expert_bias", experts.count)
    return replace(
        experts,
        scoring="sigmoid",
        normalises=config.flag("norm_topk_prob", True),
        selection_bias=bias if config.flag("use_expert_bias", True) else None,
        scale=config.number("routed_scaling_factor", 1),
    )


FAMILY = Family(
    model_types=("lfm2_moe",),
    architectures=("Lfm2MoeForCausalLM",),
    defaults={
        **lfm2.FAMILY.defaults,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
    },
    build=partial(lfm2.build, feed_forward=_feed_forward),
)
