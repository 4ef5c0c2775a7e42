"""Multi-token prediction (DeepSeek-AI 2024): a head that is stored in its target's checkpoint.

It has the form of EAGLE-1, with a norm on each of its two inputs and on its output. Its layer is
one of the target's family, and is used again at each depth.
"""

import re
from dataclasses import replace

from draftline.checkpoint.config import Config
from draftline.checkpoint.experts import stack_experts
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import ModelError
from draftline.models.heads.eagle import Eagle
from draftline.models.heads.spec import HeadSpec, linear, norm_like, read_decoder
from draftline.models.heads.target import FINAL, TargetShape, check_fit
from draftline.models.registry import text_config
from draftline.models.spec import ProjectedInput, Weight

_QWEN_LAYERS = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_next": "qwen3_5_moe_text",
}
"""For each target's model type, the native family that its head's layer belongs to."""


class TransformersMtp:
    """One for a family that has no spec here, such as GLM-4.5 or DeepSeek-V3. transformers builds
    its layer, so it runs on PyTorch alone."""


def has_mtp(target: Checkpoint) -> bool:
    """Many fine-tunes and conversions leave it out, whatever their config says."""
    config = text_config(target.config)
    if _family_of(target.config):
        name = "mtp.fc.weight"
    elif config.get("num_nextn_predict_layers") or config.get("num_mtp_layers"):
        name = f"model.layers.{config.get('num_hidden_layers')}.eh_proj.weight"
    else:
        return False
    try:
        return name in target.tensors()
    except ModelError:  # a model that is already loaded, or pickled
        return False


def read_mtp(target: Checkpoint) -> Eagle | TransformersMtp:
    if not has_mtp(target):
        raise ModelError(
            f"the files of {target.name} hold no MTP head that can be read; use another draft, or "
            "the Hub id, folder or GGUF file of a checkpoint that has kept its head"
        )
    if not _family_of(target.config):
        return TransformersMtp()
    return _bound(target)


def read_lone_mtp(checkpoint: Checkpoint, target: TargetShape) -> Eagle | None:
    """A head that was published apart from its model, as llama.cpp's `mtp-` files are."""
    if not (_family_of(checkpoint.config) and has_mtp(checkpoint)):
        return None
    if any(name.startswith("model.layers.") for name in checkpoint.tensors().left):
        return None
    head = _bound(checkpoint)
    check_fit(checkpoint.name, target, head.spec.target_size, head.spec.vocab_size)
    return head


def _bound(checkpoint: Checkpoint) -> Eagle:
    tensors, is_own = checkpoint.tensors(), re.compile(r"mtp\.(?!layers\.[1-9])").match
    tensors.left = stack_experts(
        {name: tensors.left[name] for name in filter(is_own, tensors.left)}
    )
    return Eagle.bind(mtp_spec(checkpoint.config), tensors)


def _family_of(config: Config) -> str | None:
    return _QWEN_LAYERS.get(str(text_config(config).get("model_type")).removesuffix("_text"))


def mtp_spec(target: Config) -> HeadSpec:
    decoder = read_decoder(
        text_config(target).updated({"model_type": _family_of(target), "architectures": None}),
        "mtp.",
        num_hidden_layers=1,
        layer_types=["full_attention"],
    )
    hidden, norm = decoder.hidden_size, decoder.final_norm
    stage = ProjectedInput(
        embedding=decoder.input.embedding,
        projection=linear("mtp.fc", hidden, 2 * hidden),
        embedding_norm=norm_like(norm, "mtp.pre_fc_norm_embedding", hidden),
        hidden_norm=norm_like(norm, "mtp.pre_fc_norm_hidden", hidden),
    )
    output = Weight("mtp.lm_head.weight", decoder.output.shape)
    return HeadSpec(
        decoder=replace(decoder, input=stage, output=output),
        target_layers=(FINAL,),
        target_size=hidden,
        normed_state=True,
    )
