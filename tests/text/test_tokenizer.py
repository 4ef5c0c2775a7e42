"""Text is split as tokenizer.json says, whatever class tokenizer_config.json names."""

import pytest
from support.reference import save
from support.tiny import edit_json
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM

from draftline import LLM
from draftline.checkpoint.registry import open_checkpoint


def write_digit_triples(folder):
    """As Phi-4, Granite 4 and OLMo split numbers."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "20", "23", "202"]
    merges = [("2", "0"), ("2", "3"), ("20", "2")]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


def write_sentencepiece(folder):
    """As Phi-3's, which puts a space after each special token."""
    tokens = ["<unk>", "<s>", "</s>", "▁", "a"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)


def pieces(tokenizer, text):
    return list(map(tokenizer.token, tokenizer.encode(text)))


@pytest.mark.parametrize("given", ["folder", "loaded model", "loaded model and folder"])
@pytest.mark.parametrize(
    ("write", "text", "expected"),
    [
        (write_digit_triples, "2023<new>", ["202", "3", "<new>"]),
        (write_sentencepiece, " a<s>a<new>", ["▁", "▁", "a", "<s>", "▁", "a", "<new>"]),
    ],
)
def test_the_file_wins(tmp_path, given, write, text, expected):
    model = save(tmp_path, {"vocab_size": 300})
    write(tmp_path)
    added = {"259": {"content": "<new>", "special": True, "normalized": False}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    if given == "loaded model and folder":
        llm = LLM(model, tokenizer=tmp_path)
    else:
        llm = LLM(tmp_path if given == "folder" else AutoModelForCausalLM.from_pretrained(tmp_path))
    assert pieces(llm._runtime.inputs.tokenizer, text) == expected


def test_smollm_splits_digits_from_the_whitespace_before_them(smollm):
    assert pieces(open_checkpoint(smollm).tokenizer, "a\n\n1  2") == ["a", "ĊĊ", "1", "ĠĠ", "2"]
