"""Builds the tokenizer, chat template and end tokens that a GGUF file's metadata describes."""

from dataclasses import dataclass
from functools import cached_property

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from draftline.checkpoint.config import Config
from draftline.errors import ModelError, one_line
from draftline.text.chat import ChatTemplate
from draftline.text.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 256  # characters; finding a piece's merges is quadratic in them

# llama.cpp ends an answer at these too, since many files name only one end token.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<eos>"}
_ENDS |= {"<|endoftext|>", "<|end_of_text|>", "<EOT>", "<end_of_utterance>", "<turn|>"}
_ENDS |= {"<|return|>", "<|call|>", "<|tool_response>"}
_ENDS |= {f"<\uff5cend{_SPACE}of{_SPACE}sentence\uff5c>"}
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


@dataclass(frozen=True)
class _Splitting:
    """How byte-level BPE cuts text into pieces: by each pattern in turn."""

    patterns: tuple[str, ...]
    whole_pieces: bool = False
    """A piece that is a token is not merged from its bytes."""
    adds_bos: bool = False
    composes: bool = False
    """Text is put in NFC first, as the model's own tokenizer does and llama.cpp does not."""


def _words(word: str, digits: str, after_signs: str = "", marks: str = "") -> tuple[str]:
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{after_signs}]*"
    return (rf"{word}|\p{{N}}{digits}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_ENDING}|{_LEAD}\p{{L}}+"
_MARKED_WORD = rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"

_NAMES_OF = {
    _Splitting((_GPT2,)): (
        "gpt-2 mpt olmo granite-docling phi-2 gigachat a.x-4.0 mellum jais trillion exaone4"
    ),
    _Splitting((r"\p{N}", _GPT2)): (
        "smollm starcoder refact minerva-7b mellum2 command-r codeshell exaone"
    ),
    _Splitting(_words(_WORD, "{1,3}"), whole_pieces=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0"
    ),
    _Splitting(_words(_WORD, "{1,3}")): "smaug-bpe dbrx chatglm-bpe",
    _Splitting(_words(_WORD, ""), composes=True): "qwen2 deepseek-r1-qwen",
    _Splitting(_words(_WORD, "")): "stablelm2 hunyuan solar-open megrez kormo",
    _Splitting(_words(_MARKED_WORD, "", marks=r"\p{M}"), composes=True): "qwen35",
    _Splitting(_words(_CASED_WORD, "", "/"), whole_pieces=True, adds_bos=True): "tekken pixtral",
    _Splitting(
        _words(f"{_CASED_WORD}{_ENDING}?", "{1,3}", "/")
    ): "gpt-4o llama4 kanana2 minimax-m2",
}
"""By the values of `tokenizer.ggml.pre`."""
_SPLITTINGS = {name: splitting for splitting, names in _NAMES_OF.items() for name in names.split()}


class Vocabulary:
    def __init__(self, metadata: Config, size: int | None = None) -> None:
        """Tokens past `size` have no embedding, and are left out."""
        self._metadata = metadata
        self._kind = metadata.get("tokenizer.ggml.model")
        self._is_sentencepiece = self._kind in ("llama", "gemma4")
        if not self._is_sentencepiece and self._kind != "gpt2":
            raise self._not_read("tokenizer.ggml.model")
        tokens = metadata.entries("tokenizer.ggml.tokens", None, str)
        types = metadata.entries(
            "tokenizer.ggml.token_type", len(tokens), int, [_NORMAL] * len(tokens)
        )
        self._count, self._tokens, self._types = len(tokens), tokens[:size], types[:size]

    @cached_property
    def end_ids(self) -> frozenset[int]:
        named = {self._id(name) for name in ("eos", "eot", "eom")} - {None}
        listed = self._metadata.entries("tokenizer.ggml.eos_token_ids", None, int, [])
        # In gpt-oss's format, <|end|> only parts its reasoning from its answer.
        ends = _ENDS - {"<|end|>"} if "<|return|>" in self._tokens else _ENDS
        return frozenset(
            token_id
            for token_id, token in enumerate(self._tokens)
            if token in ends
            or (token == "</s>" and self._types[token_id] == _CONTROL)  # to some it is only HTML
            or token_id in named
        ).union(listed)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            inner = self._sentencepiece() if self._is_sentencepiece else self._byte_level()
            inner.add_tokens(self._added_tokens)
            inner.post_processor = self._post_processor()
        except ModelError:
            raise
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(
                f"the vocabulary of {self._metadata.model} cannot be used ({one_line(error)}); "
                "use another file of the model"
            ) from error
        named = {f"{name}_token": self._token(key) for name, key in _NAMED.items()}
        return Tokenizer(inner, named)

    def chat_template(self, stand_in: str | None = None) -> ChatTemplate:
        sources = {
            name: stand_in or self._metadata.get(f"tokenizer.chat_template{suffix}")
            for name, suffix in (("default", ""), ("tool_use", ".tool_use"))
        }
        # llama.cpp puts BOS before any chat, so some files' templates leave it out.
        if bos := self._adds_bos and self._token("bos"):
            for name, source in sources.items():
                if isinstance(source, str) and "bos_token" not in source and bos not in source:
                    sources[name] = source and "{{ bos_token }}" + source
        return ChatTemplate(self._metadata.model, sources, self.tokenizer.named_tokens)

    def _id(self, name: str) -> int | None:
        default = {"unknown": 0, "bos": 1, "eos": 2}.get(name) if self._is_sentencepiece else None
        token_id = self._metadata.get(f"tokenizer.ggml.{name}_token_id", default)
        return token_id if type(token_id) is int and 0 <= token_id < len(self._tokens) else None

    def _token(self, name: str) -> str | None:
        token_id = self._id(name)
        return None if token_id is None else self._tokens[token_id]

    @cached_property
    def _splitting(self) -> _Splitting:
        if splitting := _SPLITTINGS.get(str(self._metadata.get("tokenizer.ggml.pre"))):
            return splitting
        raise self._not_read("tokenizer.ggml.pre")

    @property
    def _adds_bos(self) -> bool:
        if self._kind == "gemma4":  # early files say otherwise, and llama.cpp corrects them too
            return True
        usual = self._is_sentencepiece or self._splitting.adds_bos
        return self._metadata.flag("tokenizer.ggml.add_bos_token", usual)

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Less the tokens that only pad the embedding. In the original, Gemma's runs of spaces are
        matched in the text as it is, and only some converters spell them so."""
        ids, named = {}, set(map(self._id, _NAMED.values()))
        for token_id, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True)):
            if kind == _USER_DEFINED and not token.strip(_SPACE):
                token = " " * len(token)
            if token and (kind != _UNUSED or token_id in named):
                ids[token] = token_id
        return ids

    @property
    def _added_tokens(self) -> list[AddedToken]:
        # Phi-3's special tokens take the white space that follows them, and no key says so.
        is_phi3 = self._is_sentencepiece and self._metadata.get("general.architecture") == "phi3"
        added = []
        for token, token_id in self._ids.items():
            is_special = self._types[token_id] in (_UNKNOWN, _CONTROL) or token_id in self.end_ids
            if is_special or self._types[token_id] == _USER_DEFINED:
                strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
                added.append(AddedToken(token, special=is_special, normalized=False, rstrip=strips))
        return added

    def _byte_level(self) -> tokenizers.Tokenizer:
        splitting = self._splitting
        inner = tokenizers.Tokenizer(
            models.BPE(self._ids, self._listed_merges(), ignore_merges=splitting.whole_pieces)
        )
        if splitting.composes:
            inner.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(text), "isolated") for text in splitting.patterns]
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        inner.decoder = decoders.ByteLevel()
        return inner

    def _listed_merges(self) -> list[tuple[str, str]]:
        lines = self._metadata.entries("tokenizer.ggml.merges", None, str, [])
        merges = [(line[: (cut := line.find(" ", 1))], line[cut + 1 :]) for line in lines]
        return [pair for pair in merges if {*pair, "".join(pair)} <= self._ids.keys()]

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece merges whichever neighbours make the piece with the highest score."""
        ids, count = self._ids, self._count
        scores = self._metadata.entries("tokenizer.ggml.scores", count, int | float, [0] * count)
        pieces = [
            token
            for token, token_id in ids.items()
            if self._types[token_id] == _NORMAL and len(token) <= _LONGEST_PIECE
        ]
        pieces.sort(key=lambda piece: -scores[ids[piece]])
        return [
            (piece[:cut], piece[cut:])
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in ids and piece[cut:] in ids
        ]

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        merges = self._listed_merges() if self._kind == "gemma4" else self._scored_merges()
        inner = tokenizers.Tokenizer(
            models.BPE(self._ids, merges, unk_token=self._token("unknown"), byte_fallback=True)
        )
        prefixes = self._metadata.flag("tokenizer.ggml.add_space_prefix", self._kind == "llama")
        inner.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE)] * prefixes + [normalizers.Replace(" ", _SPACE)]
        )
        inner.decoder = decoders.Sequence(
            [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
            + [decoders.Strip(" ", left=1)] * prefixes
        )
        return inner

    def _post_processor(self) -> processors.TemplateProcessing:
        adds = {"bos": self._adds_bos, "eos": self._metadata.flag("tokenizer.ggml.add_eos_token")}
        ends = {
            name: {"id": name, "ids": [self._id(name)], "tokens": [self._token(name)]}
            for name in adds
            if adds[name] and self._id(name) is not None
        }
        parts = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ends]
        return processors.TemplateProcessing(single=parts, special_tokens=list(ends.values()))

    def _not_read(self, key: str) -> ModelError:
        return ModelError(
            f"{key} of {self._metadata.model} is {self._metadata.get(key, 'missing')!r:.60}, so "
            "it is not known how its text is split; use the original safetensors checkpoint"
        )
