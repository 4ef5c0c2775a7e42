"""Which head or small model drafts for which target."""

from dataclasses import dataclass

from draftline.backends.model import ModelInfo
from draftline.checkpoint.config import Config
from draftline.checkpoint.protocol import Checkpoint
from draftline.models.heads.mtp import has_mtp
from draftline.models.registry import text_config
from draftline.text.tokenizer import Tokenizer

UNIVERSAL_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MIN_TARGET_BYTES = 1e9  # read in a pass: about 7 times what the universal draft reads
_MAX_SIBLING_SHARE = 0.2  # of those bytes, at one for each of the sibling's parameters

_R1_USER = "<\uff5cUser\uff5c>"


@dataclass(frozen=True)
class _Family:
    draft: str
    parameters: float  # the draft's
    model_type: str
    landmark: tuple[int, str]  # a token that fine-tunes leave where it is
    shapes: set[tuple[int, int]]  # hidden size and layers of the members that gain


# The first match wins, so a distill comes before the family that it was made from.
_FAMILIES = (
    _Family(UNIVERSAL_DRAFT, 0.135e9, "llama", (260, "Ġthe"), {(960, 32), (2048, 24)}),
    _Family(
        "deepseek-ai/DeepSeek-R1-Distill-Llama-8B", 8e9, "llama", (128011, _R1_USER), {(8192, 80)}
    ),
    _Family(
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",
        1.5e9,
        "qwen2",
        (151644, _R1_USER),
        {(3584, 28), (5120, 48), (5120, 64)},
    ),
    _Family(
        "meta-llama/Llama-3.2-1B-Instruct",
        1.2e9,
        "llama",
        (279, "Ġthe"),
        {(3072, 28), (4096, 32), (8192, 80)},
    ),
    _Family(
        "Qwen/Qwen2.5-0.5B-Instruct",
        0.5e9,
        "qwen2",
        (279, "Ġthe"),
        {(1536, 28), (2048, 36), (3584, 28), (5120, 48), (5120, 64), (8192, 80)},
    ),
    _Family(
        "Qwen/Qwen3-0.6B",
        0.6e9,
        "qwen3",
        (279, "Ġthe"),
        {(2048, 28), (2560, 36), (4096, 36), (5120, 40), (5120, 64)},
    ),
    _Family(
        "Qwen/Qwen3-0.6B", 0.6e9, "qwen3_moe", (279, "Ġthe"), {(2048, 48), (4096, 94), (6144, 62)}
    ),
    _Family(
        "google/gemma-3-270m-it",
        0.27e9,
        "gemma3_text",
        (105, "<start_of_turn>"),
        {(1152, 26), (2560, 34), (3840, 48), (5376, 62)},
    ),
    _Family(
        "mistralai/Ministral-3-3B-Instruct-2512-BF16",
        3.4e9,
        "mistral",
        (3, "[INST]"),
        {(4096, 34), (5120, 40)},
    ),
    _Family("mistralai/Mistral-7B-Instruct-v0.3", 7.2e9, "mistral", (3, "[INST]"), {(12288, 88)}),
    _Family("microsoft/Phi-3.5-mini-instruct", 3.8e9, "phi3", (278, "▁the"), {(5120, 40)}),
)

_SAME_VOCABULARY = {
    "ministral3": "mistral",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}

_GEMMA4_SIZES = {1536: "E2B", 2560: "E4B", 3840: "12B", 2816: "26B-A4B", 5376: "31B"}
"""By hidden size."""


def shipped_head(target: Checkpoint) -> str | None:
    """The draft that its makers trained for it, if there is one."""
    config = text_config(target.config)
    if str(config.get("model_type")).startswith("gemma4"):
        size = _GEMMA4_SIZES.get(config.get("hidden_size"))
        return size and f"google/gemma-4-{size}-it-assistant"
    return "mtp" if has_mtp(target) else None


def draft_models_for(target: Checkpoint, info: ModelInfo) -> list[str]:
    """Best first. The second is for when the first cannot be loaded."""
    sibling = sibling_of(target.config, target.tokenizer)
    if info.pass_bytes < _MIN_TARGET_BYTES:
        return [sibling] if sibling else []
    size = next((family.parameters for family in _FAMILIES if family.draft == sibling), 0)
    if sibling in (None, UNIVERSAL_DRAFT) or size > _MAX_SIBLING_SHARE * info.pass_bytes:
        return [UNIVERSAL_DRAFT]
    return [str(sibling), UNIVERSAL_DRAFT]


def sibling_of(config: Config, tokenizer: Tokenizer) -> str | None:
    """Goes by shape and tokenizer and never by name, so that fine-tunes and local copies match."""
    if isinstance(text := config.get("text_config"), dict):  # of a model that takes images too
        config = config.updated(text)
    shape = (config.get("hidden_size"), config.get("num_hidden_layers"))
    model_type = _SAME_VOCABULARY.get(str(config.get("model_type")), config.get("model_type"))
    for family in _FAMILIES:
        token_id, token = family.landmark
        # GGUF calls Mistral Llama.
        types = (family.model_type, family.model_type.replace("mistral", "llama"))
        is_alike = model_type in types and shape in family.shapes
        if is_alike and tokenizer.token(token_id) == token:
            return family.draft
    return None


def share_vocabulary(target: Tokenizer, draft: Tokenizer) -> bool:
    """Ordinary tokens must have the same ids. Added tokens and embedding padding may differ."""
    target_tokens, draft_tokens = target.ordinary_tokens(), draft.ordinary_tokens()
    ids = (target_tokens.keys() | draft_tokens.keys()) - target.added_ids() - draft.added_ids()
    return all(target_tokens.get(token_id) == draft_tokens.get(token_id) for token_id in ids)
