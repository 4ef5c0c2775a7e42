"""From a file's rows to requests: a field is used, or it is named."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from draftline import UsageError
from draftline.batch.options import row_options, warn_of_unused_options
from draftline.batch.rows import request_for
from draftline.prompts.rows import read_prompts, read_rows

REUSING_FIXTURES = settings(
    max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def options_in(path, text):
    path.write_text(text)
    return row_options(read_prompts(path)[0])


@pytest.mark.parametrize(
    ("heading", "cell", "expected"),
    [
        ("Max Tokens", "5", {"max_tokens": 5}),
        ("max_completion_tokens", "5.0", {"max_tokens": 5}),
        ("maxNewTokens", "1E+02", {"max_tokens": 100}),
        ("seed", "18446744073709551615", {"seed": 2**64 - 1}),
        ("Temperature", "0,5", {"temperature": 0.5}),
        ("top-p", "5E-01", {"top_p": 0.5}),
        ("repetition_penalty", "1,100", {"repetition_penalty": 1.1}),
        ("speculate", "FALSE", {"speculate": False}),
        ("stop", '["a", "b"]', {"stop": ["a", "b"]}),
        ("stop", "[END]", {"stop": "[END]"}),
        ("stop", "12", {"stop": "12"}),
        ("n", "1", {}),
    ],
)
def test_cells(tmp_path, heading, cell, expected):
    options = options_in(tmp_path / "p.csv", f"prompt;{heading}\na;{cell}")
    assert repr(options) == repr(expected)


def test_a_whole_number_as_pandas_writes_it(tmp_path):
    row = '{"prompt": "a", "max_tokens": 7.0, "seed": NaN}'
    assert repr(options_in(tmp_path / "p.jsonl", row)) == "{'max_tokens': 7}"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.csv", "prompt;max_tokens\na;1,000", "max_tokens is 1,000"),
        ("p.csv", "prompt;max_tokens\na;1.000", "max_tokens is 1.000"),
        ("p.jsonl", '{"prompt": "a", "n": 3}', "n is not supported"),
        ("p.jsonl", '{"prompt": "a", "images": ["a.png"]}', "images is not supported"),
    ],
)
def test_refusals(tmp_path, name, text, cause):
    with pytest.raises(UsageError, match=cause):
        options_in(tmp_path / name, text)


ROW_FIELDS = [
    "prompt",
    "Prompt",
    "messages",
    "turns",
    "conversations",
    "instruction",
    "input",
    "context",
    "question",
    "system",
    "id",
    "task_id",
    "category",
    "stop",
    "cache_salt",
    "prediction",
    "max_tokens",
    "n",
    "tools",
    "answer",
    "notes",
    "prompts",
    "body",
    "custom_id",
    "temperature",
    "logit_bias",
    "response_format",
    "chat_template_kwargs",
    "user",
    "history",
    "contents",
    "chosen",
]
TURN_WORDS = ["role", "content", "from", "value", "parts", "text", "name", "parameters"]
NAMES = [*ROW_FIELDS, *TURN_WORDS, "assistant", "tool_call", "function_call", "tool_calls"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(NAMES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=12,
)
FRAGMENTS = st.sampled_from([*NAMES, *'\n\n\n,,;\t""{}[]: 1\\é\r', '{"prompt": "a"}', "1e999"])


@REUSING_FIXTURES
@given(
    st.lists(JSON, max_size=3).map(lambda rows: "\n".join(map(json.dumps, rows)).encode())
    | st.lists(FRAGMENTS, max_size=40).map(lambda parts: "".join(parts).encode())
    | st.binary(),
    st.sampled_from(["p.jsonl", "p.json", "p.csv", "p.tsv", "p.txt"]),
)
def test_any_file_gives_requests_or_errors_that_name_a_line(tmp_path, plain, data, name):
    (tmp_path / name).write_bytes(data)
    with suppress(UsageError):
        prompts, errors, *_ = read_rows(tmp_path / name)
        assert all(f"{name}, line " in str(error) for error in errors)
        for row in prompts:
            with suppress(UsageError):
                assert request_for(plain._runtime, row, {}, raw=False).prompt


@REUSING_FIXTURES
@given(
    st.lists(st.sampled_from(ROW_FIELDS), min_size=1, max_size=5, unique=True),
    st.sampled_from(["p.jsonl", "p.json", "p.csv", "p.tsv"]),
)
def test_no_field_is_dropped_without_a_word(tmp_path, plain, caplog, names, file_name):
    fields, text = {name: f"<{index}>" for index, name in enumerate(names)}, io.StringIO()
    if "sv" in file_name:
        delimiter = "," if "csv" in file_name else "\t"
        csv.writer(text, delimiter=delimiter).writerows([fields, fields.values()])
    else:
        json.dump([fields] if file_name == "p.json" else fields, text)
    (tmp_path / file_name).write_text(text.getvalue())
    caplog.clear()
    try:
        (prompt,) = read_prompts(tmp_path / file_name)
        request = request_for(plain._runtime, prompt, {}, raw=False)
    except UsageError:
        return
    warn_of_unused_options([prompt])
    sent = plain._runtime.inputs.tokenizer.decode(request.prompt)
    used = f"{sent} {request.params} {prompt.id} {prompt.category}"
    for name, mark in fields.items():
        assert mark in used or repr(name.lower()) in caplog.text or name in caplog.text.split()
