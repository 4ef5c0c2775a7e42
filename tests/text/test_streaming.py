import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support.drafters import Oracle
from support.simulation import Clock, TableModel

from draftline import LLM
from draftline.checkpoint.registry import open_checkpoint
from draftline.text.detokenizer import Detokenizer
from draftline.text.stops import StopStrings

TEXT = "안녕하세요 👩‍👩‍👧 café 🌍!"


@pytest.mark.parametrize("length", range(8))
def test_characters_are_not_torn_in_runs_of_any_length(target, length):
    tokens = open_checkpoint(target).tokenizer.encode(TEXT)
    llm = LLM(target, draft=Oracle(tokens), draft_tokens=length)
    model = TableModel(
        lambda at, _: [token == tokens[at - 1] for token in range(258)], 258, Clock(), float
    )
    engine = llm._runtime.engine
    model.free_memory = engine.target.free_memory
    llm._runtime = llm._runtime.with_drafters(engine.drafters, engine.policy, model=model)
    chunks = list(llm.stream([0], max_tokens=len(tokens)))
    assert max(len(chunk.token_ids) for chunk in chunks) == length + 1
    assert "".join(chunk.text for chunk in chunks) == TEXT
    assert llm.generate([0], max_tokens=2).text == "\ufffd"


def test_any_bytes_give_the_one_shot_text(target, plain):
    result = plain.generate("abc", temperature=2, seed=0, max_tokens=400)
    assert result.text == open_checkpoint(target).tokenizer.decode(result.token_ids)


def test_sentencepiece_keeps_the_space_after_a_prompt(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"▁a": 0, "▁b": 1}, []))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    for preceding, expected in (([0], [" b", " a"]), ([], ["b", " a"])):
        detokenizer = Detokenizer(open_checkpoint(folder).tokenizer, preceding)
        assert [detokenizer.push(token) for token in (1, 0)] == expected


@given(st.text("abc", max_size=30), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_nothing_of_a_stop_string_is_given_out(text, stops):
    finder, given_out = StopStrings(stops), ""
    for end in range(1, len(text) + 1):
        given_out += finder.push(text[end - 1])
        starts = [text.find(stop) for stop in stops if stop in text[:end]]
        assert bool(finder.found) == bool(starts)
        if starts:
            assert given_out == text[: min(starts)]
            return
    assert given_out + finder.held == text
