import json

import pytest

from draftline import UsageError
from draftline.measure.prompts import read_prompts

USER = [{"role": "user", "content": "Ça va?"}]
RECORDS = [
    {"question_id": 81, "category": "qa", "turns": ["Ça va?", "And?"]},
    {"prompt": "two\u2028lines"},
    {"messages": [*USER, {"role": "assistant", "content": "Oui."}]},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["\n".join(LINES), "\r\n\r\n".join(["", *LINES, ""]), json.dumps(RECORDS, indent=2)]
)
def test_json(tmp_path, text, encoding):
    (tmp_path / "prompts").write_bytes(text.encode(encoding))
    prompts = read_prompts(tmp_path / "prompts")
    assert [it.content for it in prompts] == ["Ça va?", "two\u2028lines", USER]
    assert [it.category for it in prompts] == ["qa", "all", "all"]
    assert prompts[0].id == "81"


def test_plain_text(tmp_path):
    (tmp_path / "p.txt").write_bytes(b"[urgent] first\r\n\r\n second \r\n{x} third")
    assert [it.content for it in read_prompts(tmp_path / "p.txt")] == [
        "[urgent] first",
        "second",
        "{x} third",
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n", "no prompts"),
        (b'{"prompt": "a"}\n{"prompt": \n{"prompt": "c"}', "line 2: this is not valid JSON"),
        (b'{"prompt": "a"}\n\n{"text": "b"}', "line 3: there is no prompt"),
        (b'{"prompt": 5}', "no prompt"),
        (b"one\ncaf\xe9", "line 2: this is not UTF-8"),
        ("text".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_bad_files(tmp_path, data, cause):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        read_prompts(tmp_path / "prompts")


def test_the_built_in_prompts():
    assert len({it.category for it in read_prompts()}) >= 5
