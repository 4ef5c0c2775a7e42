"""Which tokens end an answer."""

from collections.abc import Iterable

from draftline.checkpoint.files import ModelFiles
from draftline.text.tokenizer import Tokenizer


class EosTokens:
    def __init__(self, files: ModelFiles, tokenizer: Tokenizer) -> None:
        name = "generation_config.json"
        eos = files.read_json(name).get("eos_token_id")
        if eos is None:
            name, eos = "config.json", files.config.get("eos_token_id")
        ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
        if not all(type(it) is int for it in ids):
            raise files.damaged(name, "eos_token_id must be a token id or a list of them")
        self._eos_ids = frozenset(ids)
        self._special_ids = tokenizer.special_ids()
        self._end_of_turn = tokenizer.named_tokens.get("eos_token", "")

    def ids(self, stops: Iterable[str], *, chat: bool) -> frozenset[int]:
        """Every EOS id. A special token has no text to match, so one that is a stop string counts
        too. So does the tokenizer's EOS in a chat: fine-tunes often name it nowhere else."""
        names = [*stops, self._end_of_turn] if chat else stops
        return self._eos_ids | {self._special_ids[it] for it in names if it in self._special_ids}
