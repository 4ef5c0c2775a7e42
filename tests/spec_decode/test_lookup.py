import random
from bisect import bisect_left

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline import LLM
from draftline.spec_decode.drafters.lookup import LookupSession
from draftline.spec_decode.drafters.ngram_index import GrowingIndex, NgramIndex
from draftline.spec_decode.drafters.prediction import PredictionSession


def best(session, path=()):
    (picks,) = session.propose([tuple(path)])
    return max(picks, key=lambda pick: pick.confidence).token if picks else None


def test_the_longest_match_leads_and_others_follow():
    session = LookupSession(b"abcX bcY cZ abc")
    (picks,) = session.propose([()])
    assert bytes(token for token, _ in sorted(picks, key=lambda pick: -pick.confidence)) == b"XYZ"
    assert sum(confidence for _, confidence in picks) < 1


def test_it_follows_paths_and_learns_the_answer():
    session = LookupSession(b"hello world")
    assert best(session, b" hel") == ord("l")
    assert best(session, b"?") is None
    session.observe(b"?! ")
    assert best(session, b"?") == ord("!")


@given(
    st.lists(st.integers(0, 3), max_size=80), st.lists(st.integers(0, 3), min_size=1, max_size=20)
)
def test_reported_matches_are_real_and_whole(text, tail):
    matches = NgramIndex(text).matches(tuple(tail), near=len(text))
    assert bool(matches) == (tail[-1] in text[:-1])
    for place, length in matches.items():
        assert text[place - length : place] == tail[-length:]
        assert length in (place, len(tail)) or text[place - length - 1] != tail[-length - 1]


def test_a_query_looks_at_few_places_however_long_the_text():
    assert len(NgramIndex([1] * 20_000).matches((1,) * 48, near=20_000)) <= 8


def scanned_matches(text, tail, near):
    """The slow twin of the indexes."""
    found = {}
    for order in (order for order in (16, 8, 4, 2, 1) if order <= len(tail)):
        places = [at for at in range(order, len(text)) if text[at - order : at] == tail[-order:]]
        first = min(bisect_left(places, near) - 2, len(places) - 8)
        for place in places[max(first, 0) : first + 8]:
            lengths = range(1, min(place, len(tail)) + 1)
            found[place] = max(n for n in lengths if text[place - n : place] == tail[-n:])
        if len(found) >= 4:
            break
    return found


@pytest.mark.parametrize("seed", range(40))
def test_the_indexes_find_what_a_scan_does(seed):
    rng, text = random.Random(seed), []
    vocabulary, length = rng.choice([1, 2, 5, 100_000]), rng.choice([0, 1, 3, 16, 60, 256, 400])
    while len(text) < length:
        start = rng.randrange(len(text) + 1)
        text += [*text[start : start + rng.choice([0, 3, 70])], rng.randrange(vocabulary)]
    text, cut = tuple(text[:length]), rng.randrange(length + 1)
    fixed, growing = NgramIndex(text), GrowingIndex(NgramIndex(text[:cut]))
    growing.extend(text[cut:])
    assert tuple(growing[position] for position in range(len(growing))) == text
    for _ in range(40):
        end, near = rng.randrange(length + 1), rng.randrange(length + 1)
        tail = (*text[:end], *[rng.randrange(vocabulary)] * rng.randrange(2))[-48:]
        assert fixed.matches(tail, near) == scanned_matches(text, tail, near)
        assert growing.matches(tail, length) == scanned_matches(text, tail, length)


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
    session, misses = PredictionSession(FILE), 0
    for token in answer:
        misses += best(session) != token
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
