import csv
import json
import re

import pytest

from draftline import UsageError
from draftline.prompts.rows import read_prompts, read_rows, warn_of_unused_fields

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
    assert [prompt.content for prompt in prompts] == ["Ça va?", "two\u2028lines", USER]
    assert [prompt.category for prompt in prompts] == ["qa", "all", "all"]
    assert prompts[0].id == "81"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("name", ["p.csv", "p.txt"])
def test_tables(tmp_path, encoding, delimiter, name):
    texts = ['Say "ça", then;\nstop', "12"]
    with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
        rows = [["id", "Prompt", "max_tokens"], ["007", texts[0], 5], [], ["", "", ""], ["b", 12]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    prompts = read_prompts(tmp_path / name)
    assert [(prompt.id, prompt.content) for prompt in prompts] == [
        ("007", texts[0]),
        ("b", texts[1]),
    ]
    assert [prompt.place for prompt in prompts] == ["line 2", "line 6"]
    assert prompts[0].record["max_tokens"] == 5


def test_a_table_with_no_prompt_column(tmp_path):
    (tmp_path / "p.csv").write_text("city,answer\na,b")
    with pytest.raises(UsageError, match="line 1: the table's columns are 'city,answer'"):
        read_prompts(tmp_path / "p.csv")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.txt", "Be brief, prompt, and kind\nb, c", ["Be brief, prompt, and kind", "b, c"]),
        ("p.txt", "Define: token,prompt\nb, c", ["Define: token,prompt", "b, c"]),
        ("p.tsv", "prompt\nHello, world", ["Hello, world"]),
        ("p.tsv", 'prompt\tid\n5 inch"\t2\nSay "a"\t3', ['5 inch"', 'Say "a"']),
        ("p.csv", "id|prompt\n1|a, b", ["a, b"]),
        ("p.csv", 'id, prompt\n1, "a, b"', ["a, b"]),
        ("p.csv", "sep=;\nid;prompt\n1;a, b", ["a, b"]),
        ("p.txt", "ID\tPrompt\tExpected answer\n1\tHi, you\tHello", ["Hi, you"]),
        ("p.txt", "ID,Prompt,Expected answer\n1,Hi,Hello", ["Hi"]),
        ("p.csv", "Prompts for May,\n,\nid,prompt\n1,Hi", ["Hi"]),
        ("p.csv", "My list\nPrompt\nHi", ["Hi"]),
        ("p.csv", "Question,Answer\n1.50,b", ["1.50"]),
        ("p.txt", '{"a": 1} Is this valid?\nAnd this?', ['{"a": 1} Is this valid?', "And this?"]),
        ("p.txt", '{"a": 1}\nb\nc', ['{"a": 1}', "b", "c"]),
        ("p.txt", '["b", "a"]: sort it', ['["b", "a"]: sort it']),
    ],
)
def test_files_that_could_be_misread(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert [prompt.content for prompt in read_prompts(tmp_path / name)] == expected


def test_sharegpt(tmp_path):
    turns = [("system", "s"), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")]
    record = {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}
    (tmp_path / "p.json").write_text(json.dumps([record], indent=1))
    (prompt,) = read_prompts(tmp_path / "p.json")
    assert [message["role"] for message in prompt.content] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert prompt.content[-1]["content"] == "c"


HI, BRIEF = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system": "Be brief.", "prompt": "Hi"}, [BRIEF, HI]),
        ({"System Prompt": "Be brief.", "Prompt": "Hi"}, [BRIEF, HI]),
        ({"system": "Be brief.", "conversations": [{"from": "human", "value": "Hi"}]}, [BRIEF, HI]),
        ({"system": "Be brief.", "messages": [BRIEF, HI]}, [BRIEF, HI]),
        ({"system": float("nan"), "prompt": "Hi"}, "Hi"),
        ({"instruction": "Sum up.", "input": "It leaks.", "output": "x"}, "Sum up.\n\nIt leaks."),
        ({"instruction": "Greet.", "input": "", "output": "x"}, "Greet."),
        ({"instruction": "Who?", "context": "Ann ran.", "response": "x"}, "Who?\n\nAnn ran."),
        ({"question": "2 + 2?", "answer": "4"}, "2 + 2?"),
        ({"prompts": ["Hi"]}, "Hi"),
        ([{"Prompt": "Hi", "role": "tester"}], "Hi"),
        ({"system": "Be brief.", "prompts": [{"prompt": "Hi"}]}, [BRIEF, HI]),
        ([BRIEF, HI], [BRIEF, HI]),
        ([{"from": "human", "value": "Hi"}], [HI]),
        ({"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [HI]}}, [HI]),
    ],
)
def test_layouts(tmp_path, record, expected):
    (tmp_path / "p.jsonl").write_text(f"{json.dumps(record)}\n" * 2)
    assert [prompt.content for prompt in read_prompts(tmp_path / "p.jsonl")] == [expected] * 2


def test_ids(tmp_path):
    ids = [{"task_id": "HumanEval/3"}, {"id": None}, {"id": 0}]
    (tmp_path / "p.json").write_text(json.dumps([{"prompt": "a"} | fields for fields in ids]))
    prompts = read_prompts(tmp_path / "p.json")
    assert [prompt.id for prompt in prompts] == ["HumanEval/3", "item 2", "0"]


def test_a_format_that_is_not_read_is_named(tmp_path):
    (tmp_path / "p.yaml").write_text("- one\n- two\n")
    with pytest.raises(UsageError, match=r"\.yaml file.*JSON or CSV"):
        read_prompts(tmp_path / "p.yaml")


def test_what_is_passed_over_is_named(tmp_path, caplog):
    (tmp_path / "p.csv").write_text("My title\nprompt,Expected answer\na,b")
    warn_of_unused_fields(read_prompts(tmp_path / "p.csv"))
    assert "My title" in caplog.text
    assert "not used: 'expected_answer'" in caplog.text


def test_rows_with_one_fault_get_one_message(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n' + "{'prompt': 'a'}\n" * 500 + "{}\n{}")
    prompts, errors, bad, *_ = read_rows(tmp_path / "p.jsonl")
    assert (len(prompts), bad) == (1, 502)
    places = [str(error).partition("p.jsonl, ")[2].partition(":")[0] for error in errors]
    assert places == ["line 2 and 499 more rows", "line 502", "line 503"]


@pytest.mark.parametrize(
    ("heading", "encoding", "cause"),
    [("city", "utf-8", "line 1: the table's columns"), ("prompt", "cp1252", "line 2: .* UTF-8")],
)
def test_a_table_that_cannot_be_read_gets_one_message(command, tmp_path, heading, encoding, cause):
    (tmp_path / "p.csv").write_text(f"id,{heading}\n" + "1,Zürich\n" * 40, encoding)
    status, _, errors = command("batch", tmp_path / "p.csv", "-o", tmp_path / "out.jsonl")
    assert (status, len(errors.splitlines())) == (2, 1)
    assert re.search(cause, errors)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("name", ["p.json", "p.jsonl", "p.txt"])
@pytest.mark.parametrize("indent", [None, 2])
def test_values_that_follow_one_another(tmp_path, name, indent):
    (tmp_path / name).write_text("\n".join(json.dumps(row, indent=indent) for row in RECORDS))
    assert len(read_prompts(tmp_path / name)) == 3


def test_no_line_of_a_broken_document_is_taken_for_a_row(tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps(RECORDS, indent=2)[:-1])
    with pytest.raises(UsageError, match="not valid JSON"):
        read_rows(tmp_path / "p.jsonl")


def test_plain_text(tmp_path):
    (tmp_path / "p.txt").write_bytes(b"[urgent] first\r\n\r\n second \r\n{x} third")
    assert [prompt.content for prompt in read_prompts(tmp_path / "p.txt")] == [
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
        (
            b'[\n {"prompt": "a"},\n {"prompt": "b"}\n {"prompt": "c"}\n]',
            "line 4: this is not valid",
        ),
        (b'[\n {"prompt": "a"},\n\n {"text": "b"}\n]', "line 4, item 2: there is no prompt"),
        (b'{"conversations": [{"from": "narrator", "value": "a"}]}', "line 1: turn 1 is not text"),
        (b'id,prompt\n1,"a\nb"\n2,one, two', "line 4: there are 3 cells under 2 headings"),
        (b'id,prompt\n1,a\n2,"open\n3,b', "line 3: the quotes"),
        (b"id,prompt\n1,", "line 2: there is no prompt"),
        (b"prompt,Prompt\na,b", "line 1: .* exactly one"),
        (b"id,id,prompt\n1,2,a", "line 2: two columns are named id"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is there twice"),
        (b'{"prompt": "a", "max_tokens": 1, "Max Tokens": 2}', "max_tokens is given twice"),
        (b'{"prompt": "a", "system": 5}', "system must be text"),
        (b'{"system": "a", "messages": [{"role": "system", "content": "b"}]}', "keep one"),
        (b'{"prompt": "a"}\n{"prom', "line 2: this is not valid JSON"),
        (b"one\ncaf\xe9", "line 2: this is not UTF-8"),
        (b'prompt\tid\n"a" b\t3', "line 2: the quotes"),
    ],
)
def test_bad_files(tmp_path, data, cause):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        read_prompts(tmp_path / "prompts")


def test_the_built_in_prompts():
    assert len({prompt.category for prompt in read_prompts()}) >= 5
