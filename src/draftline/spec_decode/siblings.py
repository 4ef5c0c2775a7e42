"""Which small model drafts for which target."""

from dataclasses import dataclass

from draftline.checkpoint.config import Config
from draftline.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Family:
    draft: str
    model_type: str
    landmark: tuple[int, str]  # an ordinary token, which fine-tunes leave where it is
    shapes: frozenset[tuple[int, int]]  # hidden size and layers of the members that gain


_FAMILIES = (
    _Family(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "llama",
        (260, "Ġthe"),
        frozenset({(960, 32), (2048, 24)}),
    ),
    _Family(
        "meta-llama/Llama-3.2-1B-Instruct",
        "llama",
        (279, "Ġthe"),
        frozenset({(3072, 28), (4096, 32), (8192, 80)}),
    ),
    _Family(
        "Qwen/Qwen2.5-0.5B-Instruct",
        "qwen2",
        (279, "Ġthe"),
        frozenset({(1536, 28), (2048, 36), (3584, 28), (5120, 48), (5120, 64), (8192, 80)}),
    ),
    _Family(
        "Qwen/Qwen3-0.6B",
        "qwen3",
        (279, "Ġthe"),
        frozenset({(2048, 28), (2560, 36), (4096, 36), (5120, 40), (5120, 64)}),
    ),
)


def sibling_of(config: Config, tokenizer: Tokenizer) -> str | None:
    """Goes by shape and tokenizer and never by name, so that fine-tunes and local copies match."""
    shape = (config.get("hidden_size"), config.get("num_hidden_layers"))
    for family in _FAMILIES:
        token_id, token = family.landmark
        traits = (config.get("model_type"), tokenizer.token(token_id))
        if shape in family.shapes and traits == (family.model_type, token):
            return family.draft
    return None


def share_vocabulary(target: Tokenizer, draft: Tokenizer) -> bool:
    """Ordinary tokens must have the same ids. Added tokens and embedding padding may differ."""
    target_tokens, draft_tokens = target.ordinary_tokens(), draft.ordinary_tokens()
    ids = (target_tokens.keys() | draft_tokens.keys()) - target.added_ids() - draft.added_ids()
    return all(target_tokens.get(token_id) == draft_tokens.get(token_id) for token_id in ids)
