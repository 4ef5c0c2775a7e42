import json
from html.parser import HTMLParser

import pytest
from support.tiny import EOS

from draftline.bench.report import render

HOSTILE = "</pre><script>alert(1)</script><img src=x> {{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def bench(command, target, tmp_path):
    row = {"id": HOSTILE, "category": HOSTILE, "prompt": HOSTILE}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    flags = ["--prompts", tmp_path / "p.jsonl", "--max-tokens=16", f"--logit-bias={EOS}=-100"]
    return lambda *more: command("bench", "-m", target, "--threads=1", *flags, *more)


def test_the_page_is_whole_and_text_stays_text(bench, draft, tmp_path):
    flags = ["--draft", draft, "--draft-tokens=2", "--sweep", "--json"]
    status, output, _ = bench(*flags, "--report", tmp_path / "r.html")
    result, page = json.loads(output), Page((tmp_path / "r.html").read_text())
    (prompt,) = result["prompts"]
    assert status == 0 and [row["draft_tokens"] for row in result["sweep"]] == [1, 2, 3, 4, 6, 8]
    assert result["sweep"][1]["tokens_per_pass"] == result["overall"]["tokens_per_pass"]
    assert "".join(prompt["pieces"]) == prompt["speculative"]["text"]
    assert str(draft) in prompt["sources"] and HOSTILE in page.text
    for heading in (
        "by category",
        "by position",
        "draft length",
        "by tokens",
        "time goes",
        "guessed",
    ):
        assert heading in page.text

    prompt["pieces"][0] = prompt["sources"][0] = HOSTILE
    page = Page(render(result))
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}


def test_with_no_draft_and_one_token(bench, tmp_path):
    assert bench("--draft=none", "--max-tokens=1", "--report", tmp_path / "r.html")[0] == 0
    assert "Nothing was drafted" in (tmp_path / "r.html").read_text()


def test_rounds_without_load_draws_a_note(bench):
    status, _, errors = bench("--draft=none", "--max-tokens=1", "--rounds=2")
    assert status == 0 and "--rounds has no effect" in errors


@pytest.mark.parametrize("name", ["missing/r.html", "p.jsonl"])
def test_a_bad_place_is_refused_before_the_run(name, bench, tmp_path):
    status, _, errors = bench("--report", tmp_path / name)
    assert status == 2 and "loading" not in errors
