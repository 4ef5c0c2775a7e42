import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.probe import Probe
from support.scripted import Scripted
from support.tiny import TEMPLATE

from draftline import LLM
from draftline._loops import LONGEST_MATCH, matches
from draftline.spec_decode.drafters import lookup
from draftline.spec_decode.drafters.lookup import LookupDrafter
from draftline.spec_decode.drafters.prediction import PredictionDrafter
from draftline.spec_decode.planner.policy import FixedChain
from draftline.spec_decode.registry import load_drafters


def test_the_longest_match_leads_and_others_follow():
    guesses = Probe(LookupDrafter(), b"abcX bcY cZ abc").guesses()
    assert bytes(list(guesses)) == b"XYZ"


def test_it_follows_paths_and_learns_the_answer():
    session = Probe(LookupDrafter(), b"hello world")
    assert session.best(b" hel") == ord("l")
    assert session.best(b"?") is None
    session.observe([*b"?! "])
    assert session.best(b"?") == ord("!")


@given(
    text=st.lists(st.integers(0, 2), max_size=150),
    tail=st.lists(st.integers(0, 2), min_size=1, max_size=60),
    near=st.integers(0, 150),
    reach=st.sampled_from([5, 1000]),
)
def test_the_matches_are_the_longest_within_reach(text, tail, near, reach):
    near, lengths = min(near, len(text)), {}
    for place in range(max(near - reach, 0) + 1, min(near + reach, len(text))):
        for length in range(1, min(place, len(tail), LONGEST_MATCH) + 1):
            if text[place - length : place] == tail[-length:]:
                lengths[place] = length
    found = matches(np.array(text, np.int32), tail, near, reach)
    assert set(found) <= lengths.items()
    assert [length for _, length in found] == sorted(lengths.values(), reverse=True)[:6]


FILE = b"".join(b"row = table.get(%d)  # look it up\n" % number for number in range(100, 130))


@pytest.mark.parametrize(
    ("answer", "new_tokens"),
    [
        (FILE, 0),
        (b"Sure:\n" + FILE, 6),
        (FILE.replace(b"(110)", b"(key)"), 3),
        (FILE.replace(b"(110)", b"(110, DEFAULT)"), 9),
        (FILE.replace(b"(110)  # look it up", b"(110)"), 0),
        (FILE[:300] + FILE[700:], 0),
    ],
    ids=["same", "preamble", "replaced", "inserted", "deleted", "skipped"],
)
def test_a_prediction_finds_its_place_among_lines_that_look_alike(answer, new_tokens):
    session, misses = Probe(PredictionDrafter(), [0], prediction=FILE), 0
    for token in answer:
        misses += session.best() != token
        session.observe([token])
    assert misses <= (0 if answer == FILE else new_tokens + 5)


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_a_prediction_speeds_up_the_same_answer(target, plain, draft):
    options = {"max_tokens": 100, "temperature": 1, "seed": 3}
    expected = plain.generate("abc", **options)
    llm, tokens = LLM(target, draft=draft, draft_tokens=8), expected.token_ids
    result = llm.generate("abc", prediction=[*tokens[:30], 1, 2, *tokens[35:]], **options)
    assert result == expected
    assert result.stats.tokens_per_pass > 4
    assert llm.generate("abc", prediction="nothing like it", **options) == expected


PROGRAM = "".join(f'def f{at}():\n    return "{at * 7919}"\n\n' for at in range(20))


@pytest.mark.parametrize("number", ["", "{:6}\t", "{:6}\u2192", "{}: ", "{}:", "L{}: ", "{:05}| "])
@pytest.mark.parametrize("is_escaped", [False, True])
def test_a_copy_is_followed_through_line_numbers_and_escapes(
    number, is_escaped, tmp_path, monkeypatch
):
    monkeypatch.setattr(lookup, "_REST", 0)
    model = Scripted(tmp_path, TEMPLATE)
    real = model.llm._runtime
    drafters = load_drafters("lookup", real.target)
    model.llm._runtime = real.with_drafters(drafters, FixedChain(8), model=model.model)
    shown = "".join(number.format(at) + line for at, line in enumerate(PROGRAM.splitlines(True), 1))
    answer = json.dumps(PROGRAM) if is_escaped else PROGRAM
    model.say(answer)
    result = model.llm.chat([{"role": "user", "content": f"\n{shown}"}], max_tokens=2000)
    assert result.text == answer and result.stats.tokens_per_pass > 8


def test_a_copy_is_found_again_just_after_an_edit():
    source = [*range(100, 120), 1, 1, 2, 50, *range(130, 160), 1, 2, 60]
    session = Probe(LookupDrafter(), [*source, 9])
    assert session.best([1, 2]) == 60  # the latest, where nothing is being copied
    session.observe([*range(100, 120), 1, 2])
    assert session.best() == 50
